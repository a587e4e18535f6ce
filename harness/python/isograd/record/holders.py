"""A script's tensors, with the parts of the model's parameters that they hold."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from isograd.pytorch.tensors import assemble, local, reduced_gradient, region_of
from isograd.record.passes import sums_of
from isograd.trace.steps import Region, StepReader


def join_path(path: str, leaf: str) -> str:
    return f"{path}.{leaf}" if path else leaf


class Part(NamedTuple):
    name: str
    region: Region
    start: int = 0  # In the holder's flattened values.

    def cut(self, values: Tensor) -> Tensor:
        return values.reshape(-1)[self.start : self.start + self.region.end - self.region.begin]

    def read(self, source: StepReader, kind: str) -> Tensor | None:
        """The same elements of the source's tensor of this name, flattened. They must not be changed."""
        whole = assemble(source.pieces(kind, self.name), self.region.shape)
        return None if whole is None else whole[self.region.slices].reshape(-1)[self.region.begin : self.region.end]


class Holder:
    is_stale = False  # Between steps, only the optimizer's shards have its current values.

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.width = tensor, tensor.element_size()
        self.parts: list[Part] = []

    @property
    def names(self) -> list[str]:
        return [part.name for part in self.parts]

    def ties(self) -> list[list[str]]:
        """The names that the same elements have, where they have several."""
        names: dict[int, list[str]] = {}
        for part in (part for part in self.parts if part.region.begin < part.region.end):
            names.setdefault(part.start, []).append(part.name)
        return [tied for tied in names.values() if len(tied) > 1]

    def region(self) -> Region:
        return region_of(self.tensor)

    def values(self) -> Tensor:
        return local(self.tensor)

    def gradient(self) -> Tensor | None:
        return reduced_gradient(self.tensor)

    def own_gradient(self) -> Tensor | None:
        """The gradient, if it is dense and can be had with no collective."""
        gradient = self.tensor.grad
        if gradient is None or gradient.is_sparse:
            return None
        if isinstance(gradient, DTensor) and gradient.placements != getattr(self.tensor, "placements", None):
            return None
        return local(gradient)

    def gradient_squares(self) -> float:
        """It is asked after any backward pass, and is 0 where the gradient cannot be read then."""
        return sums[1] if (gradient := self.gradient()) is not None and (sums := sums_of(gradient)) else 0

    def set_values(self, values: Tensor) -> None:
        self.values().copy_(values)

    def set_gradient(self, values: Tensor) -> None:
        gradient = self.tensor.grad
        if isinstance(gradient, DTensor) and isinstance(self.tensor, DTensor):
            # `values` are of the reduced gradient, and DTensor may have put that sum off.
            self.tensor.grad = gradient = gradient.redistribute(placements=self.tensor.placements)
        if gradient is not None and gradient.is_sparse:
            self.tensor.grad = values.to(gradient.device).to_sparse(gradient.sparse_dim())
        elif gradient is not None:
            local(gradient).copy_(values)

    def filled(self, values: Tensor, source: StepReader, kind: str) -> Tensor:
        """`values`, with each part taken from the source's tensor of its name, where there is one.

        It may change them in place.
        """
        result = values.contiguous()
        # Of a tied weight's names, the first counts.
        for part in reversed(self.parts):
            if (theirs := part.read(source, kind)) is not None:
                part.cut(result).copy_(theirs)
        return result


def flat_norm_error(holders: list[Holder]) -> float:
    """What PyTorch's norm on a CPU is off by. It grows with the size, so the parts do not show it to the judge."""
    lost = squares = 0.0
    for holder in (holder for holder in holders if len(holder.parts) > 1):
        if (gradient := holder.own_gradient()) is not None and gradient.is_cpu and (sums := sums_of(gradient)):
            lost += sums[1] ** 0.5 * abs(float(torch.linalg.vector_norm(gradient)) - sums[1] ** 0.5)
            squares += sums[1]
    return lost / squares if 0 < squares < math.inf else 0


class ShardHolder(Holder):
    """A rank's shard, which lies apart. The tensor itself may be a gathered copy, as after an evaluation."""

    def __init__(self, tensor: Tensor, shard: Callable[[], Tensor], span: slice = slice(None)) -> None:
        super().__init__(tensor)
        self._shard, self._span = shard, span
        self.width = self.values().element_size()

    def values(self) -> Tensor:
        return self._shard().data[self._span]
