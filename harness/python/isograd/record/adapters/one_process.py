"""Makes a script that starts its own processes train in those of the reference run."""

import inspect
import os
from functools import partial
from typing import Any

import torch.multiprocessing

from isograd.record.adapter import Adapter, Function, Process, patch, patch_group_start
from isograd.runtime.attach import COUNTS_RANKS


def _spawn(
    rank: int, ranks: int, real: Function, fn: Function, args: Any = (), nprocs: int = 1, *_: Any, **__: Any
) -> None:
    names = [*list(inspect.signature(fn).parameters)[1:], *[""] * len(args)]
    for holder in args:
        for name, value in list(vars(holder).items()) if hasattr(holder, "__dict__") else ():
            if type(value) is int and value == nprocs and COUNTS_RANKS.search(name):
                setattr(holder, name, ranks)
    counts = [
        type(value) is int and value == nprocs and (name == "size" or COUNTS_RANKS.search(name))
        for name, value in zip(names, args, strict=False)
    ]
    fn(rank, *(ranks if is_count else value for is_count, value in zip(counts, args, strict=True)))


class OneProcess(Adapter):
    def prepare(self, process: Process) -> None:
        if (give_up := process.give_up) is None:
            return

        def start_group(real: Function, *arguments: Any, **options: Any) -> Any:
            wanted = inspect.signature(real).bind(*arguments, **options).arguments.get("world_size", -1)
            if wanted > process.ranks:
                give_up(
                    f"the one-process run asks for a group of {wanted} all the same. Give it the script's own "
                    "option for one process with --baseline-args, or another script with --baseline-script."
                )
            return real(*arguments, **options)

        patch_group_start(start_group)
        for name in ("spawn", "start_processes"):
            patch(torch.multiprocessing, name, partial(_spawn, int(os.environ["LOCAL_RANK"]), process.ranks))
