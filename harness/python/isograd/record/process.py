"""Runs a script under the recorder, and stops it after its first steps."""

import ctypes
import itertools
import multiprocessing
import os
import runpy
import shutil
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NoReturn

import isograd
from isograd.record.adapter import Process
from isograd.record.adapters import ADAPTERS
from isograd.record.hooks import Hooks
from isograd.record.models import Models
from isograd.record.noise import Noise
from isograd.record.recorder import Recorder
from isograd.record.replay import UNAIDED, Plan, Playing, Recording
from isograd.record.runs import OneProcessRun, ParallelRun, Run
from isograd.record.tape import TapeWriter
from isograd.record.torchrun import imitate_torchrun
from isograd.runtime.flight import Activity
from isograd.runtime.journal import Journal, restore
from isograd.runtime.launch import Launch
from isograd.trace.files import Json, read_json, write_json
from isograd.trace.findings import Code
from isograd.trace.steps import StepReader, drop_claims

# A one-process run that overflows where the parallel run did not is repeated with its loss scale divided by the next.
HEADROOMS = (1, 8, 512)
_attempts = itertools.count()


def _stop_children() -> None:
    for child in multiprocessing.active_children():
        # A data loader would take its worker's end for a crash.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        child.terminate()


def _exit(status: int) -> NoReturn:
    """Skips the script's exit handlers and PyTorch's destructors, which may wait for other ranks."""
    _stop_children()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _record(
    launch: Launch,
    run: Run,
    on_end: Callable[[Json], None],
    past_end: Callable[[], None],
    give_up: Callable[[str], NoReturn] | None = None,
) -> Hooks:
    """Puts the hooks in place, and keeps the script from leaving anything behind."""
    job = launch.job
    models = Models([adapter() for adapter in ADAPTERS])
    recorder = isograd._recorder = Recorder(run, models, Noise(job["accept"], job["keeps_dropout"]), on_end)
    journal = Journal(Path(job["journal"]), [launch.folder, Path(job["trace"])])
    recorder.on_training = lambda: setattr(journal, "is_training", True)
    asked, used = partial(launch.done, "asks-for-gpus", {}), partial(setattr, recorder.facts, "stands_in", True)
    for adapter in models.adapters:
        adapter.prepare(Process(journal, launch.folder, job["gpus"], job["claims_gpus"], asked, used, give_up))
    hooks = Hooks(recorder, past_end)
    hooks.install()
    return hooks


def _run_script(launch: Launch, recorder: Recorder) -> NoReturn:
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
            _exit(ending.code if isinstance(ending.code, int) else 1)
    except BaseException as error:
        launch.flight.note_failure(error)
        frames = error.__traceback__
        # The traceback starts at the script.
        while frames and frames.tb_next and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        _exit(1)
    recorder.finish()
    _exit(0)


class ParallelRank:
    def __init__(self, launch: Launch) -> None:
        self.launch, trace = launch, Path(launch.job["trace"])
        self._tape = TapeWriter(trace)
        self._run = ParallelRun(trace, launch.rank, launch.job["steps"], launch.flight, self.stop)
        self._replay = self._run.replay = Recording(self._tape)
        self.hooks = _record(launch, self._run, self.end, self.step_past_end)
        self.recorder = self.hooks.recorder

    def take_rank(self) -> None:
        launch = self.launch
        self._run.take_rank(launch.rank, launch.world_size, launch.flight)
        self._tape.rank, self._replay.pid = launch.rank, os.getpid()
        launch.flight.begin()
        launch.flight.watch()

    def _wait_for_supervisor(self) -> NoReturn:
        """The supervisor ends the job. Exiting now would break the connections that slower ranks still need."""
        self.launch.flight.progress(Activity.AT_BARRIER)
        sys.stdout.flush()
        _stop_children()
        while True:
            threading.Event().wait()

    def step_past_end(self) -> None:
        self._wait_for_supervisor()

    def stop(self, reason: Json) -> NoReturn:
        self.launch.done("stop", reason)
        self._wait_for_supervisor()

    def end(self, ending: Json) -> None:
        self.launch.done(self.launch.rank, ending)
        # A later pipeline stage comes to its next call of the model only if this rank goes on.
        for _ in range(100):
            if self.launch.has(*(f"done-{rank}" for rank in range(self.launch.world_size))):
                self._wait_for_supervisor()
            time.sleep(0.01)


def _run_parallel(launch: Launch) -> NoReturn:
    imitate_torchrun(launch, "parallel")
    rank = ParallelRank(launch)
    rank.take_rank()
    _run_script(launch, rank.recorder)


def _run_one_process(launch: Launch, rerun: str, headroom: int, plan: Plan) -> Json:
    """Forks a child, which has PyTorch imported already and none of an earlier run's state."""
    trace, name = Path(launch.job["trace"]), f"{rerun}-{next(_attempts)}"
    plan = plan._replace(in_turns=True) if rerun == "own-batch" else plan
    result, changed = launch.folder / f"ending-{name}", launch.folder / f"changed-{name}"
    shutil.rmtree(trace / "one-process" / rerun, ignore_errors=True)
    restore(Path(launch.job["journal"]), keeps_downloads=True)

    def end(ending: Json) -> NoReturn:
        # A process that the script started may have had the first word.
        if not result.exists():
            write_json(result, ending)
        _exit(0)

    def give_up(why: str) -> NoReturn:
        end({"stop": Code.NOT_COMPARABLE.finding("error", why)})

    if (child := os.fork()) == 0:
        set_parent_death_signal = 1
        ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)
        imitate_torchrun(launch, name)
        run = OneProcessRun(trace, rerun, headroom, launch.job["steps"], launch.flight, lambda why: end({"stop": why}))
        header = read_json(trace / "trace.json")["script"]
        replay = run.replay = Playing(trace, StepReader(trace, 0, header["world_size"]).manifests, plan, changed.touch)
        if rerun == "plain":
            replay.on_better = lambda better: end({"plan": better})
        if Code.BATCHNORM.value in header.get("as_split", ()):
            replay.split_batchnorm()
        launch.flight.begin()
        launch.flight.watch()
        _run_script(launch, _record(launch, run, end, lambda: None, give_up).recorder)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status < 0:
        os.kill(os.getpid(), -status)
    if status != 0 and not result.exists() and rerun == "plain" and changed.exists():
        print("isograd: the script cannot take the ranks' data, so it now makes its own", file=sys.stderr)
        return {"plan": UNAIDED}
    if not result.exists():
        _exit(status or 1)
    return dict(read_json(result))


def main(folder: str) -> None:
    launch = Launch(folder)
    if not launch.job["reruns"]:
        _run_parallel(launch)
    os.chdir(launch.job["folder"])
    trace = Path(launch.job["trace"])
    drop_claims(trace)
    # The first run finds the plan, and those of later launches follow it.
    saved = trace / "replay" / "plan.json"
    plan = Plan(**read_json(saved)) if saved.exists() else Plan()
    endings, headrooms = [], list(HEADROOMS)
    for rerun in launch.job["reruns"]:
        while "steps" not in (ending := _run_one_process(launch, rerun, headrooms[0], plan)):
            if "plan" in ending:
                write_json(saved, (plan := Plan(*ending["plan"]))._asdict())
                continue
            del headrooms[0]
            if not (headrooms and ending["stop"].get("overflowed")):
                launch.done("stop", ending["stop"])
                _exit(0)
        endings.append(ending)
        drop_claims(trace / "one-process" / rerun)
    launch.done(0, min(endings, key=lambda ending: ending["steps"]))
    _exit(0)
