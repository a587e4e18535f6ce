"""Runs a script in this process, under the recorder or not."""

import multiprocessing
import os
import runpy
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import isograd
from isograd.record.adapter import Adapter, Process
from isograd.record.adapters import ADAPTERS
from isograd.record.hooks import Hooks
from isograd.record.models import Models
from isograd.record.noise import Noise
from isograd.record.recorder import Recorder
from isograd.record.runs import Run
from isograd.runtime.attach import note_lack_of_gpus
from isograd.runtime.flight import Activity
from isograd.runtime.journal import Journal
from isograd.runtime.launch import Launch
from isograd.trace.files import Json


def _stop_children() -> None:
    for child in multiprocessing.active_children():
        # A data loader would take its worker's end for a crash.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        child.terminate()


def leave(status: int) -> NoReturn:
    """Skips the script's exit handlers and PyTorch's destructors, which may wait for other ranks."""
    _stop_children()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def wait_to_be_ended(launch: Launch) -> NoReturn:
    """Exiting now would break the connections that slower ranks still need."""
    launch.flight.progress(Activity.AT_BARRIER)
    sys.stdout.flush()
    sys.stderr.flush()
    _stop_children()
    while True:
        threading.Event().wait()


def linger(launch: Launch, are_all_done: Callable[[], bool], seconds: int = 1) -> None:
    """Returns if the others are not done by then. They may need this rank to go on, as a later pipeline stage does."""
    for _ in range(100 * seconds):
        if are_all_done():
            wait_to_be_ended(launch)
        time.sleep(0.01)


def surround(launch: Launch, **facts: Any) -> tuple[list[Adapter], Journal]:
    """Stands in for GPUs that are not there, and keeps the script from leaving anything behind."""
    job = launch.job
    adapters: list[Adapter] = [adapter() for adapter in ADAPTERS]
    journal = Journal(Path(job["journal"]), [launch.folder, Path(job["trace"])])
    asked = partial(launch.done, "asks-for-gpus", {})
    process = Process(journal, launch.folder, job["gpus"], job["claims_gpus"], asked, lambda: None, None)
    process = replace(process, without=tuple(job["without"]), shares_gpus=job["shares_gpus"], **facts)
    for adapter in adapters:
        adapter.prepare(process)
    return adapters, journal


def record(
    launch: Launch, run: Run, on_end: Callable[[Json], None], past_end: Callable[[], None], **facts: Any
) -> Hooks:
    """Puts the hooks in place. `facts` are those of `Process`."""

    def note(fact: str, value: Any) -> None:
        setattr(recorder.facts, fact, value)

    facts |= {"on_gpu_use": partial(note, "stands_in", True), "on_compression": partial(note, "compression")}
    facts |= {"on_gpu_sharing": partial(note, "shares_gpu", True)}
    noise = Noise(launch.job["accept"], "dropout" not in launch.job["without"])
    adapters, journal = surround(launch, **facts)
    recorder: Recorder = Recorder(run, Models(adapters), noise, on_end)
    isograd._recorder = recorder
    recorder.on_training = lambda: setattr(journal, "is_training", True)
    hooks = Hooks(recorder, past_end)
    hooks.install()
    if run.replay is not None:
        run.replay.install(recorder)
    return hooks


def run_script(launch: Launch, on_end: Callable[[], None]) -> NoReturn:
    job = launch.job
    sys.argv = [job["script"], *job["arguments"]]
    sys.path.append(sys.path.pop(0))
    sys.path.insert(0, str(Path.cwd() if job["is_module"] else Path(job["script"]).resolve().parent))
    try:
        if job["is_module"]:
            runpy.run_module(job["script"], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(job["script"], run_name="__main__")
    except SystemExit as ending:
        if ending.code not in (0, None):
            print("" if isinstance(ending.code, int) else f"{ending.code}\n", end="", file=sys.stderr)
            leave(ending.code if isinstance(ending.code, int) else 1)
    except BaseException as error:
        launch.flight.note_failure(error)
        note_lack_of_gpus(launch.folder, error)
        frames = error.__traceback__
        # The traceback starts at the script.
        while frames and frames.tb_next and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        leave(1)
    on_end()
    leave(0)
