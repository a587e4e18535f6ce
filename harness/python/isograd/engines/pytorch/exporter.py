"""A rank's own `isograd-worker --export`, which knows a case's layout, batches and first weights."""

import errno
import json
import math
import os
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from isograd.pytorch.tensors import memory_of
from isograd.trace.files import Json
from isograd.trace.steps import Region

# The most elements that one request asks for, which bounds the host's memory and the time without progress.
BLOCK = 1 << 24


class Exporter:
    def __init__(self, worker: str, on_progress: Callable[[], None]) -> None:
        self._process: Any = subprocess.Popen([worker, "--export"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._on_progress = on_progress

    def _ask(self, request: Json) -> None:
        self._process.stdin.write(json.dumps(request).encode() + b"\n")
        self._process.stdin.flush()
        answer = self._process.stdout.readline()
        if answer == b"disk-full\n":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), request["trace"])
        if answer != b"done\n":
            raise RuntimeError("isograd-worker could not give the case's inputs")

    def write_inputs(self, config: Json, folder: Path) -> None:
        """Writes all but the weights."""
        self._ask({"config": config, "trace": str(folder), "weights": False})

    def read_weights(self, config: Json, name: str, region: Region, out: Tensor) -> None:
        """Fills `out`, which may be on any device, with a block of a parameter's first values."""
        if out.numel() == 0:
            return
        rows = max(1, BLOCK // math.prod(region.extent[1:]))
        for index, part in enumerate(out.split(rows)):
            offset = [region.offset[0] + index * rows, *region.offset[1:]]
            self._ask({"config": config, "parameter": name, "offset": offset, "extent": part.shape})
            values = torch.empty(part.shape, dtype=torch.float32, device="cpu")
            if self._process.stdout.readinto(memory_of(values)) != values.nbytes:
                raise RuntimeError(f"isograd-worker ended in the middle of {name}")
            part.copy_(values)
            self._on_progress()
