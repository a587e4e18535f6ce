"""The recorder in a job that the user's own command starts. Any of its processes may turn out to be a rank."""

import atexit
import multiprocessing.util
import os
import sys
import threading
from typing import Any

import torch.distributed as dist

from isograd.record.adapter import Function, patch_group_start
from isograd.record.process import ParallelRank
from isograd.runtime.attach import FOLDER, note_lack_of_gpus, one_process_start
from isograd.runtime.launch import Launch
from isograd.trace.files import write_json
from isograd.trace.findings import Code

_ALONE = (
    "the command trains on one process, so there is no parallel run to judge. Give the command that starts two or "
    "more, such as torchrun --nproc-per-node 2."
)


class AttachedRank(ParallelRank):
    """Its hooks are in place from PyTorch's import on, and rest until the process has a rank."""

    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        self._has_joined = self._has_failed = self._is_exiting = False
        if self.hooks is not None:
            self.hooks.recorder.finished = True
        patch_group_start(self._start_group)

    def _start_group(self, real: Function, *arguments: Any, **options: Any) -> Any:
        result = real(*arguments, **options)
        if not self._has_joined and FOLDER in os.environ:
            self._join(dist.get_rank(), dist.get_world_size())
        return result

    def _join(self, rank: int, world_size: int) -> None:
        if world_size == 1:
            self.stop(Code.NOT_COMPARABLE.finding("error", _ALONE))
        self._has_joined = True
        if rank == 0:
            write_json(self.launch.folder / "done-start", one_process_start())
        # What this rank starts, such as a loader's workers, is no rank.
        del os.environ[FOLDER]
        self.launch.join(rank, world_size)
        self.take_rank()
        if self.hooks is not None:
            self.hooks.thread = threading.get_ident()
            self.hooks.recorder.finished = False
        self._pid, report = os.getpid(), sys.excepthook

        def fail(kind: Any, error: BaseException, frames: Any) -> None:
            self._has_failed = True
            note_lack_of_gpus(self.launch.folder, error)
            self.launch.flight.note_failure(error)
            report(kind, error, frames)
            sys.stderr.flush()
            self.launch.flight.note_exit(1)

        sys.excepthook = fail
        atexit.register(self._finish)
        # A child of multiprocessing need not run atexit's functions.
        multiprocessing.util.Finalize(None, self._finish, exitpriority=100)

    def _finish(self) -> None:
        if os.getpid() == self._pid and not self._has_failed:
            self._is_exiting = True
            self.finish()

    def end(self, ending: dict[str, Any]) -> None:
        # Only the command's status will tell whether the script ended well.
        super().end(ending | {"exits": True} if self._is_exiting else ending)

    def step_past_end(self) -> None:
        if not self._has_joined and FOLDER in os.environ:
            self.stop(Code.NOT_COMPARABLE.finding("error", _ALONE))


def prepare() -> None:
    AttachedRank(Launch(os.environ[FOLDER], has_keeper=False))
