"""A rank's own `isograd-worker --export`, which knows a case's layout, batches and first weights."""

import errno
import json
import math
import os
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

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

    def read_weights(self, config: Json, name: str, region: Region) -> Iterator[tuple[slice, bytearray]]:
        """A block of a parameter's first values in fp32, some of its rows at a time."""
        height, *rest = region.extent
        if (width := math.prod(rest)) == 0:
            return
        step = max(1, BLOCK // width)
        for begin in range(0, height, step):
            rows = min(step, height - begin)
            offset = [region.offset[0] + begin, *region.offset[1:]]
            self._ask({"config": config, "parameter": name, "offset": offset, "extent": [rows, *rest]})
            values = bytearray(4 * rows * width)
            if self._process.stdout.readinto(values) != len(values):
                raise RuntimeError(f"isograd-worker ended in the middle of {name}")
            yield slice(begin, begin + rows), values
            self._on_progress()
