"""Sees a script multiply its gradients by a factor of its own before the step, as clipping by hand does."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from isograd.pytorch.tensors import local
from isograd.record.adapter import Function

# Each with the exponent that makes its operand a factor.
_SCALINGS = [
    *((Tensor, name, 1) for name in ("__imul__", "mul_")),
    *((Tensor, name, -1) for name in ("__itruediv__", "div_")),
    (torch, "_foreach_mul_", 1),
    (torch, "_foreach_div_", -1),
]


def _is_whole(value: float) -> bool:
    return round(value) > 0 and abs(value - round(value)) < 2e-6 * value


class HandScaling:
    """Tensor's methods are replaced only while it watches, so the model's own arithmetic is untouched."""

    def __init__(self) -> None:
        self._world_size = 1
        self._saved: list[tuple[Any, str, Any]] = []
        self.factor: float | None = None

    def watch(self, parameters: Callable[[], list[Tensor]], world_size: int) -> None:
        self._world_size = world_size

        def scaling(real: Function, exponent: int) -> Function:
            def scale(values: Any, operand: Any, /, *more: Any, **options: Any) -> Any:
                if not torch.compiler.is_compiling() and self.factor is None:
                    self._note(values if isinstance(values, Tensor) else values[0], operand, exponent, parameters())
                return real(values, operand, *more, **options)

            return scale

        for owner, name, exponent in _SCALINGS if not self._saved else ():
            self._saved.append((owner, name, vars(owner).get(name)))
            setattr(owner, name, scaling(getattr(owner, name), exponent))

    def rest(self) -> None:
        for owner, name, own in self._saved:
            setattr(owner, name, own) if own is not None else delattr(owner, name)
        self._saved = []

    def _note(self, values: Tensor, operand: Any, exponent: int, parameters: list[Tensor]) -> None:
        is_number = isinstance(operand, float) or (type(operand) is Tensor and operand.numel() == 1)
        if not is_number or values.is_sparse or not 0 < (factor := float(operand)) < float("inf"):
            return
        factor **= exponent
        # Such a factor is a count of ranks, passes or tokens, or a loss scale.
        if _is_whole(factor) or _is_whole(self._world_size / factor):
            return
        gradients = (local(p.grad).data_ptr() for p in parameters if p.grad is not None and not p.grad.is_sparse)
        if local(values).data_ptr() in gradients:
            self.factor = factor
