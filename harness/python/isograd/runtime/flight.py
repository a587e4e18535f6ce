"""The flight record of harness/protocol/flight_record.hpp, from which the supervisor explains a hang or a crash."""

import ctypes
import enum
import errno
import hashlib
import mmap
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path

from isograd.trace.steps import Call

KEPT_CALLS = 256
# The members of a group may give these different sizes, so the supervisor must not compare them.
_UNEVEN = ("all_to_all", "gather", "scatter", "barrier")
# The standard library, and the folder that holds this package.
_LIBRARIES = ("<", str(Path(threading.__file__).parent), str(Path(__file__).parents[2]))


def is_users(file: str) -> bool:
    """Whether this is a file of the user's own code."""
    return "-packages/" not in file and not file.startswith(_LIBRARIES)


class Activity(enum.IntEnum):
    STARTING, COMPUTING, CONNECTING, WAITING, AT_BARRIER, WAITING_FOR_JUDGE = range(6)


class Failure(enum.IntEnum):
    UNKNOWN, DISK_FULL, MISSING_MODULE = range(3)


class _Call(ctypes.Structure):
    _fields_ = (
        ("group", ctypes.c_uint64),
        ("sequence", ctypes.c_int64),
        ("bytes", ctypes.c_int64),
        ("group_name", ctypes.c_char * 32),
        ("operation", ctypes.c_char * 32),
        ("sends_to", ctypes.c_int32 * 2),
        ("receives_from", ctypes.c_int32 * 2),
    )


class _GroupCount(ctypes.Structure):
    _fields_ = (("group", ctypes.c_uint64), ("issued", ctypes.c_int64))


class _Record(ctypes.Structure):
    _fields_ = (
        ("keeper_pid", ctypes.c_int32),
        ("worker_pid", ctypes.c_int32),
        ("wait_status", ctypes.c_int32),
        ("ended_at", ctypes.c_int64),
        ("core_use", ctypes.c_int64 * 6),
        ("progress", ctypes.c_uint64),
        ("activity", ctypes.c_int32),
        ("step", ctypes.c_int32),
        ("timed", ctypes.c_bool),
        ("connecting_to", ctypes.c_char * 32),
        ("place", ctypes.c_char * 200),
        ("failure", ctypes.c_int8),
        ("call_count", ctypes.c_int64),
        ("awaited", ctypes.c_int64),
        ("groups", _GroupCount * 32),
        ("calls", _Call * KEPT_CALLS),
    )


class FlightRecord:
    def __init__(self, path: Path | None) -> None:
        """With no path, no other process reads it."""
        memory: bytearray | mmap.mmap = bytearray(ctypes.sizeof(_Record))
        if path is not None:
            with path.open("r+b") as file:
                memory = mmap.mmap(file.fileno(), 0)
        if len(memory) != ctypes.sizeof(_Record):
            raise RuntimeError("isograd and its Python package are from different builds")
        self._record = _Record.from_buffer(memory)
        self._groups: dict[str, int] = {}

    def __bytes__(self) -> bytes:
        return bytes(self._record)

    @staticmethod
    def without_keeper(path: Path) -> "FlightRecord":
        """For a rank of the user's own launcher."""
        draft = path.with_suffix(".draft")
        draft.write_bytes(bytes(ctypes.sizeof(_Record)))
        record = FlightRecord(draft)
        record._record.worker_pid = os.getpid()
        draft.replace(path)
        return record

    def note_exit(self, status: int) -> None:
        """In a keeper's place."""
        self._record.wait_status, self._record.ended_at = status << 8, time.time_ns()

    def begin(self) -> None:
        """Forgets the calls so far."""
        self._record.call_count = 0
        self._groups.clear()
        self._record.groups = (_GroupCount * 32)()
        self.reach(-1)

    def reach(self, step: int, timed: bool = False) -> None:
        self._record.step, self._record.timed = step, timed
        self.progress()

    def progress(self, activity: Activity = Activity.COMPUTING) -> None:
        self._record.activity = activity
        self._record.progress += 1

    def add(self, call: Call) -> None:
        record = self._record
        if (group := self._groups.get(call.group_id)) is None:
            digest = hashlib.blake2b(repr((call.group_id, call.ranks)).encode(), digest_size=8).digest()
            group = self._groups[call.group_id] = int.from_bytes(digest, "little") | 1
        count = next((entry for entry in record.groups if entry.group in (0, group)), None)
        if count is None:
            return
        count.group = group
        # An exchange involves two members only, so it must not shift the numbers of the group's collectives.
        count.issued += call.peer is None
        peers = ((call.peer if call.operation == side else -1, -1) for side in ("send", "receive"))
        size = 0 if call.operation in _UNEVEN else call.bytes
        names = call.group.encode()[:32], call.operation.encode()[:32]
        record.calls[record.call_count % KEPT_CALLS] = _Call(group, count.issued, size, *names, *peers)
        record.call_count += 1
        if record.activity == Activity.WAITING:
            record.activity = Activity.COMPUTING

    def note_failure(self, error: BaseException) -> None:
        """Call this before printing the error, which fails too on a full disk."""
        # Only the text tells a full disk: PyTorch's C++ and its checkpoints turn the OSError into errors of their own.
        text = "".join(traceback.format_exception(error))
        if any(os.strerror(code) in text for code in (errno.ENOSPC, errno.EDQUOT)):
            self._record.failure = Failure.DISK_FULL
        elif any(isinstance(cause, ModuleNotFoundError) for cause in (error, error.__cause__, error.__context__)):
            self._record.failure = Failure.MISSING_MODULE

    def watch(self, on_look: Callable[[bool], None] = lambda is_still: None) -> None:
        """PyTorch waits inside C++, where no hook runs. So a thread notes where the main thread stands still."""
        threading.Thread(target=self._watch, args=[on_look], daemon=True, name="isograd-watch").start()

    def _watch(self, on_look: Callable[[bool], None]) -> None:
        record = self._record
        seen = None
        while True:
            time.sleep(0.25)
            now = record.progress, record.call_count
            if not (is_still := now == seen):
                seen, record.place = now, b""
            elif record.activity in (Activity.COMPUTING, Activity.WAITING):
                self._note_place()
            on_look(is_still)

    def _note_place(self) -> None:
        """Notes the innermost line of the user's own code, and then the innermost of all."""
        if (innermost := sys._current_frames().get(threading.main_thread().ident or 0)) is None:
            return
        files = ((frame, frame.f_code.co_filename) for frame, _ in traceback.walk_stack(innermost))
        users = (frame for frame, file in files if is_users(file))
        frames = dict.fromkeys((next(users, innermost), innermost))
        places = [f"{Path(f.f_code.co_filename).name}:{f.f_lineno} in {f.f_code.co_name}" for f in frames]
        self._record.place = ("at " + ", then ".join(places)).encode(errors="replace")[:200]
        waits = "/torch/distributed/" in innermost.f_code.co_filename and self._record.call_count > 0
        self._record.awaited = self._record.call_count - 1
        if self._record.activity in (Activity.COMPUTING, Activity.WAITING):
            self._record.activity = Activity.WAITING if waits else Activity.COMPUTING
