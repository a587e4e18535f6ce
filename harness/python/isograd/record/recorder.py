"""Divides the events that hooks.py reports into steps, and has the run write each.

A step runs from the first call of a model with gradients enabled, through one optimizer step or several, to the next
such call. So whatever the script does to its parameters after optimizer.step() belongs to the step. If a loss scaler
skips the optimizer's step, the passes so far are forgotten, and the next call starts the same step again.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from isograd.pytorch.collectives import CollectiveHook, not_compiled
from isograd.pytorch.tensors import device_keys, local, whole
from isograd.record.adapter import parameters_of
from isograd.record.averages import Averages
from isograd.record.by_hand import HandScaling
from isograd.record.clock import Clock
from isograd.record.holders import Holder, flat_norm_error
from isograd.record.listener import Listener, is_clipped_at_scale
from isograd.record.models import Models
from isograd.record.noise import Noise
from isograd.record.passes import Pass, sums_of
from isograd.record.rounding import RoundingWatch
from isograd.record.runs import Run
from isograd.record.step import Step
from isograd.trace.files import Json
from isograd.trace.steps import Call


class Recorder(Listener):
    def __init__(self, run: Run, models: Models, noise: Noise, on_end: Callable[[Json], None]) -> None:
        super().__init__(models)
        self.run, self._noise, self._on_end = run, noise, on_end
        self.skips = run.skips
        self._clock, self._collectives = Clock(), CollectiveHook(self._note_call)
        self.step: Step | None = None
        self.working = False
        self._by_hand, self._averages = HandScaling(), Averages(models)
        self._first_buffers: list[Json] = []
        self.on_training: Callable[[], None] = lambda: None
        self._after_update: list[Callable[[], None]] = []

    @contextmanager
    def own_work(self, keeps_grad_mode: bool = False) -> Iterator[None]:
        """Keeps the recorder's time and collectives out of the script's."""
        if self.working:
            yield
            return
        self.working = True
        try:
            enabled = keeps_grad_mode and torch.is_grad_enabled()
            with self._clock.paused(), self._collectives.muted(), torch.set_grad_enabled(enabled):
                yield
        finally:
            self.working = False

    @contextmanager
    def drawing(self) -> Iterator[Callable[[bool], None]]:
        """Around a random draw. One that both runs have alike does not make the step a random one."""
        step, replayed = self.step, [False]
        has_drawn = self._noise.has_drawn()
        yield replayed.append
        if step is not None and self._noise.is_watching:
            step.random |= has_drawn or not replayed[-1]
            self._noise.watch_on()

    def _open(self, index: int, called: nn.Module | None) -> None:
        if index == 0 or (called is not None and called not in self.models.paths):
            self.models.discover(called)
        self.models.index()
        self.run.open(index, self.models)
        self.step = Step(index, training=index > 0)
        if self.run.is_judged:
            self.run.parameters(list(self.models.holders.values()), list(self.models.shards.values()))
        if index == self.run.judged.start:
            self._averages.discover()
        if index == 0 or self.run.is_judged:
            self.step.buffers = self.models.buffer_sums()
            self._averages.begin_step()
        if index == 0:
            self.facts.note_models()
            self._first_buffers = self.step.buffers
        if self.run.replay is not None:
            self.run.replay.open_step(index, self.run.judged)
        self.run.flight.reach(index)
        self.on_training()
        self._clock.take()

    def _advance(self, step: Step, called: nn.Module | None, ending: bool = False) -> None:
        self.run.drop_gradients(step.skipped or [])
        facts, timing = self.facts, self._clock.take()
        script = {"degrees": facts.degrees, "peers": sorted(facts.peers), **self.models.json(), **self._noise.json()}
        script |= {"averages": self._averages.json(), "unused_averages": self._averages.unused(step.called())}
        if step.index == self.run.judged.start - 1:
            for holder in self.models.changed_buffers(self._first_buffers):
                self.run.carry("buffer", holder, holder.values())
        if self.run.replay is not None:
            script["replay"] = self.run.replay.close_step(step.index, step.passes)
        keys = device_keys(facts.device) | {"timing": timing if facts.device.type == "cpu" else None}
        self.run.close(keys | step.manifest(self.models.paths, script))
        self._open(step.index + 1, called)
        if ending or step.index + 1 == self.run.judged.stop:
            self.finish()

    def finish(self) -> None:
        """Ends the recording, at the last step that is wanted or at the script's end."""
        with self.own_work():
            if self.finished:
                return
            if self.step is not None and self.step.stepped:
                self._advance(self.step, None, ending=True)
                return
            self.finished = True
            self.run.finish(called=self.step is not None)
            self._by_hand.rest()
            ending = {"steps": self.step.index if self.step else 0, "called": self.step is not None}
            ending["grown"] = self.run.replay is not None and self.run.replay.grown
            ending["readers"] = self.run.replay.readers if self.run.replay is not None else 0
            ending["masks"] = self.run.replay is not None and self.run.replay.draws.masks
            self._on_end(ending | self.facts.json() | {"skipped": self.run.skips.count})

    def _step_for(self, called: nn.Module | None, training: bool) -> Step | None:
        """The step that a call of a model belongs to, if any."""
        step = self.step
        if step is not None and step.skipped is not None and not step.stepped and training:
            self.run.drop_gradients(step.recorded)
            step = self.step = Step(step.index, training=True, buffers=step.buffers)
            self._clock.take()
        if step is None or not step.training:
            self._open(0, called)
        elif step.stepped and training:
            self._advance(step, called)
        elif not step.stepped and called is not None and called not in self.models.paths:
            added = self.models.add(called)
            if self.run.is_judged:
                self.run.parameters(added, [])
        if self.finished or self.step is None or not training:
            return None
        self.step.training |= bool(self.models.optimized())
        return self.step

    def _note_call(self, call: Call) -> None:
        self.run.flight.add(call)
        self._clock.communicated = True
        if self.step is not None:
            self.step.traffic.add(call)
            self.facts.note_call(call)

    def begin_pass(
        self, called: nn.Module | None, arguments: Any, options: Any, is_later: bool = False, may_feed: bool = True
    ) -> Pass | None:
        training, replay = torch.is_grad_enabled(), self.run.replay
        self._by_hand.rest()
        with self.own_work():
            step = None if self.finished else self._step_for(called, training)
            self._noise.switch_off(self.models.paths)
            if step is None:
                return None
            self.facts.note_settings()
            step.passes.append(current := Pass(self.run.sample_factors))
            if replay is not None:
                fed = replay.feed((arguments, options) if may_feed else ())
                arguments = fed[0] if may_feed else arguments
            current.arguments = arguments
            current.take_inputs(arguments, "args")
            current.take_inputs(options, "kwargs")
            current.derived |= is_later
            if replay is not None:
                replay.begin_pass(current, (arguments, options))
            self._noise.watch_generators(self.facts.device)
            return current

    def module_returned(self, current: Pass, module: nn.Module | None, arguments: Any, output: Tensor) -> None:
        with self.own_work():
            self.facts.note_output(output)
            if module is not None:
                current.take_output(module, output)

    def end_pass(self, current: Pass, result: Any) -> None:
        with self.own_work():
            current.arguments = ()
            if self.run.replay is not None:
                self.run.replay.end_pass()
            current.follow(result)
            if self.step is not None:
                current.derived |= self.step.samples_declared
                self.step.random |= self._noise.has_drawn()

    def declare_samples(self, tensors: Iterable[Tensor]) -> None:
        current = self.begin_pass(None, [tensor.detach() for tensor in tensors], {}, may_feed=False)
        if current is not None and self.step is not None:
            current.used = self.step.samples_declared = self.step.training = True

    @not_compiled
    def before_backward(self, unfinished: Pass | None, roots: Any) -> None:
        if unfinished is not None:
            unfinished.used = True
        if (step := self.step) is None:
            return
        with self.own_work():
            step.random |= self._noise.has_drawn()
            self._noise.watch_generators(None)
            self._by_hand.rest()
            self._note_rescaling(step)
            if not step.stepped:
                step.training = True
                step.backward_calls += 1
                self.facts.note_settings()

    def _note_rescaling(self, step: Step) -> None:
        """Gradients that are stored for accumulation should stay as they are."""
        if step.stored is not None and not step.stepped and (gradient := step.stored[0].grad) is not None:
            norm = (sums_of(local(gradient)) or (0, 0))[1] ** 0.5
            if 0 < norm < step.stored[1] / 1.5:
                step.notes["faded"] = step.stored[1] / norm

    @not_compiled
    def after_backward(self) -> None:
        if (step := self.step) is None or self.finished:
            return
        if self.run.looks_for_rescaling:
            step.norm_after_backward = self._gradient_norm()
        with self.own_work():
            dense = (p for p in self.models.parameters() if p.grad is not None and not p.grad.is_sparse)
            if (smallest := min(dense, key=Tensor.numel, default=None)) is not None and smallest.grad is not None:
                step.stored = smallest, (sums_of(local(smallest.grad)) or (0, 0))[1] ** 0.5
        self._by_hand.factor = None
        self._by_hand.watch(self.models.parameters, self.run.world_size)

    def _gradient_norm(self, holders: Iterable[Holder] | None = None) -> float:
        with self.own_work():
            return math.sqrt(sum(holder.gradient_squares() for holder in holders or self.models.holders.values()))

    def norm_to_replace(self, tensors: list[Tensor]) -> float:
        is_alone = self.run.looks_for_rescaling and self.run.world_size == 1
        return self._gradient_norm(self.models.holders_of(tensors)) if is_alone else 0

    @contextmanager
    def unscaling(self) -> Iterator[None]:
        """Around a loss scaler's division of the gradients, so that it neither counts as a script's nor hides one."""
        step = self.step
        before = self._gradient_norm() if step is not None and step.norm_after_backward else 0
        yield
        if step is not None and step.norm_after_backward:
            step.norm_after_backward *= self._gradient_norm() / max(before, 1e-300)

    def require_unscaled(self, tensors: list[Tensor], scale: float) -> None:
        if self.step is not None and is_clipped_at_scale(self.step.limits, tensors, scale):
            self.step.notes["clipped_at_scale"] = scale

    def norm_after_backward(self) -> float | None:
        return None if self.step is None else self.step.norm_after_backward

    def skipped(self, tensors: list[Tensor]) -> None:
        if (step := self.step) is not None:
            step.skipped = (step.skipped or []) + self.models.holders_of(tensors)
            step.clipping = [None] * len(step.clipping)
            step.norm_after_backward = None
            step.limits = {}
            self.run.flight.progress()

    @not_compiled
    def zeroed(self, tensors: Callable[[], Iterable[Tensor]]) -> None:
        step = self.step
        # Passes are lost only if the optimizers' own tensors are zeroed, since the gradients may be summed there.
        if step is not None and not step.stepped and set(map(id, tensors())) >= set(map(id, self.models.optimized())):
            for found in step.passes:
                found.discarded = found.used

    def _record_gradients(self, step: Step, holders: list[Holder], last: bool) -> None:
        if not step.recorded and step.norm_after_backward:
            # A whole factor comes from dividing by a count or a loss scale. Any other suggests clipping by hand.
            factor = step.norm_after_backward / max(self._gradient_norm(), 1e-300)
            step.rescaled = math.isfinite(factor) and abs(factor - round(factor)) > 1e-4 * factor
        if self.run.is_judged:
            self.run.gradients("gradient", [holder for holder in holders if holder not in step.recorded], last)
        step.recorded.update(holders)

    def before_clipping(self, tensors: list[Tensor] | None, limit: float = math.inf, by_norm: bool = False) -> None:
        self._by_hand.rest()
        if self.step is None or self.finished:
            return
        self.step.limits |= dict.fromkeys(map(id, tensors or ()), limit)
        self.step.clips = True
        if self.run.sees_clipping:
            with self.own_work():
                self.step.clipping.append(None)
                clipped = tensors if tensors is not None else self.models.optimized() or self.models.parameters()
                self._record_gradients(self.step, holders := self.models.holders_of(clipped), last=False)
                if by_norm and self.run.is_judged:
                    self.step.notes["norm_error"] = max(self.step.notes.get("norm_error", 0), flat_norm_error(holders))

    def after_clipping(self, norm: Tensor | float | None) -> None:
        if norm is not None and self.step is not None and self.step.clipping and not self.finished:
            with self.own_work():
                self.step.clipping[-1] = float(whole(norm) if isinstance(norm, Tensor) else norm)

    def clipped_in_step(self, norm: Tensor | float) -> None:
        if self.step is not None and not self.finished:
            self.step.clipping, self.step.clips = [float(norm)], True

    def before_step(self, groups: list[Json], optimizer: Optimizer | None) -> None:
        states = None if optimizer is None else optimizer.state
        self._by_hand.rest()
        if (step := self.step) is None or self.finished:
            return
        with self.own_work():
            step.training = True
            step.notes.setdefault("factor_by_hand", self._by_hand.factor)
            step.notes["unused_by_model"] = step.notes.get("unused_by_model") or self.models.unused(
                parameters_of(groups)
            )
            holders = self.models.holders_of(parameters_of(groups))
            self._record_gradients(step, holders, last=not step.clipping)
            if step.clipping and self.run.is_judged:
                self.run.gradients("applied", holders, last=True)
            for group in groups:
                own = self.models.holders_of(group["params"])
                step.note_settings(group, own, states)
                if self.run.is_judged and (replaced := self.run.follow_settings(group, own, step.notes)):
                    self._after_update.append(partial(group.update, replaced))
        if step.index == self.run.judged.start - 1:
            self._after_update.append(partial(self._carry_states, step, holders, states))
        if self.run.watches_updates and self.run.is_judged:
            self._watch_update(step, [name for holder in holders if holder.width > 2 for name in holder.names])

    def _carry_states(self, step: Step, holders: list[Holder], states: Any) -> None:
        with self.own_work():
            step.notes.setdefault("own_state", []).extend(self.run.carry_states(holders, states))

    def _watch_update(self, step: Step, names: list[str]) -> None:
        watch = RoundingWatch()

        def note() -> None:
            watch.__exit__(None, None, None)  # type: ignore[no-untyped-call]
            if watch.precision is not None:
                step.notes.setdefault("coarse_updates", {}).update(dict.fromkeys(names, watch.precision))

        watch.__enter__()  # type: ignore[no-untyped-call]
        self._after_update.append(note)

    def after_step(self) -> None:
        while self._after_update:
            self._after_update.pop()()
        self.optimizer_steps += 1
        if self.step is not None and not self.finished:
            self.step.stepped = True
            self.run.flight.progress()
