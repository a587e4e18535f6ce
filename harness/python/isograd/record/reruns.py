"""Makes the reference runs, one after the other. Each is a fork, with PyTorch imported and no earlier run's state."""

import ctypes
import os
import shutil
import signal
import sys
import time
from functools import partial
from pathlib import Path
from typing import NoReturn

from isograd.record.feeds import feeders_of
from isograd.record.reference import ReferenceRun, Rerun
from isograd.record.replay import UNAIDED, Plan, Playing, Recording, share_in
from isograd.record.runs import ProbeRun, Run
from isograd.record.script import record
from isograd.record.tape import Share, Tape, TapeWriter
from isograd.record.torchrun import imitate_torchrun
from isograd.runtime.attach import for_ranks
from isograd.runtime.journal import restore
from isograd.runtime.launch import Launch
from isograd.runtime.script import die_with_parent, leave, linger, run_script, wait_to_be_ended
from isograd.trace.files import Json, read_json, write_json
from isograd.trace.findings import Code
from isograd.trace.steps import StepReader, drop_claims

# A run that overflows where the parallel run did not is repeated with its loss scale divided by the next.
HEADROOMS = (1, 8, 512)


class Reruns:
    def __init__(self, launch: Launch) -> None:
        self._launch, self._trace = launch, Path(launch.job["trace"])
        self._header = read_json(self._trace / "trace.json")["script"]
        self._headrooms = list(HEADROOMS)
        self._attempt = 0
        # The first run finds the plan, and those of later launches follow it.
        self._saved = self._trace / "replay" / "plan.json"
        self._plan = Plan(**read_json(self._saved)) if self._saved.exists() else Plan()

    def _file(self, name: str) -> Path:
        return self._launch.folder / f"attempt-{self._attempt}-{name}"

    def _have_all(self, name: str) -> bool:
        return self._launch.has(*(self._file(f"{name}-{rank}").name for rank in range(self._launch.world_size)))

    def _meet(self, name: str) -> None:
        self._file(f"{name}-{self._launch.rank}").touch()
        while not self._have_all(name):
            time.sleep(0.01)

    def _end(self, ending: Json) -> None:
        # A process that the script started may have had the first word.
        if not (result := self._file(f"ending-{self._launch.rank}")).exists():
            sys.stdout.flush()
            write_json(result, ending)
        linger(self._launch, partial(self._have_all, "ending"))

    def _abandon(self, why: Json) -> NoReturn:
        write_json(self._file("abandoned"), why)
        wait_to_be_ended(self._launch)

    def _make(self, rerun: Rerun, plan: Plan, share: Share) -> Run:
        launch, job = self._launch, self._launch.job

        def stop(why: Json) -> NoReturn:
            self._abandon({"stop": why})

        run: Run
        if rerun.name == "probe":
            tape = TapeWriter(folder := self._trace / "one-process/probe")
            tape.rank, run = launch.rank, ProbeRun(folder, launch.rank, launch.flight, stop)
            run.replay = Recording(tape)
            return run
        rerun = rerun._replace(threads=job["threads"])
        run = ReferenceRun(self._trace, rerun, range(job["at"], job["at"] + job["steps"]), launch.flight, stop)
        manifests = StepReader(self._trace, 0, self._header["world_size"]).manifests
        replay = run.replay = Playing(self._trace, manifests, plan, share, self._file("changed").touch)
        if rerun.name == "plain" or rerun.sums:
            replay.on_better = lambda better: self._abandon({"plan": better})
        if Code.BATCHNORM.value in self._header.get("as_split", ()):
            replay.split_batchnorm()
        return run

    def _be_child(self, rerun: Rerun, plan: Plan, share: Share) -> NoReturn:
        launch = self._launch
        die_with_parent()
        # Memory that the allocator keeps need not be faulted in again for each large tensor.
        trim_threshold, map_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)
        ctypes.CDLL(None).mallopt(map_threshold, 1 << 25)
        imitate_torchrun(launch, f"attempt-{self._attempt}")
        run = self._make(rerun, plan, share)
        launch.flight.begin()
        launch.flight.watch()

        def give_up(why: str) -> NoReturn:
            self._abandon({"stop": Code.NOT_COMPARABLE.finding("error", why)})

        facts = {"give_up": give_up, "ranks": launch.world_size, "judged_ranks": self._header["world_size"]}
        hooks = record(launch, run, self._end, partial(wait_to_be_ended, launch), **facts)
        run_script(launch, hooks.recorder.finish)

    def _await(self, child: int) -> int | None:
        """Its status, if it fails before all ranks have their results."""
        status = None
        while not (self._have_all("ending") or self._file("abandoned").exists()):
            if status is not None and not self._file(f"ending-{self._launch.rank}").exists():
                return status or 1
            if status is None and (ended := os.waitpid(child, os.WNOHANG))[0]:
                status = os.waitstatus_to_exitcode(ended[1])
            time.sleep(0.01)
        if status is None:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
        return None

    def _try(self, rerun: Rerun, plan: Plan, share: Share) -> Json:
        self._attempt += 1
        if self._launch.rank == 0:
            restore(Path(self._launch.job["journal"]), keeps_downloads=True)
            if not rerun.sums or rerun.rank == 0:
                shutil.rmtree(self._trace / "one-process" / rerun.name, ignore_errors=True)
        self._meet("ready")
        if (child := os.fork()) == 0:
            self._be_child(rerun, plan, share)
        if (status := self._await(child)) is not None:
            if status < 0:
                os.kill(os.getpid(), -status)
            if rerun.name != "plain" or rerun.sums or not self._file("changed").exists():
                leave(status)
            print("isograd: the script cannot take the ranks' data, so it now makes its own", file=sys.stderr)
            write_json(self._file("abandoned"), {"plan": UNAIDED})
        self._meet("gone")
        abandoned = self._file("abandoned")
        return dict(read_json(abandoned if abandoned.exists() else self._file(f"ending-{self._launch.rank}")))

    def _settle(self, rerun: Rerun, share: Share) -> Json:
        """Tries until the run has a plan that fits, and a loss scale at which it does not overflow."""
        plan = self._plan._replace(in_turns=True) if rerun.name == "own-batch" else self._plan
        while "steps" not in (ending := self._try(rerun._replace(headroom=self._headrooms[0]), plan, share)):
            if "plan" in ending:
                plan = self._plan = Plan(*ending["plan"])
                if not rerun.sums:
                    write_json(self._saved, plan._asdict())
                continue
            del self._headrooms[0]
            if not (self._headrooms and ending["stop"].get("overflowed")):
                self._launch.done("stop", ending["stop"])
                wait_to_be_ended(self._launch)
        return ending

    def _rank_by_rank(self, name: str) -> Json:
        """One process takes each data-parallel rank's batch alone, and the gradients are averaged."""
        parts, joined = len(feeders_of(Tape(self._trace, self._header["world_size"]))), self._plan
        (sums := self._launch.folder / f"sums-{name}").mkdir()
        endings = [self._settle(Rerun(name, part, parts, sums), Share(part, parts)) for part in range(parts)]
        shutil.rmtree(sums)
        if name == "by-rank":
            self._plan = joined
        return endings[-1]

    def _find_share(self) -> Share:
        launch, folder = self._launch, self._trace / "one-process/probe"
        self._settle(Rerun("probe"), Share())
        share = share_in(Tape(folder, launch.world_size), launch.rank)
        self._meet("read")
        if launch.rank == 0:
            shutil.rmtree(folder)
        return share

    def run(self) -> NoReturn:
        launch, job, endings = self._launch, self._launch.job, []
        os.chdir(job["folder"])
        if job["is_derived"]:
            job["arguments"] = for_ranks(job["arguments"], self._header["world_size"], launch.rank, launch.world_size)
        if launch.rank == 0:
            drop_claims(self._trace)
        share = self._find_share() if launch.world_size > 1 else Share()
        for name in job["reruns"]:
            if name == "by-rank" or Code.COUPLED_SAMPLES.value in self._header.get("as_split", ()):
                endings.append(self._rank_by_rank(name))
            else:
                endings.append(self._settle(Rerun(name, launch.rank, launch.world_size), share))
            if launch.rank == 0:
                drop_claims(self._trace / "one-process" / name)
        launch.done(launch.rank, min(endings, key=lambda ending: ending["steps"]))
        wait_to_be_ended(launch)
