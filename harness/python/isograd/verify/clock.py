"""The time that a script's rank spends on its own work, for the `balance` check."""

import time
from pathlib import Path

from isograd.launch import Json

_SCHEDULER = Path("/proc/thread-self/schedstat")


class Clock:
    """The main thread's time off the CPU is a wait if it issued a collective meanwhile, and else its own slowness."""

    def __init__(self) -> None:
        self.communicated = False
        self._own = self._waited = 0.0
        self._known = _SCHEDULER.exists()
        self._since = self._now()

    def _now(self) -> tuple[float, float]:
        # Time in the scheduler's queue is neither: other ranks had the core.
        queued = int(_SCHEDULER.read_text().split()[1]) / 1e9 if self._known else 0
        return time.perf_counter() - queued, time.thread_time()

    def stop(self) -> None:
        now = self._now()
        elapsed, busy = max(0.0, now[0] - self._since[0]), now[1] - self._since[1]
        waited = max(0.0, elapsed - busy) if self.communicated else 0
        self._own += elapsed - waited
        self._waited += waited

    def start(self) -> None:
        self.communicated = False
        self._since = self._now()

    def take(self) -> Json | None:
        timing = {"step_seconds": self._own + self._waited, "wait_seconds": self._waited, "cpu_seconds": self._own}
        self._own = self._waited = 0.0
        return timing if self._known else None
