"""Makes a script that starts its own processes train in this one."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch.multiprocessing

from isograd.record.adapter import Function, patch, patch_group_start
from isograd.runtime.attach import COUNTS_RANKS, when_imported

LIGHTNING = {
    "lightning.pytorch.trainer.connectors.accelerator_connector": "_AcceleratorConnector",
    "pytorch_lightning.trainer.connectors.accelerator_connector": "_AcceleratorConnector",
    "lightning.fabric.connector": "_Connector",
    "lightning_fabric.connector": "_Connector",
}


def patch_lightning(change: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    """`change` gets the settings that a Trainer or Fabric gives its connector, and returns those to replace."""

    def connect(real: Function, connector: Any, /, **options: Any) -> None:
        real(connector, **(options | change(options)))

    for module, name in LIGHTNING.items():
        when_imported(module, partial(lambda kind, found: patch(getattr(found, kind), "__init__", connect), name))


def _spawn(real: Function, fn: Function, args: Any = (), nprocs: int = 1, *_: Any, **__: Any) -> None:
    names = [*list(inspect.signature(fn).parameters)[1:], *[""] * len(args)]
    for holder in args:
        for name, value in list(vars(holder).items()) if hasattr(holder, "__dict__") else ():
            if type(value) is int and value == nprocs and COUNTS_RANKS.search(name):
                setattr(holder, name, 1)
    counts = [
        type(value) is int and value == nprocs and (name == "size" or COUNTS_RANKS.search(name))
        for name, value in zip(names, args, strict=False)
    ]
    fn(0, *(1 if is_count else value for is_count, value in zip(counts, args, strict=True)))


def keep_to_one_process(give_up: Callable[[str], NoReturn]) -> None:
    def start_group(real: Function, *arguments: Any, **options: Any) -> Any:
        wanted = inspect.signature(real).bind(*arguments, **options).arguments.get("world_size", -1)
        if wanted > 1:
            give_up(
                f"the one-process run asks for a group of {wanted} all the same. Give it the script's own option for one "
                "process with --baseline-args, or another script with --baseline-script."
            )
        return real(*arguments, **options)

    patch_group_start(start_group)
    for name in ("spawn", "start_processes"):
        patch(torch.multiprocessing, name, _spawn)
    patch_lightning(lambda _: {"devices": 1, "num_nodes": 1})
