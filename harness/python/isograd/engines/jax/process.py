"""One process of a launch. It writes a rank's files for each of its devices."""

import gc
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import jax

from isograd.engines.jax.inputs import Inputs
from isograd.engines.jax.limits import why_unsupported
from isograd.engines.jax.meter import Meter
from isograd.engines.jax.runtime import Runtime
from isograd.engines.jax.trainer import Trainer
from isograd.engines.worker import Worker, serve
from isograd.jax.arrays import device_keys, to_array
from isograd.jax.distributed import own_ranks
from isograd.runtime.launch import Launch
from isograd.trace.files import Json
from isograd.trace.steps import StepWriter, write_timed_pass


class Process(Worker[Inputs]):
    trainer: Trainer

    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        self.runtime = Runtime(launch)
        self.ranks = own_ranks(self.runtime.devices)

    def meet(self) -> None:
        self.runtime.meet()

    def read_inputs(self, folder: Path, config: Json) -> Inputs:
        return Inputs(folder, config, self.exporter)

    def why_unsupported(self, inputs: Inputs) -> str | None:
        return why_unsupported(inputs, self.placement["shares_devices"])

    def prepare(self, inputs: Inputs, scope: ExitStack) -> None:
        self.meter = Meter(self.flight.progress)
        self.trainer = Trainer(inputs, self.runtime.devices, self.meter)

    def free_memory(self) -> None:
        del self.trainer
        # A long suite would otherwise keep every case's programs.
        jax.clear_caches()
        gc.collect()

    def write(self, writers: dict[Any, StepWriter], kind: str, as_digests: bool = False) -> None:
        for stage, held in self.trainer.held.items():
            for name, array in (held.weights if kind == "parameter" else held.gradients).items():
                for device, region, values in stage.pieces(name, array):
                    writer = writers[device]
                    (writer.add_digest if as_digests else writer.add)(kind, name, region, to_array(values))

    def traced_pass(self, inputs: Inputs, trace: Path) -> None:
        self.trainer.start()
        for step in range(inputs.case["steps"] + 1):
            writers = {own: StepWriter(trace, step, rank, self.flight.progress) for own, rank in self.ranks.items()}
            # The judge has the first parameters from the seed or the checkpoint.
            self.write(writers, "parameter", as_digests=step == 0 and inputs.trace_version > 1)
            keys = {device: device_keys(device) for device in writers}
            if step < inputs.case["steps"]:
                self.flight.reach(step)
                keys = self.take_step(step, partial(self.write_gradients, writers))
            for device, writer in writers.items():
                writer.close(keys[device])

    def write_gradients(self, writers: dict[Any, StepWriter]) -> None:
        self.trainer.wait()
        self.meter.pause()
        self.write(writers, "gradient")
        for writer in writers.values():
            writer.write_values()
        self.meter.resume()

    def timed_pass(self, inputs: Inputs, trace: Path, mode: str) -> None:
        self.trainer.start()
        self.flight.begin()
        self.barrier()
        steps: list[dict[Any, Json]] = []
        slices: list[Json] = []
        middles: list[float] = []

        def mark() -> None:
            if mode == "timeline":
                self.trainer.wait()
                middles.append(time.monotonic())

        for step in range(inputs.case["warmup_steps"] + inputs.case["timed_steps"]):
            self.flight.reach(step, timed=True)
            steps.append(self.take_step(step, mark))
            if middles and step >= inputs.case["warmup_steps"]:
                timing = next(iter(steps[-1].values()))["timing"]
                start, middle, end = timing["started_at"], middles[-1], timing["started_at"] + timing["step_seconds"]
                slices.append({"lane": "compute", "name": "forward and backward", "start": start, "end": middle})
                slices.append({"lane": "compute", "name": "clip and update", "start": middle, "end": end})
        for device, rank in self.ranks.items():
            write_timed_pass(trace, rank, [step[device] for step in steps], slices if middles else None)

    def take_step(self, step: int, before_update: Callable[[], None]) -> dict[Any, Json]:
        """Returns the keys of each device's manifest."""
        trainer, devices = self.trainer, list(self.ranks)
        trainer.load(step)
        trainer.wait()
        self.meter.begin_step()
        trainer.compute_gradients()
        before_update()
        trainer.update(step)
        trainer.wait()
        self.meter.pause()
        totals = trainer.totals(step)
        memory, state = self.meter.memory(devices), trainer.state_bytes(devices)
        return {
            device: totals.get(device, {})
            | device_keys(device)
            | {"timing": self.meter.timing(1 / len(totals) if device in totals else 0)}
            | {"memory": memory[device] | state[device]}
            for device in devices
        }


def main(folder: str) -> None:
    serve(folder, Process)
