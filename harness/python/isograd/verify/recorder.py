"""Follows a script's training from the events that hooks.py reports.

A step runs from the first call of a model with gradients enabled, through one optimizer step or several, to the next
such call. So whatever the script does to its parameters after optimizer.step() belongs to the step. If a GradScaler
skips the optimizer's step, the passes so far are forgotten, and the next call starts the same step again.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from isograd.collectives import Call, Tap, Traffic
from isograd.flight import Flight
from isograd.launch import Json
from isograd.pieces import device_keys
from isograd.verify.arithmetic import hidden_precisions
from isograd.verify.clock import Clock
from isograd.verify.holders import Holder
from isograd.verify.models import Models, is_deepspeed
from isograd.verify.noise import Noise
from isograd.verify.passes import Pass, sums_of
from isograd.verify.roles import Alone, Parallel
from isograd.verify.skips import Skips

# These choose a kernel, and not what it computes.
KERNEL_SETTINGS = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}
PRECISIONS = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32", torch.float64: "fp64"}


@dataclass
class Step:
    index: int
    settled: bool = False  # Until then the script may still be setting up, and the step starts again at each call.
    stepped: bool = False
    skipped: list[Holder] | None = None  # Those whose optimizer a GradScaler has skipped.
    passes: list[Pass] = field(default_factory=list)
    declared: bool = False
    recorded: set[Holder] = field(default_factory=set)
    clipping: list[float | None] = field(default_factory=list)  # Each call's norm.
    settings: dict[str, Json] = field(default_factory=dict)
    buffers: list[Json] = field(default_factory=list)
    traffic: Traffic = field(default_factory=Traffic)
    backward_calls: int = 0
    norm_after_backward: float | None = None
    random: bool = False
    rescaled: bool = False
    clips: bool = False


def _setting(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.item() if value.numel() == 1 else None
    if isinstance(value, list | tuple):
        return [_setting(item) for item in value]
    return value if isinstance(value, int | float | str) else None


class Recorder:
    def __init__(
        self, role: Parallel, skips: Skips, accept: list[str], flight: Flight, on_end: Callable[[Json], None]
    ) -> None:
        self.role, self.skips, self.flight, self.on_end = role, skips, flight, on_end
        self.models = Models()
        self.noise = Noise("batchnorm" in accept)
        self.clock = Clock()
        self.tap = Tap(self._note_call)
        self.step: Step | None = None
        self.finished = False
        self.optimizer_steps = 0
        self.precisions: set[str] = set()
        self.device = torch.device("cpu")
        self.backend = "unknown"
        self.layout = "unknown"
        self._parallelism: tuple[dict[str, int], list[int]] = {}, []
        self._random_state: list[Tensor] | None = None
        self._working = False

    @contextmanager
    def own_work(self) -> Iterator[None]:
        """Keeps the recorder's time and collectives out of the script's."""
        if self._working:
            yield
            return
        self._working = True
        self.clock.stop()
        try:
            with self.tap.muted(), torch.no_grad():
                yield
        finally:
            self.clock.start()
            self._working = False

    def _note_call(self, call: Call) -> None:
        self.flight.add(call)
        self.clock.communicated = True
        if self.step is not None:
            self.step.traffic.add(call)
            if (
                call.operation in ("all_reduce", "reduce_scatter")
                and call.dtype is not None
                and call.dtype.itemsize == 2
            ):
                self.note_dtype(call.dtype)

    def note_dtype(self, dtype: torch.dtype) -> None:
        if dtype in PRECISIONS:
            self.precisions.add(PRECISIONS[dtype])

    def _random_states(self) -> list[Tensor]:
        return [torch.get_rng_state(), *([torch.cuda.get_rng_state(self.device)] if self.device.type == "cuda" else [])]

    def _note_randomness(self) -> None:
        if self._random_state is not None and self.step is not None:
            self.step.random |= not all(map(torch.equal, self._random_state, self._random_states()))

    # The steps.

    def _open(self, index: int, called: nn.Module | None) -> None:
        if index == 0 or (called is not None and called not in self.models.paths):
            self.models.discover(called)
        self.models.index()
        self.role.open(index, self.models)
        self.role.parameters(list(self.models.holders.values()), self.models.shards())
        self.step = Step(index, settled=index > 0)
        self.flight.reach(index)
        self.clock.take()
        if index == 0:
            self._describe_run()
            buffers = (
                (f"{path}.{leaf}".lstrip("."), buffer)
                for module, path in self.models.paths.items()
                for leaf, buffer in module.named_buffers(recurse=False)
            )
            self.step.buffers = [
                {"name": name, "elements": sums[0], "squares": sums[1]}
                for name, buffer in buffers
                if (sums := sums_of(buffer))
            ]

    def _describe_run(self) -> None:
        self._parallelism = self.models.parallelism()
        self.layout = ",".join(f"{name}={degree}" for name, degree in sorted(self._parallelism[0].items())) or "custom"
        for holder in self.models.holders.values():
            self.device = holder.tensor.device
            self.note_dtype(holder.tensor.dtype)
        if dist.is_initialized():
            backends = str(dist.get_backend())
            self.backend = next(
                (name for name in ("nccl",) * (self.device.type == "cuda") + ("gloo", "mpi") if name in backends),
                "other",
            )

    def _note_hidden_precisions(self) -> None:
        """Before each pass, forward and backward, since a script may change the settings at any time."""
        if any(holder.tensor.dtype == torch.float32 for holder in self.models.holders.values()):
            self.precisions |= hidden_precisions(self.device.type, self.models.paths)

    def _close(self, step: Step) -> None:
        self.role.drop_gradients(step.skipped or [])
        used = [found for found in step.passes if found.used]
        outputs: dict[str, Json] = {}
        for found in used:
            # A wrapper has the name of what it wraps, and ends after it.
            for name, sums in {
                self.models.paths[m]: sums for m, sums in found.outputs.items() if m in self.models.paths
            }.items():
                entry = outputs.setdefault(name, {"name": name, "elements": 0, "squares": 0.0})
                entry["elements"] += sums[0]
                entry["squares"] += sums[1]
        script = {
            "passes": [found.json() for found in used],
            "outputs": list(outputs.values()),
            "buffers": step.buffers,
            "degrees": self._parallelism[0],
            "peers": self._parallelism[1],
            "tied": self.models.tied(),
            "settings": step.settings,
            "batchnorms": list(self.noise.batchnorms),
            # ZeRO-2 and 3 reduce after every micro-batch by design.
            "backward_calls": 0 if any(map(is_deepspeed, self.models.tops)) else step.backward_calls,
            "dropout": self.noise.dropout,
            "random": step.random,
            "rescaled": step.rescaled and not step.clips,
            "clips": step.clips,
        }
        timing = self.clock.take()
        self.role.close(
            device_keys(self.device)
            | {
                "tokens": sum(max(1, len(found.samples)) for found in used) or step.backward_calls,
                "clipping": {"norm": step.clipping[0]}
                if len(step.clipping) == 1 and step.clipping[0] is not None
                else None,
                "timing": timing if self.device.type == "cpu" else None,
                "traffic": step.traffic.json(),
                "script": script,
            }
        )

    def _advance(self, step: Step, called: nn.Module | None, ending: bool = False) -> None:
        self._close(step)
        self._open(step.index + 1, called)
        if ending or step.index + 1 == self.role.steps:
            self.finish()

    def finish(self) -> None:
        """At the last step that is wanted, or at the script's end."""
        with self.own_work():
            if self.finished:
                return
            if self.step is not None and self.step.stepped:
                self._advance(self.step, None, ending=True)
                return
            self.finished = True
            self.skips.conclude()
            if self.step is not None and not isinstance(self.role, Alone):
                self.role.close({})
            precision = next(
                (name for name in ("bf16", "fp16", "tf32", "fp32", "fp64") if name in self.precisions), "fp32"
            )
            seen: Json = {
                "layout": self.layout,
                "device": self.device.type,
                "backend": self.backend,
                "precision": precision,
            }
            seen["skipped"] = self.skips.count
            self.on_end({"steps": self.step.index if self.step else 0, "called": self.step is not None} | seen)

    def _ready(self, called: nn.Module | None, training: bool) -> Step | None:
        """The step that a call of a model belongs to, if any."""
        step = self.step
        if step is not None and step.skipped is not None and not step.stepped and training:
            self.role.drop_gradients(step.recorded)
            step = self.step = Step(step.index, settled=True, buffers=step.buffers)
            self.clock.take()
        if step is None or not step.settled:
            self._open(0, called)
        elif step.stepped and not training:
            return None
        elif step.stepped:
            self._advance(step, called)
        elif called is not None and called not in self.models.paths:
            self._add_model(called)
        if self.finished or self.step is None or not training:
            return None
        self.step.settled |= bool(self.models.optimized())
        return self.step

    def _add_model(self, called: nn.Module) -> None:
        known, count = set(self.models.holders), len(self.models.tops)
        self.models.discover(called)
        for number in range(count, len(self.models.tops)):
            self.models.index_top(self.models.tops[number], number)
        self.models.paths.setdefault(called, "")
        self.role.parameters([holder for key, holder in self.models.holders.items() if key not in known], [])

    # The events.

    def begin_pass(self, called: nn.Module | None, arguments: Any) -> Pass | None:
        training = torch.is_grad_enabled()
        with self.own_work():
            step = None if self.finished else self._ready(called, training)
            self.noise.quieten(self.models.paths)
            if step is None:
                return None
            self._note_hidden_precisions()
            step.passes.append(Pass(self.role.kept))
            step.passes[-1].take_inputs(arguments, "args")
            self._random_state = self._random_states()
            return step.passes[-1]

    def end_pass(self, current: Pass, options: Any, result: Any) -> None:
        with self.own_work():
            current.take_inputs(options, "kwargs")
            current.derived |= self.step is not None and self.step.declared
            current.follow(result)
            self._note_randomness()

    def declare_samples(self, tensors: Iterable[Tensor]) -> None:
        current = self.begin_pass(None, [tensor.detach() for tensor in tensors])
        if current is not None and self.step is not None:
            current.used = self.step.declared = self.step.settled = True

    def before_backward(self) -> None:
        with self.own_work():
            self._note_randomness()
            self._random_state = None
            if self.step is not None and not self.step.stepped:
                self.step.settled = True
                self.step.backward_calls += 1
                self._note_hidden_precisions()

    def _gradient_norm(self) -> float:
        gradients = (holder.gradient() for holder in self.models.holders.values() if type(holder) is Holder)
        return math.sqrt(sum(sums[1] for gradient in gradients if gradient is not None and (sums := sums_of(gradient))))

    def after_backward(self) -> None:
        if isinstance(self.role, Alone) and self.step is not None and not self.finished:
            with self.own_work():
                self.step.norm_after_backward = self._gradient_norm()

    @contextmanager
    def unscaling(self) -> Iterator[None]:
        """Around a GradScaler's division of the gradients, so that it neither counts as a script's nor hides one."""
        step = self.step
        if step is None or not step.norm_after_backward:
            yield
            return
        with self.own_work():
            before = self._gradient_norm()
        yield
        with self.own_work():
            step.norm_after_backward *= self._gradient_norm() / max(before, 1e-300)

    def skipped(self, tensors: list[Tensor]) -> None:
        """A GradScaler has skipped the step of these tensors. Another optimizer may still take its own."""
        if (step := self.step) is not None:
            step.skipped = (step.skipped or []) + self.models.holders_of(tensors)
            step.clipping = [None] * len(step.clipping)
            step.norm_after_backward = None
            self.flight.progress()

    def zeroed(self, tensors: Iterable[Tensor]) -> None:
        # Where the optimizer has tensors of its own, the gradients may be summed there.
        if (
            self.step is not None
            and not self.step.stepped
            and set(map(id, tensors)) >= set(map(id, self.models.optimized()))
        ):
            for found in self.step.passes:
                found.discarded = found.used

    def _record(self, step: Step, holders: list[Holder], last: bool) -> None:
        if not step.recorded and step.norm_after_backward:
            # Dividing by a count or a loss scale hides nothing. Clipping gives any other factor.
            factor = step.norm_after_backward / max(self._gradient_norm(), 1e-300)
            step.rescaled = math.isfinite(factor) and abs(factor - round(factor)) > 1e-4 * factor
        self.role.gradients("gradient", [holder for holder in holders if holder not in step.recorded], last)
        step.recorded.update(holders)

    def before_clipping(self, tensors: list[Tensor] | None) -> None:
        if self.step is None or self.finished:
            return
        self.step.clips = True
        if not self.role.sees_clipping():
            return
        with self.own_work():
            self.step.clipping.append(None)
            self._record(
                self.step,
                self.models.holders_of(
                    tensors
                    if tensors is not None
                    else self.models.optimized() or [h.tensor for h in self.models.holders.values()]
                ),
                last=False,
            )

    def after_clipping(self, norm: Tensor) -> None:
        if self.step is not None and self.step.clipping and not self.finished:
            with self.own_work():
                self.step.clipping[-1] = float(norm.full_tensor() if isinstance(norm, DTensor) else norm)

    def before_step(self, groups: list[Json], states: Any) -> None:
        step = self.step
        if step is None or self.finished:
            return
        with self.own_work():
            step.settled = True
            holders = self.models.holders_of(tensor for group in groups for tensor in group["params"])
            self._record(step, holders, last=not step.clipping)
            if step.clipping:
                self.role.gradients("applied", holders, last=True)
            for group in groups:
                settings = {key: _setting(value) for key, value in group.items() if key not in KERNEL_SETTINGS}
                for holder in self.models.holders_of(group["params"]):
                    count = {"the step count": _setting(states.get(holder.tensor, {}).get("step", 0))}
                    step.settings |= {place.name: settings | count for place in holder.places}

    def after_step(self) -> None:
        self.optimizer_steps += 1
        if self.step is not None and not self.finished:
            self.step.stepped = True
            self.flight.progress()
