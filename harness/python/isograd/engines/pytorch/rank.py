"""One rank of a launch."""

import gc
import sys
from contextlib import ExitStack, closing
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch._dynamo
import torch.distributed as dist

from isograd.engines.pytorch.groups import GroupCache
from isograd.engines.pytorch.inputs import Inputs, Layout
from isograd.engines.pytorch.kernels import configure_kernels, narrow_products_through_fp32
from isograd.engines.pytorch.limits import why_unsupported
from isograd.engines.pytorch.timeline import Timeline
from isograd.engines.pytorch.trainer import Trainer
from isograd.engines.worker import Worker, serve
from isograd.pytorch.collectives import CollectiveHook, pose_as_own_host
from isograd.pytorch.meter import Meter
from isograd.pytorch.sketch import sketch_of
from isograd.pytorch.tensors import device_keys, local, reduced_gradient, region_of, to_array
from isograd.runtime.launch import Launch
from isograd.trace.files import Json
from isograd.trace.steps import FOLLOWED_STEPS, Call, StepWriter, Traffic, write_choices, write_timed_pass

# The supervisor decides what a hang is.
NEVER = timedelta(days=7)


def _make_store(launch: Launch) -> dist.Store:
    # A TCP store listens on every interface, so one host does without it. A file store needs locks across hosts.
    if launch.on_one_host:
        return dist.FileStore(str(launch.folder / "store"), launch.world_size)
    host, port = launch.agree_on_address("store")
    return dist.TCPStore(host, port, launch.world_size, is_master=launch.rank == 0, timeout=NEVER)


class Rank(Worker[Inputs]):
    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        configure_kernels()
        self.device = torch.device("cpu")
        if self.placement["device"] == "cuda":
            if not torch.cuda.is_available():
                raise RuntimeError(f"{sys.executable}'s PyTorch sees no GPU; use --device cpu, or another --python")
            self.device = torch.device("cuda", launch.local_rank % torch.cuda.device_count())
            torch.cuda.set_device(self.device)
        self.meter = Meter(self.device, launch.job["memory_library"])
        store = _make_store(launch)
        self.uses_nccl = self.placement["backend"] == "nccl"
        if self.placement["shares_devices"]:
            pose_as_own_host()
        backend = "cpu:gloo,cuda:nccl" if self.uses_nccl else "gloo"
        dist.init_process_group(backend, store=store, rank=self.rank, world_size=launch.world_size, timeout=NEVER)
        self.control: Any = dist.new_group(backend="gloo", timeout=NEVER, group_desc="control")
        self.groups = GroupCache(self.device.type)
        self.traffic = Traffic()

    def meet(self) -> None:
        self.control.barrier().wait()

    def read_inputs(self, folder: Path, config: Json) -> Inputs:
        return Inputs(folder, config, self.exporter)

    def why_unsupported(self, inputs: Inputs) -> str | None:
        on_gpu = self.device.type == "cuda"
        reasons = (why_unsupported(inputs, layout, on_gpu, self.uses_nccl) for layout in inputs.layouts)
        return next(filter(None, reasons), None)

    def prepare(self, inputs: Inputs, scope: ExitStack) -> None:
        self.groups.keep_only(inputs.layouts)
        if self.device.type == "cpu" and (inputs.dtypes.working.itemsize == 2 or inputs.optimizer["kind"] == "muon"):
            scope.enter_context(narrow_products_through_fp32())
        if inputs.case["compile"] or inputs.case["compiled_autograd"]:
            scope.callback(torch._dynamo.reset)
        if inputs.case["compiled_autograd"]:
            scope.enter_context(torch._dynamo.config.patch(compiled_autograd=True, optimize_ddp="python_reducer"))

    def free_memory(self) -> None:
        gc.collect()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def make_trainer(self, inputs: Inputs, layout: Layout) -> Trainer | None:
        """None on a rank that the layout leaves out, as the smaller layout of a resume case does."""
        self.free_memory()
        groups = self.groups.of(layout)
        return Trainer(inputs, layout, groups, self.device) if groups.member else None

    def note(self, call: Call) -> None:
        self.traffic.add(call)
        self.flight.add(call)
        self.flight.progress()

    def traced_pass(self, inputs: Inputs, trace: Path) -> None:
        torch.use_deterministic_algorithms(True)
        first, steps = inputs.case.get("resume_step", 0), inputs.case["steps"]
        with closing(CollectiveHook(self.note)) as hook:
            if inputs.resume_from is not None:
                if trainer := self.make_trainer(inputs, inputs.resume_from):
                    self.trace_steps(trainer, range(first), trace, hook)
                    trainer.checkpoint(trace / "checkpoint", load=False)
                del trainer
                with hook.muted():
                    self.barrier()
            if trainer := self.make_trainer(inputs, inputs.layout):
                if inputs.resume_from is not None:
                    trainer.checkpoint(trace / "checkpoint", load=True)
                self.trace_steps(trainer, range(first, steps), trace, hook)
                self.write_parameters(trainer, trace, steps).close(device_keys(self.device))

    def write_parameters(self, trainer: Trainer, trace: Path, step: int) -> StepWriter:
        writer = StepWriter(trace, step, self.rank, self.flight.progress)
        # The judge has the first parameters from the seed or the checkpoint.
        add = writer.add_digest if step == 0 and trainer.inputs.trace_version > 1 else writer.add
        for name, parameter in trainer.parameters.items():
            add("parameter", name, region_of(parameter), to_array(local(parameter)))
        return writer

    @staticmethod
    def write_gradients(trainer: Trainer, writer: StepWriter) -> None:
        for name, parameter in trainer.trained.items():
            if (gradient := reduced_gradient(parameter)) is None:
                continue
            region = region_of(parameter)
            if not trainer.inputs.parameters[name]["sketched"]:
                writer.add("gradient", name, region, to_array(gradient))
            elif writer.claim_sketch(name, region, to_array(gradient)):
                made = sketch_of(gradient, name, region.shape, region.offset, trainer.inputs.case["seed"])
                writer.add_sketch(name, to_array(made.sketch), to_array(made.sample), made.squares, made.norm)

    def write_choices(self, trainer: Trainer, folder: Path, step: int) -> None:
        write_choices(folder, step, self.rank, {name: to_array(own) for name, own in trainer.choices().items()})

    def trace_steps(self, trainer: Trainer, steps: range, trace: Path, hook: CollectiveHook) -> None:
        for step in steps:
            self.flight.reach(step)
            self.traffic = Traffic()
            self.meter.begin_step()
            trainer.compute_gradients(step)
            self.meter.pause()
            writer = self.write_parameters(trainer, trace, step)
            with hook.muted():
                self.write_gradients(trainer, writer)
            writer.write_values()
            self.write_choices(trainer, trace, step)
            self.meter.resume()
            trainer.update(step)
            writer.close(self.end_step(trainer, step) | {"traffic": self.traffic.json()})

    def timed_pass(self, inputs: Inputs, trace: Path, mode: str) -> None:
        torch.use_deterministic_algorithms(False)
        trainer = self.make_trainer(inputs, inputs.layout)
        self.flight.begin()
        self.barrier()
        if trainer is None:
            return
        steps, timeline = [], Timeline(self.device)
        for step in range(inputs.case["warmup_steps"] + inputs.case["timed_steps"]):
            if mode == "timeline" and step == inputs.case["warmup_steps"]:
                timeline.start(trainer.chunks)
            self.flight.reach(step, timed=True)
            self.meter.begin_step()
            with timeline.around("forward and backward"):
                trainer.compute_gradients(step)
            with timeline.around("clip and update"):
                trainer.update(step)
            steps.append(self.end_step(trainer, step))
            if mode == "trace-and-time" and step < FOLLOWED_STEPS:
                self.write_choices(trainer, trace / "timed", step)
        write_timed_pass(trace, self.rank, steps, timeline.finish())

    def end_step(self, trainer: Trainer, step: int) -> Json:
        totals = trainer.totals(step)
        self.meter.pause()
        # A tensor that only a reference cycle holds is no leak.
        gc.collect()
        timing = self.meter.timing()
        # With nothing but a pipeline, every wait is for another stage.
        if len(trainer.layout.ranks) == trainer.layout.pp > 1:
            timing["bubble_seconds"] = timing["wait_seconds"]
        measured = {"timing": timing, "memory": self.meter.memory(trainer.state_bytes())}
        return totals | device_keys(self.device) | measured


def main(folder: str) -> None:
    serve(folder, Rank)
