"""A rank of the parallel run. It records the judged steps, times some more, and then waits to be ended."""

import os
from pathlib import Path
from typing import NoReturn

import torch.distributed as dist

from isograd.record.hooks import Hooks
from isograd.record.replay import Recording
from isograd.record.reruns import Reruns
from isograd.record.runs import ParallelRun
from isograd.record.script import record, surround
from isograd.record.stopwatch import Stopwatch
from isograd.record.tape import TapeWriter
from isograd.record.torchrun import imitate_torchrun
from isograd.runtime.attach import when_imported
from isograd.runtime.launch import Launch
from isograd.runtime.script import hand_over, linger, run_script, wait_to_be_ended
from isograd.trace.files import Json


class ParallelRank:
    """With no steps to judge, it only times."""

    def __init__(self, launch: Launch) -> None:
        self.launch, trace = launch, Path(launch.job["trace"])
        self._stopwatch = Stopwatch(launch, self._wait_for_others)
        self.hooks: Hooks | None = None
        if not (judged := range(launch.job["at"], launch.job["at"] + launch.job["steps"])):
            surround(launch)
            return
        self._tape = TapeWriter(trace)
        self._run = ParallelRun(trace, launch.rank, judged, launch.flight, self.stop)
        self._replay = self._run.replay = Recording(self._tape)
        self.hooks = record(launch, self._run, self.end, self.step_past_end)

    def take_rank(self) -> None:
        launch = self.launch
        launch.flight.begin()
        launch.flight.watch()
        if self.hooks is None:
            self._stopwatch.start()
        else:
            self._run.take_rank(launch.rank, launch.world_size, launch.flight)
            self._tape.rank, self._replay.pid = launch.rank, os.getpid()

    def step_past_end(self) -> None:
        """An optimizer steps while nothing is recorded."""

    def stop(self, reason: Json) -> NoReturn:
        self.launch.done("stop", reason)
        wait_to_be_ended(self.launch)

    def end(self, ending: Json) -> None:
        """Of the recording."""
        self.launch.done(self.launch.rank, ending)
        if self.hooks is not None:
            self.hooks.leave_modules()
        self._stopwatch.start()

    def finish(self) -> None:
        """At the script's end."""
        if self.hooks is not None:
            self.hooks.recorder.finish()
        self._stopwatch.stop()

    def finish_and_wait(self) -> None:
        self.finish()
        self._wait_for_others(seconds=5)

    def _wait_for_others(self, seconds: int = 1) -> None:
        names = [f"done-timed-{rank}" for rank in range(self.launch.world_size)]
        linger(self.launch, lambda: self.launch.has(*names), seconds)


def main(folder: str) -> None:
    launch = Launch(folder)
    if launch.job["reruns"]:
        Reruns(launch).run()
    when_imported("optax", lambda _: None if dist.is_initialized() else hand_over(launch, "isograd.record_jax"))
    imitate_torchrun(launch, "parallel")
    rank = ParallelRank(launch)
    rank.take_rank()
    run_script(launch, rank.finish_and_wait)
