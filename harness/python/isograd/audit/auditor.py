"""Counts every step of a job, checks some, and never lets an error of its own reach the job."""

import math
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from isograd.audit.activations import fingerprint
from isograd.audit.check import Check
from isograd.audit.costs import Costs
from isograd.audit.epochs import Epochs
from isograd.audit.outbox import Outbox
from isograd.audit.schedule import Schedule
from isograd.audit.states import state_of
from isograd.audit.sums import sums_of_whole
from isograd.audit.updates import Memory
from isograd.pytorch.collectives import not_compiled
from isograd.pytorch.tensors import device_keys
from isograd.record.adapter import in_backward
from isograd.record.hooks import Hooks
from isograd.record.listener import Listener, is_clipped_at_scale
from isograd.record.models import Models
from isograd.record.noise import generator_states
from isograd.record.passes import Pass
from isograd.record.tape import call_site
from isograd.runtime.flight import FlightRecord
from isograd.trace.files import Json
from isograd.trace.steps import Call

# A step that has made so many backward passes will not end, and is no longer checked.
_MOST_PASSES = 4096


def _is_capturing() -> bool:
    """Any look at a tensor would spoil the CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class Auditor(Listener):
    """A step ends with the first optimizer step after a backward pass, or with a loss scaler's skip of that."""

    def __init__(self, models: Models, overhead: float, join: Callable[[], Outbox]) -> None:
        """`join` is called once the process turns out to be a rank."""
        super().__init__(models)
        self._schedule, self._join = Schedule(overhead), join
        self.hooks, self.flight, self.costs = Hooks(self, lambda: None), FlightRecord(None), Costs()
        self.epochs = Epochs(self)
        self.outbox: Outbox | None = None
        self._index = self._checks = self._passes = 0
        self._usual_passes: int | None = None
        self._check: Check | None = None
        self._is_due = self._has_loaded = True
        self._recomputes = self._is_guarded = self._has_loaded_optimizer = False
        self._spent = self._spent_before = self._spent_on_check = 0.0
        self._saved_at, self._saves = -1, 0
        self._signature: list[int] | None = None
        self._batch: Json | None = None
        self._noise: list[Json] = []
        self._generators: list[Tensor] = []
        self._stepped: set[int] = set()  # The optimizers that have stepped since the last backward pass, by id.
        self._stepping: Optimizer | None = None
        self._memories: dict[int, Memory] = {}

    @property
    def is_watching(self) -> bool:  # type: ignore[override]
        return not self.finished and (self._is_due or self._check is not None) and not _is_capturing()

    @contextmanager
    def guarded(self) -> Iterator[None]:
        started, is_outermost, self._is_guarded = time.thread_time(), not self._is_guarded, True
        try:
            yield
        except Exception:
            self._give_up(traceback.format_exc(limit=-3))
        finally:
            if is_outermost:
                self._is_guarded = False
                self._spent += time.thread_time() - started

    @contextmanager
    def own_work(self) -> Iterator[None]:
        # Selective checkpointing counts the operations of forward, and must not see these.
        with self.guarded(), self.costs.excluded(), torch.no_grad(), torch._C._DisableTorchDispatch():
            yield

    def _give_up(self, why: str) -> None:
        if not self.finished:
            self.finished = True
            if (check := self._check) is not None:
                self._check = None
                check.gradients.leave()
            self._send("broken", {"step": self._index, "why": why}, at_once=True)

    def _send(self, kind: str, record: Json, at_once: bool = False) -> None:
        if self.outbox is not None:
            self.outbox.add(kind, record)
            if at_once:
                self.outbox.send()

    def join(self) -> None:
        if self.outbox is None and not self.finished:
            self.outbox = self._join()
            self.outbox.send()

    def _index_models(self, called: nn.Module | None) -> None:
        models = self.models
        if not models.roots or (called is not None and called not in models.paths):
            models.discover(called)
        signature = [*map(id, models.optimized()), *(id(p) for root in models.roots for p in root.parameters())]
        if signature != self._signature:
            self._signature = signature
            models.index()
            self.facts.note_models()
        if called is not None:
            models.paths.setdefault(called, "")

    def _has_drawn(self) -> bool:
        """Since the last call."""
        earlier, self._generators = self._generators, generator_states(self.facts.device)
        return not all(map(torch.equal, earlier, self._generators))

    def _open_check(self, called: nn.Module | None) -> Check | None:
        """The check of the step that is now under way, if it has one."""
        self.join()
        if self._check is not None and self._check.has_ended:
            self._close_check(self._check)
        if self._check is None and self._is_due and self._passes == 0:
            self._is_due, self._spent_on_check = False, -self._spent
            self.flight.reach(self._index)
            self._index_models(called)
            self._check = Check(self._index, self._checks, self.models, self.own_work, self._recomputes)
            self._check.noise, self._noise = self._noise, []
            self._has_drawn()
        elif self._check is not None and called is not None and called not in self.models.paths:
            self.models.add(called)
        return self._check

    def _close_check(self, check: Check) -> None:
        started, self._check = time.thread_time(), None
        facts, hooks = self.facts, (a.compression(m) for m in self.models.paths for a in self.models.adapters)
        if self._checks == 0:
            facts.compression = next(filter(None, hooks), None)
        described = facts.json() | device_keys(facts.device) | {"degrees": facts.degrees}
        # How many ranks like this one the GPUs have room for.
        used = {parameter.device for parameter in self.models.parameters() if parameter.is_cuda}
        described["gpus"] = torch.cuda.device_count() // len(used) if used else 0
        record: Json = check.close() | described
        self._send("check", record)
        # The judge takes these for mistakes only once they repeat.
        is_fresh = check.index > 0 and not any(piece.get("count") for piece in record["pieces"])
        if record["lost_passes"] or record["not_zeroed"] or (is_fresh and any("betas" in g for g in record["groups"])):
            self.note_event("doubt")
        self._recomputes |= check.activations.recomputes
        self._checks += 1
        self._schedule.note_check(self._spent_on_check + self._spent + time.thread_time() - started, check.is_taken)
        self._report_costs(at_once=self._checks <= 3)

    def _report_costs(self, at_once: bool) -> None:
        if self.outbox is not None and (at_once or self.outbox.is_due):
            if (pulse := self.costs.take(self.facts.device)) is not None:
                self._schedule.fit(pulse["step_seconds"], pulse["steady"])
                self._send("pulse", pulse | {"step": self._index})
            self.outbox.send()

    def _look_ahead(self) -> None:
        if self._passes == 0 and (self._check is None or self._check.has_ended):
            self._is_due = self._schedule.wants(self._index)
            if self._is_due:
                self.hooks.enter_modules()

    def optimizer_gone(self) -> None:
        """Its model may be meant to go too, which isograd must not keep alive."""
        if self._passes == 0 and not self.finished and not self._is_guarded and not self.modules:
            with self.own_work():
                if self._check is not None and self._check.has_ended:
                    self._close_check(self._check)
                if self._check is None:
                    self.models.forget()
                    self._signature, self._memories = None, {}

    def note_event(self, kind: str) -> None:
        """The step that follows is worth a check."""
        self._schedule.after(kind, self._index)
        self._look_ahead()

    def note_batch(self, batch: Any) -> None:
        self.flight.progress()
        if self._is_due and self.is_watching:
            with self.own_work():
                self._batch = fingerprint(batch)

    def note_draw(self, values: Tensor) -> None:
        if self.is_watching and not (self.epochs.is_loading or in_backward()) and type(values) is Tensor:
            with self.own_work():
                draws = self._noise if self._check is None or self._check.has_ended else self._check.noise
                if self._index > 0 and len(draws) < 8 and values.numel() >= 8 and not values.is_meta:
                    draw = {"name": call_site(), "sums": sums_of_whole(values.data), "rows": len(values)}
                    draws.append(draw | {"is_inside": bool(self.modules)})

    def note_call(self, call: Call) -> None:
        with self.guarded():
            self.flight.add(call)
            self.costs.note_call()
            if self._check is not None:
                self.facts.note_call(call)
                self._check.note_call(call, bool(self.modules), in_backward())

    def note_save(self) -> None:
        if self.finished or self._index in (0, self._saved_at) or self._passes > 0 or not self.models.holders:
            return
        with self.own_work():
            # A job that saves at every step has only some of its saves recorded.
            is_recorded = self._saves < 8 or self._index - self._saved_at >= 4 << self._schedule.level
            epoch = self.epochs.latest
            record: Json = {"step": self._index, "batches": 0 if epoch is None or epoch.has_ended else epoch.batches}
            if is_recorded:
                self._saved_at, self._saves = self._index, self._saves + 1
                record |= state_of(self.models)
                self.note_event("save")
            self._send("save", record, at_once=is_recorded)

    def note_load(self, module: nn.Module | None = None) -> None:
        with self.guarded():
            # A moving average may be loaded at every step.
            if not self.finished and (module is None or module in self.models.paths):
                self._has_loaded, self._memories = True, {}
                self._has_loaded_optimizer |= module is None
                self.note_event("load")

    def sees(self, module: nn.Module | None) -> bool:
        if self.modules or torch.is_grad_enabled():
            return self.is_watching
        # What was drawn for an evaluation may well be the same on all ranks.
        if self._noise and module in self.models.paths:
            self._noise = []
        return False

    def begin_pass(self, called: nn.Module | None, arguments: Any, options: Any, is_later: bool = False) -> Pass | None:
        if not (self.is_watching and torch.is_grad_enabled()):
            return None
        with self.own_work():
            if (check := self._open_check(called)) is None:
                return None
            self.facts.note_settings()
            is_trained = called is None or any(parameter.requires_grad for parameter in called.parameters())
            check.begin_pass((arguments, options), self._batch, is_trained, is_later)
            current = Pass(None)
            current.arguments = arguments
            return current
        return None

    def module_called(self, module: nn.Module, arguments: Any) -> None:
        if (check := self._check) is not None and not check.has_ended and (self.modules or in_backward()):
            with self.own_work():
                # By now a wrapper has broadcast them.
                if "buffers" not in check.notes and not module._modules:
                    check.note_buffers()
                check.activations.called(module, arguments, in_backward())

    def module_returned(self, current: Pass, module: nn.Module | None, arguments: Any, output: Tensor) -> None:
        self.facts.note_output(output)
        if self._check is not None and module is not None:
            with self.own_work():
                self._check.activations.returned(module, arguments, output)

    def end_pass(self, current: Pass, result: Any) -> None:
        current.arguments = ()
        if self._check is not None:
            self._check.gradients.follow()

    def declare_samples(self, tensors: Iterable[Tensor]) -> None:
        self.begin_pass(None, [tensor.detach() for tensor in tensors], {})

    @not_compiled
    def before_backward(self, unfinished: Pass | None, roots: Any) -> None:
        if self.finished:
            return
        with self.guarded():
            self.costs.mark()
            if self.is_watching:
                with self.own_work():
                    if (check := self._open_check(None)) is not None:
                        check.notes["draws"] = self._has_drawn() or check.notes.get("draws", False)
                        check.before_backward(roots, self._stepped)
            self._passes, self._stepped = self._passes + 1, set()
            if self._check is not None and self._passes > _MOST_PASSES:
                self._close_check(self._check)
            if self._check is None and not self.hooks.keeps_modules:
                self.hooks.leave_modules()

    @not_compiled
    def after_backward(self) -> None:
        with self.guarded():
            self.costs.mark()
            if (check := self._check) is not None and self.is_watching:
                with self.own_work():
                    # Recomputation that keeps the generator's state puts it back too.
                    check.notes["redraws"] = self._has_drawn()
                    check.gradients.after_backward(may_be_last=self._passes >= (self._usual_passes or 0))

    def before_clipping(self, tensors: list[Tensor] | None, limit: float = math.inf, by_norm: bool = False) -> None:
        if self._check is not None:
            with self.own_work():
                clipped = tensors if tensors is not None else self.models.optimized() or self.models.parameters()
                self._check.before_clipping(clipped, limit, by_norm)

    def after_clipping(self, norm: Tensor | float | None) -> None:
        if self._check is not None:
            with self.own_work():
                self._check.after_clipping()

    def require_unscaled(self, tensors: list[Tensor], scale: float) -> None:
        if (check := self._check) is not None:
            check.notes["loss_scale"] = scale
            if is_clipped_at_scale(check.limits, tensors, scale):
                check.notes["clipped_at_scale"] = scale

    def before_step(self, groups: list[Json], optimizer: Optimizer | None) -> None:
        if optimizer is not None and not self.finished:
            self._stepping = optimizer
            self._stepped.add(id(optimizer))
        if (check := self._check) is None or not self.is_watching:
            return
        with self.own_work():
            if self._has_loaded and not check.is_taken:
                load = {"step": check.index, "has_optimizer": self._has_loaded_optimizer}
                self._has_loaded = self._has_loaded_optimizer = False
                self._send("load", load | state_of(self.models))
            check.before_step(groups, optimizer, self._memories.pop(id(optimizer), None))

    def after_step(self) -> None:
        self.optimizer_steps += 1
        if self.finished:
            return
        with self.guarded():
            if self._check is not None and self.is_watching:
                with self.own_work():
                    self._check.after_step()
            self._end_step()
            optimizer, self._stepping = self._stepping, None
            if optimizer is not None and not _is_capturing():
                self._memories[id(optimizer)] = Memory(optimizer)

    def skipped(self, tensors: list[Tensor]) -> None:
        if self._check is not None:
            self._check.notes["is_skipped"] = True
        self._end_step()

    def _end_step(self) -> None:
        if self._passes == 0:
            return
        self._usual_passes, self._passes, self._memories = self._passes, 0, {}
        self._index += 1
        self.flight.reach(self._index)
        self.costs.end_step(self._spent - self._spent_before, self._check is not None)
        self._spent_before, self._noise, self._batch = self._spent, [], None
        for epoch in self.epochs.end_step():
            self._send("epoch", epoch | {"step": self._index - 3})
        if self._check is None:
            self._report_costs(at_once=False)
        else:
            self._check.has_ended = True
        self._look_ahead()

    def finish(self) -> None:
        if not self.finished and self.outbox is not None:
            with self.own_work():
                if self._check is not None and self._check.has_ended:
                    self._close_check(self._check)
                self._report_costs(at_once=True)
                self._send("end", {"step": self._index}, at_once=True)
            self.finished = True
