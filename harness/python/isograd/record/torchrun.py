"""Gives a script the environment that torchrun would."""

import itertools
import os
import sys
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl, urlparse

import torch.distributed as dist

from isograd.runtime.launch import Launch
from isograd.runtime.variables import set_torchruns


def imitate_torchrun(launch: Launch, run: str) -> None:
    set_torchruns(launch, run)
    if not launch.on_one_host:
        return
    numbers = itertools.count()

    def rendezvous(url: str, **_: Any) -> Iterator[tuple[dist.Store, int, int]]:
        """Ranks meet through a file, since PyTorch's TCP store would listen on every interface."""
        given = dict(parse_qsl(urlparse(url).query))
        rank, size = int(given.get("rank", os.environ["RANK"])), int(given.get("world_size", os.environ["WORLD_SIZE"]))
        yield dist.FileStore(str(launch.folder / f"store-{run}-{next(numbers)}"), size), rank, size

    sys.modules["torch.distributed.rendezvous"]._rendezvous_handlers["env"] = rendezvous
