"""Starts a script as torchrun would, under the recorder, and stops it after its first steps."""

import ctypes
import itertools
import json
import multiprocessing
import os
import runpy
import shutil
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import parse_qsl, urlparse

import torch.distributed as dist

import isograd
from isograd.flight import Activity
from isograd.launch import Json, Launch, write_json
from isograd.pieces import drop_claims
from isograd.verify.hooks import Hooks
from isograd.verify.recorder import Recorder
from isograd.verify.roles import Alone, Parallel
from isograd.verify.skips import ForcedSkips, Skips

# A one-process run that overflows where the parallel run did not is repeated with its loss scale divided by the next.
HEADROOMS = (1, 8, 512)


def _imitate_torchrun(launch: Launch, run: str) -> None:
    # Frameworks that find an MPI launcher's variables would take the job for an MPI job.
    theirs = ("OMPI_", "PMIX_", "PMI_", "PRTE_", "HYDRA_", "MPI_LOCAL")
    for name in [name for name in os.environ if name.startswith(theirs)]:
        del os.environ[name]
    hosts, own = list(dict.fromkeys(launch.hosts)), launch.hosts[launch.rank]
    address, port = launch.agree_on_address(run)
    variables = {
        "RANK": launch.rank,
        "ROLE_RANK": launch.rank,
        "LOCAL_RANK": launch.local_rank,
        "GROUP_RANK": hosts.index(own),
        "WORLD_SIZE": launch.world_size,
        "ROLE_WORLD_SIZE": launch.world_size,
        "LOCAL_WORLD_SIZE": launch.hosts.count(own),
        "GROUP_WORLD_SIZE": len(hosts),
        "ROLE_NAME": "default",
        "MASTER_ADDR": address,
        "MASTER_PORT": port,
        "TORCHELASTIC_RUN_ID": "isograd",
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
    }
    os.environ.update({name: str(value) for name, value in variables.items()})
    if not launch.on_one_host:
        return
    numbers = itertools.count()

    def meet(url: str, **_: Any) -> Iterator[tuple[dist.Store, int, int]]:
        """Through a file, since PyTorch's TCP store would listen on every interface."""
        given = dict(parse_qsl(urlparse(url).query))
        rank, size = int(given.get("rank", os.environ["RANK"])), int(given.get("world_size", os.environ["WORLD_SIZE"]))
        yield dist.FileStore(str(launch.folder / f"store-{run}-{next(numbers)}"), size), rank, size

    sys.modules["torch.distributed.rendezvous"]._rendezvous_handlers["env"] = meet


def _stop_children() -> None:
    for child in multiprocessing.active_children():
        # A data loader would take its worker's end for a crash.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        child.terminate()


def _leave(status: int) -> NoReturn:
    """Without the script's exit handlers and PyTorch's destructors, which may wait for other ranks."""
    _stop_children()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _run_script(
    launch: Launch, role: Parallel, skips: Skips, on_end: Callable[[Json], None], on_step_past_end: Callable[[], None]
) -> NoReturn:
    job = launch.job
    launch.flight.begin()
    launch.flight.watch()
    recorder = isograd._recorder = Recorder(role, skips, job["accept"], launch.flight, on_end)
    Hooks(recorder, on_step_past_end).install()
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
            _leave(ending.code if isinstance(ending.code, int) else 1)
    except BaseException as error:
        launch.flight.note_failure(error)
        frames = error.__traceback__
        while (
            frames is not None
            and frames.tb_next is not None
            and (frames.tb_frame.f_code.co_filename == __file__ or "runpy" in frames.tb_frame.f_code.co_filename)
        ):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        _leave(1)
    recorder.finish()
    _leave(0)


def _run_parallel(launch: Launch) -> NoReturn:
    def rest() -> NoReturn:
        """Until the supervisor ends the job. Leaving would break the connections that slower ranks still need."""
        launch.flight.progress(Activity.AT_BARRIER)
        _stop_children()
        while True:
            threading.Event().wait()

    def stop(reason: Json) -> NoReturn:
        launch.done(launch.world_size, reason)
        rest()

    def on_end(ending: Json) -> None:
        launch.done(launch.rank, ending)
        # A later pipeline stage comes to its next call of the model only if this rank goes on.
        for _ in range(100):
            if {f"done-{rank}" for rank in range(launch.world_size)} <= set(os.listdir(launch.folder)):
                rest()
            time.sleep(0.01)

    _imitate_torchrun(launch, "parallel")
    trace = Path(launch.job["trace"])
    role = Parallel(trace, launch.rank, launch.job["steps"], launch.flight, stop)
    _run_script(launch, role, Skips(trace, launch.rank, stop), on_end, rest)


def _run_alone(launch: Launch, rerun: str, headroom: int) -> Json:
    """In a child of its own, which has PyTorch imported already, and none of an earlier run's state."""
    trace, name = Path(launch.job["trace"]), f"{rerun}-{headroom}"
    result = launch.folder / f"ending-{name}"
    shutil.rmtree(trace / "one-process" / rerun, ignore_errors=True)

    def on_end(ending: Json) -> NoReturn:
        write_json(result, ending)
        _leave(0)

    def stop(reason: Json) -> NoReturn:
        on_end({"stop": reason})

    if (child := os.fork()) == 0:
        set_parent_death_signal = 1
        ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)
        _imitate_torchrun(launch, name)
        role = Alone(trace, rerun, launch.job["steps"], launch.flight, stop)
        _run_script(launch, role, ForcedSkips(trace, headroom, stop), on_end, lambda: None)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status < 0:
        os.kill(os.getpid(), -status)
    if status != 0 or not result.exists():
        _leave(status or 1)
    ending: Json = json.loads(result.read_text())
    return ending


def main(folder: str) -> None:
    launch = Launch(folder)
    if not launch.job["reruns"]:
        _run_parallel(launch)
    drop_claims(Path(launch.job["trace"]))
    endings, headrooms = [], list(HEADROOMS)
    for rerun in launch.job["reruns"]:
        while "stop" in (ending := _run_alone(launch, rerun, headrooms[0])):
            del headrooms[0]
            if not (headrooms and ending["stop"].get("overflowed")):
                launch.done(launch.world_size, ending["stop"])
                _leave(0)
        endings.append(ending)
        drop_claims(Path(launch.job["trace"]) / "one-process" / rerun)
    launch.done(0, min(endings, key=lambda ending: ending["steps"]))
    _leave(0)
