"""Times a script's steps while nothing is recorded. A step ends when the optimizer gets its gradients."""

import itertools
import threading
import time
from collections import Counter
from pathlib import Path
from typing import Any

from isograd.jax.arrays import Host, device_keys
from isograd.record_jax.taps import Leaves, observe
from isograd.runtime.launch import Launch
from isograd.trace.steps import write_timed_pass


class Stopwatch:
    def __init__(self, launch: Launch, ranks: dict[Any, int]) -> None:
        """`ranks` are those of this process's devices."""
        self._launch, self._ranks = launch, ranks
        self._lock = threading.RLock()
        self._turns: Counter[int | None] = Counter()
        self._moments: list[tuple[float, float]] = []
        self._has_stopped = False

    def tap(self, gradients: Leaves) -> None:
        # The smallest, so that the callback waits for backward and copies next to nothing.
        observe(self._tick, [min(gradients.values(), key=lambda leaf: leaf.size)])

    def _tick(self, place: int | None, _: list[Host]) -> None:
        with self._lock:
            self._launch.flight.progress()
            self._turns[place] += 1
            if not self._has_stopped and self._turns[place] > len(self._moments):
                self._moments.append((time.monotonic(), time.process_time()))
                # The first step after compiling is slow.
                if len(self._moments) > self._launch.job["timed_steps"] + 1:
                    self.stop()

    def stop(self) -> None:
        """Also at the script's end, with the steps that there were."""
        with self._lock:
            if self._has_stopped:
                return
            self._has_stopped = True
            timings = [
                {
                    "step_seconds": end - begin,
                    "wait_seconds": None,
                    "cpu_seconds": min(end - begin, (spent - before) / len(self._ranks)),
                    "started_at": begin,
                }
                for (begin, before), (end, spent) in itertools.pairwise(self._moments[1:])
            ]
            for device, rank in self._ranks.items():
                steps = [device_keys(device) | {"timing": timing} for timing in timings]
                write_timed_pass(Path(self._launch.job["trace"]), rank, steps, None)
                self._launch.done(f"timed-{rank}", {"steps": len(steps)})
