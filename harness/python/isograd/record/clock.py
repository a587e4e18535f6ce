"""The time that a script's rank spends on its own work, for the `balance` check."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from isograd.trace.files import Json

_SCHEDULER = Path("/proc/thread-self/schedstat")


class Clock:
    """The main thread's time off the CPU counts as a wait if it issued a collective meanwhile, and else as work."""

    def __init__(self) -> None:
        self.communicated = False
        self._own = self._waited = 0.0
        self._known = _SCHEDULER.exists()
        self._since = self._now()

    def _now(self) -> tuple[float, float]:
        # Time in the scheduler's queue is left out, since other ranks had the core.
        queued = int(_SCHEDULER.read_text().split()[1]) / 1e9 if self._known else 0
        return time.perf_counter() - queued, time.thread_time()

    @contextmanager
    def paused(self) -> Iterator[None]:
        now = self._now()
        elapsed, busy = max(0.0, now[0] - self._since[0]), now[1] - self._since[1]
        waited = max(0.0, elapsed - busy) if self.communicated else 0
        self._own += elapsed - waited
        self._waited += waited
        try:
            yield
        finally:
            self.communicated, self._since = False, self._now()

    def take(self) -> Json | None:
        timing = {"step_seconds": self._own + self._waited, "wait_seconds": self._waited, "cpu_seconds": self._own}
        self._own = self._waited = 0.0
        return timing if self._known else None
