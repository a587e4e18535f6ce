"""The few numbers that stand in for a tensor in the trace. The judge applies its tolerances to them."""

import math

import torch
from torch import Tensor

from isograd.pytorch.tensors import scale
from isograd.record.fp64 import BLOCK, paired_blocks, square_sum
from isograd.trace.files import Json
from isograd.trace.steps import Scaled

_MOST_PICKS = 256  # Of each sort.


def _largest(values: Tensor) -> float:
    least, most = values.aminmax()
    return float(most.maximum(-least))


def distance(values: Tensor, oracle: Tensor) -> Json:
    """As `Distance` in the judge."""
    sums = torch.zeros(3, dtype=torch.float64, device="cpu")
    for own, right in paired_blocks(values, oracle):
        error = own.sub_(right)
        sums[0] += error.dot(error)
        sums[1] += error.dot(right)
        sums[2] = torch.maximum(sums[2], error.abs_().max())
    return dict(zip(("squares", "along", "element"), sums.tolist(), strict=True))


def fit(subject: Tensor, candidate: Tensor) -> Json:
    """As `Fit` in the judge."""
    along = squares = 0.0
    for theirs, own in paired_blocks(subject, candidate):
        along, squares = along + float(theirs.dot(own)), squares + float(own.dot(own))
    factor = along / squares if squares > 0 else 0
    left = (float(theirs.sub_(own, alpha=factor).norm()) for theirs, own in paired_blocks(subject, candidate))
    return {"along": along, "squares": squares, "residual": math.hypot(*left)}


class Clipping:
    """Finds the factor or the limit that gives a clipped gradient bit for bit."""

    def __init__(self) -> None:
        self._latest = Scaled(1.0)

    def of(self, gradient: Tensor, clipped: Tensor) -> Scaled | None:
        def holds(scaled: Scaled) -> bool:
            blocks = zip(gradient.split(BLOCK), clipped.split(BLOCK), strict=True)
            return all(torch.equal(scale(before, scaled), after) for before, after in blocks)

        if holds(self._latest):
            return self._latest
        # Where each element is rounded, the largest gives the factor to within a unit of its type.
        at = gradient.abs().argmax()
        factor = clipped[at].double() / gradient[at].double()
        candidates = [Scaled(1.0), Scaled(1.0, _largest(clipped))]
        rounded = factor.to(gradient.dtype)
        candidates += [Scaled(float(rounded.nextafter(toward))) for toward in (rounded, rounded * 0, rounded * 2)]
        found = next(filter(holds, candidates), None)
        self._latest = found or self._latest
        return found


def update_misses(before: Tensor, update: Tensor, their_update: Tensor) -> tuple[Json, Tensor]:
    """Sums over an update, and the places at which the judge is to look.

    Those are where the parallel run is farthest off, beyond the parameter's last bits and in all, and a few at even
    distances. So if any element is past its tolerance, one of them is.
    """
    count = min(_MOST_PICKS, -(-len(update) // 256))
    errors = (their_update - update).abs_()
    picks = [torch.arange(0, len(update), -(-len(update) // (2 * count)), device="cpu")]
    if (largest := _largest(errors)) != 0:
        beyond = errors.sub(before.abs(), alpha=4 * torch.finfo(before.dtype).eps)
        picks += [errors.topk(count).indices, beyond.topk(count).indices]
    norm, error = math.sqrt(square_sum(update)), math.sqrt(square_sum(errors)) if largest != 0 else 0
    return {"longest": _largest(update), "norm": norm, "error": error}, torch.cat(picks).unique()
