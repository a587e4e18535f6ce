"""One call of a model: the samples that it got, what its modules gave, and what backward brought to its output."""

import dataclasses
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from isograd.pytorch.collectives import not_compiled
from isograd.pytorch.tensors import local, memory_of
from isograd.record.fp64 import row_norms, square_sum
from isograd.trace.files import Json


def tensors_in(value: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from tensors_in(item, f"{name}[{key!r}]")
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from tensors_in(item, f"{name}[{index}]")
    elif dataclasses.is_dataclass(value) and hasattr(value, "__dict__"):
        yield from tensors_in(vars(value), name)


def plain(tensor: Tensor) -> Tensor | None:
    """Its values, if this rank has them all as ordinary memory."""
    if isinstance(tensor, DTensor) and not all(placement.is_replicate() for placement in tensor.placements):
        return None
    special = tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested
    if special or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return None
    values = local(tensor.wait() if hasattr(tensor, "wait") else tensor)
    return values if type(values) is Tensor else None


def _attention_mask(given: Any) -> Tensor | None:
    return next((plain(tensor) for name, tensor in tensors_in(given) if name.endswith("['attention_mask']")), None)


def pads_left(batch: Any) -> bool:
    mask = _attention_mask(batch)
    return mask is not None and mask.dim() == 2 and not bool(mask[:, 0].all())


def paste(target: Tensor, source: Tensor, left: bool) -> None:
    """Where one is padded further than the other, on the left or else on the right, only what both have."""
    sizes = [min(pair) for pair in zip(target.shape, source.shape, strict=True)]
    common = tuple(slice(-size, None) if left else slice(size) for size in sizes)
    target[common] = source[common].to(target)


def sums_of(tensor: Tensor) -> tuple[int, float] | None:
    """Its number of elements, and the sum of their squares."""
    # Selective checkpointing counts the operations of forward, and must not see these.
    values = plain(tensor) if tensor.is_floating_point() else None
    with torch._C._DisableTorchDispatch():
        return None if values is None else (values.numel(), square_sum(values))


def digest(data: bytes) -> int:
    # A batch is often padded with zeros to its longest sample, whose length differs between ranks.
    return int.from_bytes(hashlib.blake2b(data.rstrip(b"\0"), digest_size=6).digest(), "little")


def _digests(values: Tensor) -> list[int]:
    data = bytes(memory_of(values))
    size = len(data) // len(values)
    return [digest(data[start : start + size]) for start in range(0, len(data), size)]


def _views(values: Tensor, mask: Tensor | None) -> list[list[int]]:
    if mask is not None and mask.shape == values.shape[:2]:
        return [[digest(bytes(memory_of(row[kept.bool()]))) for row, kept in zip(values, mask, strict=True)]]
    return [_digests(values), _digests(values.transpose(0, 1))] if values.dim() > 1 else [_digests(values)]


class Pass:
    def __init__(self, factors: dict[int, float] | None) -> None:
        self.factors = factors  # For a run that weighs the samples otherwise. One that is not named has 0.
        self.arguments: Any = ()  # That the model is to get.
        self.gives_loss = False
        self.inputs: list[Json] = []
        self.derived = self.used = self.discarded = False
        self.weights: list[float] = []
        self.outputs: dict[nn.Module, tuple[int, float]] = {}
        self._latest: Tensor | None = None

    @property
    def samples(self) -> list[int]:
        return self.inputs[0]["views"][0] if self.inputs else []

    def take_inputs(self, given: Any, label: str) -> None:
        named = list(tensors_in(given, label))
        mask = _attention_mask(given)
        for name, tensor in named:
            values = local(tensor) if isinstance(tensor, DTensor) else plain(tensor)
            if values is None or values.dim() == 0 or values.numel() == 0:
                continue
            self.derived = self.derived if self.inputs else tensor.requires_grad
            if not self.inputs or not tensor.requires_grad:
                self.inputs.append({"name": name, "views": _views(values, mask)})

    def take_output(self, module: nn.Module, output: Tensor) -> None:
        if (sums := sums_of(output)) is not None:
            before = self.outputs.get(module, (0, 0.0))
            self.outputs[module] = before[0] + sums[0], before[1] + sums[1]
        if output.requires_grad and output.dim() > 1:
            self._latest = output

    def follow(self, result: Any) -> None:
        """Has backward report to this pass, if it comes through the model's result."""
        outputs = [tensor for _, tensor in tensors_in(result) if tensor.grad_fn is not None]
        self.gives_loss = any(output.numel() == 1 for output in outputs)
        for output in outputs:
            output.register_hook(self._mark_used)
        # A loss that the model gives comes from its last inner output, of which a wrapper may return only a copy.
        latest = [] if self._latest is None else [self._latest]
        for output in latest + outputs if self.gives_loss else outputs + latest:
            if output.dim() > 0 and self.samples and len(output) % len(self.samples) == 0:
                output.register_hook(self._weigh)
                break
        self._latest = None

    @not_compiled
    def _mark_used(self, _: Tensor | None) -> None:
        self.used = True

    @not_compiled
    def _weigh(self, gradient: Tensor | None) -> Tensor | None:
        if gradient is None or (values := plain(gradient)) is None:
            return None
        rows = values.reshape(len(self.samples), -1)
        self.weights = row_norms(rows)
        if self.factors is None or isinstance(gradient, DTensor):
            return None
        factors = torch.tensor([self.factors.get(sample, 0) for sample in self.samples], dtype=torch.float64)
        wide = torch.promote_types(rows.dtype, torch.float32)
        return (rows * factors.to(rows.device, wide).unsqueeze(1)).to(rows.dtype).view(gradient.shape)

    def json(self) -> Json:
        return {"inputs": self.inputs, "derived": self.derived, "discarded": self.discarded, "weights": self.weights}
