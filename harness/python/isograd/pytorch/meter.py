"""A rank's time and memory in one step."""

import ctypes
import time

import torch

from isograd.trace.files import Json


def tensor_bytes(statistics: dict[str, int], moment: str) -> int:
    """Allocated bytes include the rest of a reused block, which can look like growth. cudaMallocAsync has no others."""
    kind = "requested_bytes" if statistics.get("requested_bytes.all.peak") else "allocated_bytes"
    return statistics[f"{kind}.all.{moment}"]


class Meter:
    def __init__(self, device: torch.device, memory_library: str) -> None:
        self._device = device
        self._cuda = device.type == "cuda"
        self._counter = ctypes.CDLL(memory_library) if memory_library and not self._cuda else None
        if self._counter is not None:
            self._counter.isograd_live_bytes.restype = self._counter.isograd_peak_bytes.restype = ctypes.c_int64
            self._counter.isograd_count_cpu_tensors()

    def begin_step(self) -> None:
        self._seconds = self._cpu_seconds = 0.0
        self._events: list[torch.cuda.Event] = []
        self._peak = self._reserved = 0
        self._started_at = time.monotonic()
        self.resume()

    def resume(self) -> None:
        if self._cuda:
            torch.cuda.reset_peak_memory_stats(self._device)
        elif self._counter is not None:
            self._counter.isograd_reset_peak()
        self._mark(-1)

    def pause(self) -> None:
        self._mark(1)
        if self._cuda:
            statistics = torch.cuda.memory_stats(self._device)
            self._peak = max(self._peak, tensor_bytes(statistics, "peak"))
            self._reserved = max(self._reserved, statistics["reserved_bytes.all.peak"])
        elif self._counter is not None:
            self._peak = max(self._peak, self._counter.isograd_peak_bytes())

    def _mark(self, sign: int) -> None:
        self._seconds += sign * time.perf_counter()
        self._cpu_seconds += sign * time.thread_time()
        if self._cuda:
            self._events.append(torch.cuda.Event(enable_timing=True))
            self._events[-1].record()

    def timing(self) -> Json:
        """Call pause() first. Gloo has threads of its own, so this thread is off the CPU only while it waits."""
        seconds, busy = self._seconds, min(self._cpu_seconds, self._seconds)
        waited: float | None = seconds - busy
        if self._cuda:
            self._events[-1].synchronize()
            seconds = sum(map(torch.cuda.Event.elapsed_time, self._events[::2], self._events[1::2])) / 1e3
            # PyTorch orders its streams inside C++, so a GPU's waits cannot be told from its work.
            waited, busy = None, self._cpu_seconds
        return {"step_seconds": seconds, "wait_seconds": waited, "cpu_seconds": busy, "started_at": self._started_at}

    def memory(self, state_bytes: Json) -> Json | None:
        if self._counter is not None:
            return {"live_bytes": self._counter.isograd_live_bytes(), "peak_bytes": self._peak} | state_bytes
        if not self._cuda:
            return None
        # A block that another stream has used counts until the first allocation after that stream is done with it.
        torch.cuda.synchronize(self._device)
        torch.empty(1, device=self._device)
        live = tensor_bytes(torch.cuda.memory_stats(self._device), "current")
        return {"live_bytes": live, "peak_bytes": self._peak, "reserved_bytes": self._reserved} | state_bytes
