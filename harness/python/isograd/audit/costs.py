"""What a rank's steps cost: time, waits and memory. Nothing here waits for a GPU."""

import resource
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import torch

from isograd.pytorch.meter import tensor_bytes
from isograd.record.clock import Clock
from isograd.trace.files import Json


def _memory(device: torch.device) -> Json:
    if device.type == "cuda":
        figures = torch.cuda.memory_stats(device)
        return {"memory": tensor_bytes(figures, "current"), "peak": tensor_bytes(figures, "peak")}
    # Mapped files are left out, since a data set's pages would look like a leak.
    _, resident, of_files, *_ = map(int, Path("/proc/self/statm").read_text().split())
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {"memory": (resident - of_files) * resource.getpagesize(), "peak": peak}


class Costs:
    def __init__(self) -> None:
        self._clock, self._thread = Clock(), threading.get_ident()
        self._ended_at: float | None = None
        self._steps: list[Json] = []
        self._parts = {"data": 0.0, "own_cpu": 0.0}  # Of this step, in seconds.

    @contextmanager
    def _timing(self, part: str, clock: Callable[[], float]) -> Iterator[None]:
        started = clock()
        try:
            yield
        finally:
            if threading.get_ident() == self._thread:
                self._parts[part] += clock() - started

    def excluded(self) -> AbstractContextManager[None]:
        """Work of isograd's. Its wall time would also have the time in which other processes had the core."""
        return self._timing("own_cpu", time.thread_time)

    def loading(self) -> AbstractContextManager[None]:
        return self._timing("data", time.perf_counter)

    def mark(self) -> None:
        """A wait for other ranks cannot last past this moment, or start before it."""
        if threading.get_ident() == self._thread:
            with self._clock.paused():
                pass

    def note_call(self) -> None:
        if not self._clock.communicated:
            self.mark()
            self._clock.communicated = True

    def end_step(self, spent: float, is_checked: bool) -> None:
        """`spent` is isograd's own time in it. The first step's time is mostly start-up, and does not count."""
        self.mark()
        now, timing = time.perf_counter(), self._clock.take() or {}
        if self._ended_at is not None:
            step = {"seconds": now - self._ended_at, "spent": spent, "is_checked": is_checked}
            self._steps.append(step | timing | self._parts)
        self._ended_at, self._parts = now, dict.fromkeys(self._parts, 0.0)

    def take(self, device: torch.device) -> Json | None:
        """Of the steps since the last call."""
        steps, self._steps = self._steps, []
        if not steps:
            return None
        plain = [step for step in steps if not step["is_checked"]]
        pulse: Json = {"steps": len(steps), **_memory(device)}
        pulse |= {key: sum(step[key] for step in steps) for key in ("seconds", "data", "spent")}
        pulse["step_seconds"] = statistics.median(step["seconds"] - step["spent"] for step in plain or steps)
        pulse["steady"] = statistics.median(step["spent"] for step in plain) if plain else 0
        # A GPU's host only queues the work, and cannot see what the GPU waits for.
        if device.type == "cpu" and "wait_seconds" in steps[0]:
            pulse["wait"] = sum(step["wait_seconds"] for step in steps)
            pulse["work_seconds"] = statistics.median(max(0, step["cpu_seconds"] - step["own_cpu"]) for step in steps)
        return pulse
