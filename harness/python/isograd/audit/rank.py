"""Puts the auditor into a process of the job, which may or may not turn out to be a rank."""

import atexit
import multiprocessing.util
import os
import sys
import threading
import traceback
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import isograd
from isograd.audit.auditor import Auditor
from isograd.audit.outbox import Outbox
from isograd.audit.states import follow_checkpoints
from isograd.pytorch.collectives import CollectiveHook
from isograd.record.adapter import Adapter, Function, patch_group_start
from isograd.record.adapters import ADAPTERS
from isograd.record.draws import see_draws
from isograd.record.models import Models
from isograd.trace.files import read_json

FOLDER = "ISOGRAD_AUDIT"
# Ranks of one launch have these in common.
_LAUNCH = ("MASTER_PORT", "TORCHELASTIC_RUN_ID")


class AuditedRank:
    def __init__(self, folder: Path) -> None:
        self._folder, self._pid = folder, 0
        adapters: list[Adapter] = [adapter() for adapter in ADAPTERS]
        settings = read_json(folder / "settings")
        overhead, self._launchers = settings["overhead"], settings["launchers"]
        isograd._recorder = self._auditor = Auditor(Models(adapters, may_communicate=False), overhead, self._join)
        self._auditor.hooks.install()
        follow_checkpoints(self._auditor)
        patch_group_start(self._start_group)
        os.register_at_fork(after_in_child=self._after_fork)

    def _start_group(self, real: Function, *arguments: Any, **options: Any) -> Any:
        result = real(*arguments, **options)
        with self._auditor.guarded():
            self._auditor.join()
        return result

    def _after_fork(self) -> None:
        """A rank's child is a loader's worker. Any other process's may become a rank."""
        if self._pid:
            self._auditor.finished = True
            self._draws._destroy()
        else:
            self._auditor.hooks.thread = threading.get_ident()

    def _draw(self, draw: Function, _: str) -> Any:
        values = draw()
        self._auditor.note_draw(values)
        return values

    def _ranks_started(self, size: int) -> int:
        """How many the audited command has started, at least. Others may belong to another host's audit."""
        launchers = {name for name, value in self._launchers.items() if os.environ.get(name, "") != value}
        if launchers == {"TORCHELASTIC_RUN_ID"}:
            return min(size, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        return size if launchers else 1

    def _join(self) -> Outbox:
        auditor, variables = self._auditor, os.environ
        rank, size = int(variables.get("RANK", 0)), int(variables.get("WORLD_SIZE", 1))
        if dist.is_initialized():
            rank, size = dist.get_rank(), dist.get_world_size()
        launch = " ".join(variables.get(name, "") for name in _LAUNCH)
        sender = {"rank": rank, "world_size": size, "host": os.uname().nodename, "launch": launch}
        sender["is_restart"] = variables.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
        outbox = Outbox(self._folder, sender | {"started": self._ranks_started(size)})
        # What this rank starts is no rank.
        variables.pop(FOLDER, None)
        self._collectives, self._draws = CollectiveHook(auditor.note_call), see_draws(["normal_"], self._draw)
        self._pid, auditor.hooks.thread, report = os.getpid(), threading.get_ident(), sys.excepthook
        auditor.flight.begin()
        auditor.flight.watch(lambda is_still: outbox.note_look(is_still, auditor.flight))

        def fail(kind: Any, error: BaseException, frames: Any) -> None:
            with auditor.guarded():
                auditor.flight.note_exit(1)
                outbox.leave_flight_record(auditor.flight, "".join(traceback.format_exception(error, limit=-4)))
            report(kind, error, frames)

        sys.excepthook = fail
        atexit.register(self._finish)
        # A child of multiprocessing need not run atexit's functions.
        multiprocessing.util.Finalize(None, self._finish, exitpriority=100)
        return outbox

    def _finish(self) -> None:
        if os.getpid() == self._pid:
            self._auditor.finish()


def prepare() -> None:
    if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 10):
        raise RuntimeError(f"it has PyTorch {torch.__version__}, and isograd needs 2.10 or later")
    if FOLDER in os.environ:
        AuditedRank(Path(os.environ[FOLDER]))
