"""torch.amp.GradScaler. Reports the steps that it skips, and has a one-process run skip those of the parallel run."""

import math
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from isograd.pytorch.collectives import not_compiled
from isograd.record.adapter import Adapter, Function, in_backward, parameters_of, patch
from isograd.record.hooks import Hooks


class GradScaler(Adapter):
    def install(self, hooks: Hooks) -> None:
        self._recorder: Any = hooks.recorder
        self._patched: set[type] = set()
        self._overflows = hooks.overflows
        self._unscaled: set[int] = set()
        self._inside: set[str] = set()
        self._shrinking = False
        setattr(torch.amp.GradScaler, "__new__", staticmethod(self._new))  # noqa: B010
        self._skips: Any = hooks.recorder.skips
        if self._skips is not None and self._skips.headroom > 1:
            patch(torch.autograd, "backward", self._backward)

    def skips(self, optimizer: Optimizer) -> bool:
        # A fused optimizer is called even after an overflow, and its kernel does nothing.
        return bool(getattr(optimizer, "found_inf", False))

    def _new(self, kind: type, *_: Any, **__: Any) -> Any:
        """Patches a scaler's own class, since a subclass may replace the methods."""
        if kind not in self._patched:
            self._patched.add(kind)
            for name, method in (("unscale_", self._unscale), ("step", self._step)):
                patch(kind, name, partial(self._follow, name, torch.compiler.disable(method, recursive=False)))
        return object.__new__(kind)

    def _follow(self, name: str, method: Function, real: Function, scaler: Any, /, *given: Any, **options: Any) -> Any:
        """Of a subclass's method and those that it calls in turn, only the outermost counts."""
        if not scaler.is_enabled() or name in self._inside or self._recorder.finished:
            return real(scaler, *given, **options)
        with self._recorder.guarded():
            optimizer = given[0] if given else options["optimizer"]
            is_scaled = self._overflows.number(optimizer) not in self._unscaled
            if self._recorder.is_watching and not self._inside and is_scaled:
                self._recorder.require_unscaled(parameters_of(optimizer.param_groups), scaler.get_scale())
        self._inside.add(name)
        try:
            return method(partial(real, scaler), *given, **options)
        finally:
            self._inside.remove(name)

    def _scale(self, parameters: list[Tensor], factor: float) -> None:
        with self._recorder.own_work():
            for parameter in parameters:
                if parameter.grad is not None:
                    parameter.grad.mul_(factor)

    def _overflow_if_forced(self, optimizer: Optimizer) -> int:
        """Returns the optimizer's number."""
        if (number := self._overflows.number(optimizer)) not in self._unscaled:
            self._overflows.force(optimizer, partial(self._scale, parameters_of(optimizer.param_groups), math.inf))
        return number

    def _unscale(self, real: Function, optimizer: Optimizer) -> Any:
        if "step" not in self._inside:
            self._unscaled.add(self._overflow_if_forced(optimizer))
        with self._recorder.unscaling() if self._skips is not None else nullcontext():
            return real(optimizer)

    def _step(self, real: Function, optimizer: Optimizer, *arguments: Any, **options: Any) -> Any:
        number, before = self._overflow_if_forced(optimizer), self._recorder.optimizer_steps
        self._unscaled.discard(number)
        result = real(optimizer, *arguments, **options)
        is_skipped = self._recorder.optimizer_steps == before
        self._overflows.note(optimizer, parameters_of(optimizer.param_groups), is_skipped, can_shrink=True)
        return result

    @not_compiled
    def _backward(self, real: Function, tensors: Any, grad_tensors: Any = None, *more: Any, **options: Any) -> Any:
        """Runs at a fraction of the loss scale, which the script never sees. Powers of two change no mantissa."""
        # Only the outermost pass is shrunk. One that is given its gradients has them from an earlier, shrunk pass.
        if in_backward() or not (self._shrinking or grad_tensors is None):
            return real(tensors, grad_tensors, *more, **options)
        self._shrinking, headroom = True, self._skips.headroom
        if grad_tensors is None:
            with torch.enable_grad():
                tensors = tensors / headroom if isinstance(tensors, Tensor) else [loss / headroom for loss in tensors]
        parameters = self._recorder.models.parameters()
        self._scale(parameters, 1 / headroom)
        real(tensors, grad_tensors, *more, **options)
        self._scale(parameters, headroom)
