"""The time and memory of this process's devices, and the compiled programs that they run."""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import jax

from isograd.engines.jax.stage import Stage
from isograd.trace.files import Json


def bytes_by_device(arrays: Iterable[jax.Array]) -> Counter[Any]:
    shards = [shard for array in arrays if not array.is_deleted() for shard in array.addressable_shards]
    # Several arrays may be views of one buffer.
    buffers = {(shard.device, shard.data.unsafe_buffer_pointer()): shard.data.nbytes for shard in shards}
    totals: Counter[Any] = Counter()
    for (device, _), size in buffers.items():
        totals[device] += size
    return totals


class Meter:
    """XLA's allocators give no peak for one step. But every step runs the same programs, so the first one's counts."""

    def __init__(self, on_progress: Callable[[], None]) -> None:
        self.on_progress = on_progress
        self._peaks: Counter[Any] = Counter()
        self._above_rest: Counter[Any] | None = None

    def begin_step(self) -> None:
        self._seconds = self._cpu_seconds = 0.0
        self._started_at = time.monotonic()
        self.resume()

    def resume(self) -> None:
        self._seconds -= time.perf_counter()
        self._cpu_seconds -= time.process_time()

    def pause(self) -> None:
        """Call it once the devices are done."""
        self._seconds += time.perf_counter()
        self._cpu_seconds += time.process_time()

    def timing(self, share: float) -> Json:
        """XLA's threads serve all devices and also communicate, so a device gets a share of their whole time."""
        busy = min(self._cpu_seconds * share, self._seconds)
        return {
            "step_seconds": self._seconds,
            "wait_seconds": None,
            "cpu_seconds": busy,
            "started_at": self._started_at,
        }

    def note_call(self, compiled: Any, devices: list[Any]) -> None:
        self.on_progress()
        if self._above_rest is None:
            needs, live = compiled.memory_analysis(), bytes_by_device(jax.live_arrays())
            more = needs.temp_size_in_bytes + needs.output_size_in_bytes - needs.alias_size_in_bytes
            self._peaks |= Counter({device: live[device] + more for device in devices})

    def memory(self, devices: Iterable[Any]) -> dict[Any, Json]:
        live = bytes_by_device(jax.live_arrays())
        if self._above_rest is None:
            self._above_rest = self._peaks - live
        return {own: {"live_bytes": live[own], "peak_bytes": live[own] + self._above_rest[own]} for own in devices}


class Program:
    """A function on one stage. Its first call compiles it, and all calls must have the same shapes."""

    def __init__(self, function: Callable[..., Any], stage: Stage, meter: Meter, **options: Any) -> None:
        self._jitted, self._stage, self._meter = jax.jit(function, keep_unused=True, **options), stage, meter
        self._compiled: Any = None

    def __call__(self, *arguments: Any) -> Any:
        if self._compiled is None:
            self._compiled = self._jitted.lower(*arguments).compile()
        self._meter.note_call(self._compiled, self._stage.own)
        return self._compiled(*arguments)
