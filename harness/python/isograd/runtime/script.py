"""Runs a user's script in this process, and ends the process."""

import ctypes
import multiprocessing
import os
import runpy
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from isograd.runtime.attach import note_lack_of_gpus
from isograd.runtime.flight import Activity
from isograd.runtime.launch import Launch

_RECORDERS = "ISOGRAD_RECORDERS"
_FIRST_FOLDER = Path.cwd()


def _stop_children() -> None:
    for child in multiprocessing.active_children():
        # A data loader would take its worker's end for a crash.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        child.terminate()


def die_with_parent() -> None:
    set_parent_death_signal = 1
    ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)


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


def hand_over(launch: Launch, recorder: str) -> None:
    """Starts the script again under another framework's recorder. Returns if this process has gone there before."""
    tried = os.environ.get(_RECORDERS, "").split()
    if recorder not in tried:
        os.environ[_RECORDERS] = " ".join([*tried, recorder])
        os.chdir(_FIRST_FOLDER)
        os.execv(sys.executable, [*sys.orig_argv[:-2], recorder, str(launch.folder)])
