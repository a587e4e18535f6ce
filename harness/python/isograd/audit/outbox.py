"""A rank's records, on their way to the judge. Each file holds some, and the judge removes those that it has read."""

import contextlib
import os
import threading
import time
from pathlib import Path

from isograd.runtime.flight import FlightRecord
from isograd.trace.files import Json, write_json

# If the judge is gone, older files are removed.
_MOST_FILES = 32


class Outbox:
    def __init__(self, folder: Path, sender: Json) -> None:
        """Each file repeats `sender`, so that any may be lost."""
        self._name = f"{time.time_ns():020}-{sender['rank']}-{os.getpid()}"
        self._folder, self._sender = folder, sender | {"process": self._name}
        self._records: list[Json] = []
        self._number, self._sent_at = 0, 0.0
        # A file system takes only so many new files a second.
        self._interval: float = max(1, sender["world_size"] / 100)
        self._lock = threading.RLock()
        self._still = folder / f"still-{sender['rank']}.record"
        self._still_looks = 0
        # An earlier launch may have left them.
        for suffix in (".record", ".log"):
            self._still.with_suffix(suffix).unlink(missing_ok=True)

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._sent_at > self._interval

    def add(self, kind: str, record: Json) -> None:
        with self._lock:
            self._records.append({"kind": kind} | record)

    def _path(self, number: int) -> Path:
        return self._folder / f"{self._name}.{number:012}.json"

    def send(self) -> None:
        """What cannot be written is dropped. The judge sees that a number is missing."""
        with self._lock:
            records, self._records, self._sent_at = self._records, [], time.monotonic()
            number, self._number = self._number, self._number + 1
            with contextlib.suppress(OSError):
                self._path(number - _MOST_FILES).unlink(missing_ok=True)
                # Once isograd has removed the folder, nobody would remove it again.
                if self._folder.exists():
                    write_json(self._path(number), self._sender | {"number": number, "records": records})

    def note_look(self, is_still: bool, flight: FlightRecord) -> None:
        """From another thread. While the rank stands still, its flight record is there for isograd to read."""
        if self._records and self.is_due:
            self.send()
        looks, self._still_looks = self._still_looks, (self._still_looks + 1) * is_still
        first_look = int(4 * self._interval)
        if self._still_looks == first_look:
            self.leave_flight_record(flight)
        elif looks >= first_look and not is_still:
            with contextlib.suppress(OSError):
                self._still.unlink(missing_ok=True)

    def leave_flight_record(self, flight: FlightRecord, last_words: str = "") -> None:
        with contextlib.suppress(OSError):
            if last_words:
                self._still.with_suffix(".log").write_text(last_words, errors="replace")
            self._still.with_suffix(".draft").write_bytes(bytes(flight))
            self._still.with_suffix(".draft").replace(self._still)
