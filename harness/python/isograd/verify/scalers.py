"""Reports the steps that a GradScaler skips, and in a one-process run has it skip those of the parallel run."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from isograd.verify.recorder import Recorder

Function = Callable[..., Any]


def is_skipping(optimizer: Optimizer) -> bool:
    """A fused optimizer is called even after an overflow, and its kernel does nothing."""
    return bool(getattr(optimizer, "found_inf", False))


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class Scalers:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.skips = recorder, recorder.skips
        self._optimizers: list[Optimizer] = []
        self._unscaled: set[int] = set()
        self._inside: set[str] = set()
        self._shrinking = False

    def _number(self, optimizer: Optimizer) -> int:
        if optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
        return self._optimizers.index(optimizer)

    def _follows(self, method: str, scaler: Any) -> bool:
        """Of a subclass's method and those that it calls in turn, only the outermost counts."""
        return scaler.is_enabled() and method not in self._inside and not self.recorder.finished

    @contextmanager
    def _within(self, method: str) -> Iterator[None]:
        self._inside.add(method)
        try:
            yield
        finally:
            self._inside.remove(method)

    def _force(self, optimizer: Optimizer) -> None:
        """With a real overflow, so that the scale and whatever the script makes of it follow too."""
        number = self._number(optimizer)
        if number in self._unscaled or not self.skips.is_forced(number):
            return
        step = self.recorder.step
        self.skips.check_forced(step.norm_after_backward if step else None, self.recorder.precisions)
        with self.recorder.own_work():
            for parameter in _parameters(optimizer):
                if parameter.grad is not None:
                    parameter.grad.mul_(math.inf)

    def unscale(self, real: Function) -> Function:
        def unscale_(scaler: Any, optimizer: Optimizer) -> Any:
            if not self._follows("unscale_", scaler):
                return real(scaler, optimizer)
            if "step" not in self._inside:
                self._force(optimizer)
                self._unscaled.add(self._number(optimizer))
            with self._within("unscale_"), self.recorder.unscaling():
                return real(scaler, optimizer)

        return unscale_

    def step(self, real: Function) -> Function:
        def step(scaler: Any, optimizer: Optimizer, *arguments: Any, **options: Any) -> Any:
            if not self._follows("step", scaler):
                return real(scaler, optimizer, *arguments, **options)
            self._force(optimizer)
            self._unscaled.discard(self._number(optimizer))
            before = self.recorder.optimizer_steps
            with self._within("step"):
                result = real(scaler, optimizer, *arguments, **options)
            skipped = self.recorder.optimizer_steps == before
            with self.recorder.own_work():
                self.skips.note(self._number(optimizer), skipped)
                if skipped:
                    self.recorder.skipped(_parameters(optimizer))
            return result

        return step

    def _scale_gradients(self, factor: float) -> None:
        with self.recorder.own_work():
            for holder in self.recorder.models.holders.values():
                if holder.tensor.grad is not None:
                    holder.tensor.grad.mul_(factor)

    def backward(self, real: Function, tensors: Any, grad_tensors: Any = None, *more: Any, **options: Any) -> None:
        """At a fraction of the loss scale, which the script never sees. Powers of two change no bit of a mantissa."""
        headroom = self.skips.headroom
        if headroom > 1 and grad_tensors is None:
            self._shrinking = True
            with torch.enable_grad():
                tensors = tensors / headroom if isinstance(tensors, Tensor) else [loss / headroom for loss in tensors]
        # A pass that is given its gradients has them from an earlier pass, which has shrunk them.
        if self._shrinking:
            self._scale_gradients(1 / headroom)
        real(tensors, grad_tensors, *more, **options)
        if self._shrinking:
            self._scale_gradients(headroom)
