"""How a process of a JAX job starts under the recorder: by isograd, or by the user's own command."""

import atexit
import importlib
import os
import shutil
import sys
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from isograd.runtime.attach import FOLDER, for_ranks, when_imported
from isograd.runtime.journal import Journal, restore
from isograd.runtime.launch import Launch
from isograd.runtime.script import die_with_parent, hand_over, leave, run_script, wait_to_be_ended
from isograd.runtime.variables import set_torchruns, switch_off_trackers
from isograd.trace.files import read_json
from isograd.trace.findings import Code
from isograd.trace.steps import drop_claims

# The others weigh parts of the batch, which needs a hook on the model's output.
_RERUNS = ("plain", "nudged-up", "nudged-down")
_hooks: list[Any] = []  # One, once the script has imported JAX.


def _surround(launch: Launch) -> Journal:
    journal = Journal(Path(launch.job["journal"]), [launch.folder, Path(launch.job["trace"])])
    journal.install()
    switch_off_trackers(launch.folder)
    return journal


def _start(module: str, *arguments: Any, **options: Any) -> Any:
    """Makes that module's run, and puts it behind JAX's functions."""
    run = importlib.import_module(f"{__package__}.{module}").start(*arguments, **options)
    _hooks.append(importlib.import_module(f"{__package__}.hooks").Hooks(run))
    _hooks[0].install()
    return run


def follow_optax(optax: Any) -> None:
    """Apart from JAX's hooks, since JAX may be imported in the middle of Optax's own import."""
    for hooks in _hooks:
        hooks.install_in_optax(optax)


def _run_recorded(launch: Launch, module: str, **options: Any) -> NoReturn:
    journal = _surround(launch)
    launch.flight.begin()
    launch.flight.watch()
    when_imported("jax", lambda _: _start(module, launch, journal, **options))
    when_imported("optax", follow_optax)

    def finish() -> None:
        importlib.import_module("jax")
        _hooks[0].run.finish()

    run_script(launch, finish)


def _rerun(launch: Launch) -> NoReturn:
    """Each reference run is a fork."""
    job, trace = launch.job, Path(launch.job["trace"])
    if launch.world_size > 1:
        message = "a JAX script's reference runs on one device. Make it start there, or give --baseline-script."
        launch.done("stop", Code.NOT_COMPARABLE.finding("error", message))
        wait_to_be_ended(launch)
    os.chdir(job["folder"])
    if job["is_derived"]:
        processes = read_json(trace / f"step-{job['at']}/rank-0.json")["script"]["processes"]
        job["arguments"] = for_ranks(job["arguments"], processes, 0, 1)
    drop_claims(trace)
    endings = [{"steps": job["at"] + job["steps"]}]
    for name in (name for name in job["reruns"] if name in _RERUNS):
        restore(Path(job["journal"]), keeps_downloads=True)
        shutil.rmtree(trace / "one-process" / name, ignore_errors=True)
        if (child := os.fork()) == 0:
            die_with_parent()
            set_torchruns(launch, name)
            _run_recorded(launch, "reference", name=name)
        if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) < 0:
            os.kill(os.getpid(), -status)
        if status != 0:
            leave(status)
        endings.insert(0, read_json(launch.folder / f"done-{name}"))
        drop_claims(trace / "one-process" / name)
    launch.done(0, min(endings, key=lambda ending: ending["steps"]))
    wait_to_be_ended(launch)


def _watch_for_pytorch(launch: Launch, module: Any) -> None:
    """A script may import Optax, and yet train with PyTorch."""
    real = module.init_process_group

    def start_group(*arguments: Any, **options: Any) -> Any:
        hand_over(launch, "isograd.record")
        return real(*arguments, **options)

    module.init_process_group = start_group


def main(folder: str) -> None:
    launch = Launch(folder)
    if launch.job["reruns"]:
        _rerun(launch)
    set_torchruns(launch, "parallel")
    when_imported("torch.distributed", partial(_watch_for_pytorch, launch))
    _run_recorded(launch, "parallel", is_attached=False)


def attach() -> None:
    """In a process of the user's own command, once it has imported JAX. The hooks rest until Optax updates."""
    if FOLDER not in os.environ:
        return
    launch = Launch(os.environ[FOLDER], has_keeper=False)
    run, pid, report = _start("parallel", launch, _surround(launch), is_attached=True), os.getpid(), sys.excepthook

    def finish() -> None:
        if os.getpid() == pid and run.has_joined:
            run.finish()

    def fail(kind: Any, error: BaseException, frames: Any) -> None:
        atexit.unregister(finish)
        launch.flight.note_failure(error)
        report(kind, error, frames)
        sys.stderr.flush()
        launch.flight.note_exit(1)

    sys.excepthook = fail
    atexit.register(finish)
