"""One process of a launch. Like the native worker, it runs each case twice: traced, then timed."""

import fcntl
import os
import shutil
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Generic, TypeVar

from isograd.engines.exporter import Exporter
from isograd.engines.inputs import ExportedInputs
from isograd.runtime.flight import Activity
from isograd.runtime.launch import Launch
from isograd.trace.files import Json
from isograd.trace.steps import drop_claims, write_header

InputsT = TypeVar("InputsT", bound=ExportedInputs[Any, Any])


class Worker(ABC, Generic[InputsT]):
    def __init__(self, launch: Launch) -> None:
        self.launch, self.rank, self.flight = launch, launch.rank, launch.flight
        self.placement = launch.job["placement"]
        self.exporter = Exporter(launch.job["worker"], self.flight.progress)

    @abstractmethod
    def meet(self) -> None:
        """Returns once all processes have called it, however long that takes."""

    @abstractmethod
    def read_inputs(self, folder: Path, config: Json) -> InputsT: ...

    @abstractmethod
    def why_unsupported(self, inputs: InputsT) -> str | None:
        """Every process must reach the same answer, without communicating."""

    @abstractmethod
    def prepare(self, inputs: InputsT, scope: ExitStack) -> None:
        """`scope` ends with the case."""

    @abstractmethod
    def traced_pass(self, inputs: InputsT, trace: Path) -> None: ...

    @abstractmethod
    def timed_pass(self, inputs: InputsT, trace: Path, mode: str) -> None: ...

    @abstractmethod
    def free_memory(self) -> None: ...

    def run(self) -> None:
        self.flight.watch()
        for index, case in enumerate(self.launch.job["cases"]):
            self.flight.begin()
            ending = self.run_case(Path(case["trace"]), case["config"], case["mode"])
            self.barrier()
            if self.rank == 0:
                shutil.rmtree(Path(case["trace"]) / "inputs")
                drop_claims(Path(case["trace"]))
                self.launch.done(index, ending | {"ended_at": time.monotonic()})
        self.barrier()

    def barrier(self) -> None:
        self.flight.progress(Activity.AT_BARRIER)
        self.meet()
        self.flight.progress()

    def run_case(self, trace: Path, config: Json, mode: str) -> Json:
        seconds = -time.monotonic()
        if self.rank == 0:
            self.exporter.write_inputs(config, trace / "inputs")
        self.barrier()
        inputs = self.read_inputs(trace / "inputs", config)
        if reason := self.why_unsupported(inputs):
            return {"seconds": seconds + time.monotonic(), "unsupported": reason}
        with ExitStack() as scope:
            self.prepare(inputs, scope)
            if mode == "trace-and-time":
                if self.rank == 0:
                    write_header(trace, inputs.trace_version, inputs.case, self.placement)
                self.traced_pass(inputs, trace)
            self.barrier()
            seconds += time.monotonic()
            # Rank 0 waits for the judge even if there is no timed pass, so that traces do not pile up on the disk.
            if self.rank == 0:
                self.flight.progress(Activity.WAITING_FOR_JUDGE)
                fcntl.flock(scope.enter_context(open(self.launch.job["quiet_lock"], "a")), fcntl.LOCK_EX)
            self.barrier()
            seconds -= time.monotonic()
            if inputs.case["timed_steps"] > 0:
                self.timed_pass(inputs, trace, mode)
            self.free_memory()
            self.barrier()
        return {"seconds": seconds + time.monotonic()}


def serve(folder: str, make_worker: Callable[[Launch], Worker[Any]]) -> None:
    """Runs the launch's cases, and ends the process."""
    launch = Launch(folder)
    status = 1
    try:
        worker = make_worker(launch)  # The name keeps its process groups from being destroyed.
        worker.run()
        status = 0
    # torch.distributed.checkpoint fails with an error that is no Exception.
    except BaseException as error:
        launch.flight.note_failure(error)
        traceback.print_exc()
    finally:
        # A framework's destructors could wait for ranks that are stuck or gone.
        os._exit(status)
