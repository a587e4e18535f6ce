"""A script's tensors, with the parts of the model's parameters that they hold."""

from typing import NamedTuple

import torch
from torch import Tensor

from isograd.pytorch.tensors import assemble, local, reduced_gradient, region_of
from isograd.record.passes import sums_of
from isograd.trace.steps import Region, StepReader


class Part(NamedTuple):
    name: str
    region: Region
    start: int = 0  # In the holder's flattened values.

    def cut(self, values: Tensor) -> Tensor:
        return values.reshape(-1)[self.start : self.start + self.region.end - self.region.begin]


class Holder:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.width = tensor, tensor.element_size()
        self.parts: list[Part] = []

    @property
    def names(self) -> list[str]:
        return [part.name for part in self.parts]

    def region(self) -> Region:
        return region_of(self.tensor)

    def values(self) -> Tensor:
        return local(self.tensor)

    def gradient(self) -> Tensor | None:
        return reduced_gradient(self.tensor)

    def gradient_squares(self) -> float:
        """It is asked after any backward pass, and is 0 where the gradient cannot be read then."""
        return sums[1] if (gradient := self.gradient()) is not None and (sums := sums_of(gradient)) else 0

    def set_values(self, values: Tensor) -> None:
        local(self.tensor).copy_(values)

    def set_gradient(self, values: Tensor) -> None:
        """Only the one-process run calls it, so this rank's part is the whole gradient."""
        gradient = self.tensor.grad
        if gradient is not None and gradient.is_sparse:
            self.tensor.grad = values.to(gradient.device).to_sparse(gradient.sparse_dim())
        elif gradient is not None:
            local(gradient).copy_(values)

    def filled(self, values: Tensor, source: StepReader, kind: str) -> Tensor:
        """A copy of `values`, with each part taken from the source's tensor of its name, where there is one."""
        result = values.clone(memory_format=torch.contiguous_format)
        # Of a tied weight's names, the first counts.
        for part in reversed(self.parts):
            if (whole := assemble(source.pieces(kind, part.name), part.region.shape)) is not None:
                part.cut(result).copy_(whole[part.region.slices].reshape(-1)[part.region.begin : part.region.end])
        return result
