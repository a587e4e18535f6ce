"""A rank's part of the timeline. Collectives are points, since PyTorch does not say when it waits for them."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from isograd.engines.pytorch.chunk import Chunk
from isograd.pytorch.collectives import CollectiveHook
from isograd.trace.files import Json
from isograd.trace.steps import Call


class Timeline:
    """Does nothing until start()."""

    def __init__(self, device: torch.device) -> None:
        self._cuda = device.type == "cuda"
        self._hook: CollectiveHook | None = None
        self._moments: list[tuple[float, Any]] = []
        self._slices: list[tuple[str, str, int, int]] = []
        self._open: list[int] = []

    def _mark(self) -> int:
        event = torch.cuda.Event(enable_timing=True) if self._cuda else None
        if event is not None:
            event.record()
            if not self._moments:
                event.synchronize()
        self._moments.append((time.monotonic(), event))
        return len(self._moments) - 1

    def _begin(self, *_: Any) -> None:
        if self._hook is not None:
            self._open.append(self._mark())

    def _end(self, name: str, *_: Any) -> None:
        if self._hook is not None:
            self._slices.append(("compute", name, self._open.pop(), self._mark()))

    def _note(self, call: Call) -> None:
        now = self._mark()
        self._slices.append((call.group, call.operation, now, now))

    def start(self, chunks: list[Chunk]) -> None:
        self._mark()
        self._hook = CollectiveHook(self._note)
        for chunk in chunks:
            chunk.register_forward_pre_hook(self._begin)
            chunk.register_forward_hook(partial(self._end, "forward"))

    @contextmanager
    def around(self, name: str) -> Iterator[None]:
        self._begin()
        yield
        self._end(name)

    def finish(self) -> list[Json] | None:
        if self._hook is None:
            return None
        self._hook.close()
        origin, first = self._moments[0]
        if self._cuda:
            torch.cuda.synchronize()
        times = [host if event is None else origin + first.elapsed_time(event) / 1e3 for host, event in self._moments]
        return [{"lane": lane, "name": name, "start": times[a], "end": times[b]} for lane, name, a, b in self._slices]
