"""A script's tensors, with the parts of the model's parameters that they hold."""

import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from isograd.pieces import Region, local, reduced_gradient


@dataclass(frozen=True)
class Place:
    name: str
    region: Region
    start: int = 0  # In the holder's flattened values.

    def cut(self, values: Tensor) -> Tensor:
        return values.reshape(-1)[self.start : self.start + self.region.end - self.region.begin]


class Holder:
    def __init__(self, tensor: Tensor, places: list[Place]) -> None:
        self.tensor = tensor
        self.places = places

    def values(self) -> Tensor:
        return local(self.tensor)

    def gradient(self) -> Tensor | None:
        return reduced_gradient(self.tensor)

    def set_values(self, values: Tensor) -> None:
        local(self.tensor).copy_(values)

    def set_gradient(self, values: Tensor) -> None:
        """In the one-process run, where this rank's part is all of it."""
        gradient = self.tensor.grad
        if gradient is not None and gradient.is_sparse:
            self.tensor.grad = values.to(gradient.device).to_sparse(gradient.sparse_dim())
        elif gradient is not None:
            local(gradient).copy_(values)

    def pieces(self, values: Tensor) -> Iterator[tuple[str, Region, Tensor]]:
        return ((place.name, place.region, place.cut(values)) for place in self.places)

    def filled(self, values: Tensor, whole: Callable[[str, tuple[int, ...]], Tensor | None]) -> Tensor:
        """A copy of `values`, with each place taken from the whole tensor of its name, where there is one."""
        result = values.clone(memory_format=torch.contiguous_format)
        # Of a tied weight's names, the first counts.
        for place in reversed(self.places):
            if (source := whole(place.name, place.region.shape)) is not None:
                place.cut(result).copy_(place.region.values_of(source))
        return result


class DeepSpeedHolder(Holder):
    """DeepSpeed keeps master weights and gradients in flat shards, and has calls that gather and set them."""

    def __init__(self, tensor: Tensor, places: list[Place]) -> None:
        super().__init__(tensor, places)
        self._deepspeed = importlib.import_module("deepspeed")

    def values(self) -> Tensor:
        master = self._deepspeed.utils.safe_get_full_fp32_param(self.tensor) if self.tensor.requires_grad else None
        if master is not None:
            return local(master)
        with self._deepspeed.zero.GatheredParameters([self.tensor]):
            return self.tensor.data.clone()

    def gradient(self) -> Tensor | None:
        gradient = self._deepspeed.utils.safe_get_full_grad(self.tensor) if self.tensor.requires_grad else None
        return None if gradient is None else local(gradient)

    def set_values(self, values: Tensor) -> None:
        with self._deepspeed.zero.GatheredParameters([self.tensor], modifier_rank=0):
            self.tensor.data.copy_(values)
        if self.tensor.requires_grad:
            self._deepspeed.utils.safe_set_full_fp32_param(self.tensor, values)

    def set_gradient(self, values: Tensor) -> None:
        self._deepspeed.utils.safe_set_full_grad(self.tensor, values)
