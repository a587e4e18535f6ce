"""A checked step's parameters and gradients, from each rank's own contributions to what the optimizer gets."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from isograd.audit.sums import SIGNS, sums_of_part
from isograd.pytorch.collectives import not_compiled
from isograd.pytorch.tensors import local, region_of
from isograd.record.adapter import parameters_of
from isograd.record.holders import Holder, Part
from isograd.record.models import Models
from isograd.trace.files import Json


def distinct(parts: list[Part]) -> Iterable[Part]:
    """Those with elements. Of a tied weight's names, the first."""
    return {part.start: part for part in reversed(parts) if part.region.begin < part.region.end}.values()


def describe(part: Part) -> Json:
    region = part.region
    place = "" if region.end - region.begin == math.prod(region.shape) else f"{region.offset}{region.begin}"
    return {"name": part.name, "part": place, "elements": region.end - region.begin, "whole": math.prod(region.shape)}


def _norm_of(tensor: Tensor) -> float | None:
    gradient = tensor.grad
    return None if gradient is None or gradient.is_sparse else float(torch.linalg.vector_norm(local(gradient).float()))


@dataclass
class _Source:
    entry: Json
    total: Tensor  # Its last element is the sum of the contributions' norms.
    last: Tensor
    last_pass: int
    count: int = 1


class Gradients:
    def __init__(self, models: Models, own_work: Callable[[], Any], with_frozen: bool) -> None:
        self._models, self._own_work, self._with_frozen = models, own_work, with_frozen
        self._pieces: dict[Holder, list[tuple[Part, Json]]] = {}
        self._sources: dict[str, _Source] = {}
        self._hooks: dict[int, Any] = {}
        self._unfollowed: set[str] = set()
        self._probes: dict[int, tuple[Tensor, float, list[Tensor]]] = {}  # Of each optimizer, after a backward pass.
        self.dropped: dict[int, int] = {}  # By optimizer: how many backward passes its gradients have lost.
        self.passes = 0
        self.faded: float | None = None
        self._is_in_pass = False

    def _entries(self, holder: Holder) -> list[tuple[Part, Json]]:
        if holder not in self._pieces:
            self._pieces[holder] = [(part, describe(part)) for part in distinct(holder.parts)]
        return self._pieces[holder]

    def _note(self, holder: Holder, key: str, values: Tensor | None) -> Iterator[tuple[Tensor, Json]]:
        if values is None or values.numel() != holder.values().numel():
            return
        flat = values.reshape(-1)
        for part, entry in self._entries(holder):
            entry[key] = sums_of_part(own := part.cut(flat), part.region)
            yield own, entry

    def note_gradients(self, key: str, holders: Iterable[Holder], **more: Any) -> None:
        for holder in holders:
            for values, entry in self._note(holder, key, holder.own_gradient()):
                entry |= more | {"gradient_eps": torch.finfo(values.dtype).eps}
                if key == "given" and values.is_cpu:
                    # PyTorch's own norm is inexact there, and the clipping factor with it.
                    entry["rough_norm"] = torch.linalg.vector_norm(values)

    def note(self, holder: Holder, **facts: Any) -> None:
        for _, entry in self._entries(holder):
            entry |= facts

    def note_parameters(self) -> None:
        models = self._models
        # Megatron's own is no nn.Embedding.
        embeddings = {path for module, path in models.paths.items() if hasattr(module, "num_embeddings")}
        for holder in [*models.holders.values(), *models.shards.values()]:
            is_shard = id(holder.tensor) in models.shards
            is_frozen = not (is_shard or holder.tensor.requires_grad)
            if self._with_frozen or not is_frozen:
                for values, entry in self._note(holder, "parameter", holder.values()):
                    entry["is_constant"] = values[0] == values[len(values) // 2 :: len(values) // 8 + 1].max()
                    flags = {"is_shard": is_shard, "is_frozen": is_frozen}
                    flags["is_embedding"] = entry["name"].rpartition(".")[0] in embeddings
                    entry |= {key: True for key, flag in flags.items() if flag}

    @not_compiled
    def _take(self, parts: list[Part], gradient: Tensor | None) -> None:
        with self._own_work():
            # What autograd.grad returns may reach the optimizer in any form, or not at all.
            if gradient is not None and (gradient.is_sparse or not self._is_in_pass):
                self._unfollowed.update(part.name for part in parts)
            elif gradient is not None:
                flat = local(gradient).reshape(-1)
                for part in distinct(parts):
                    region = region_of(gradient) if isinstance(gradient, DTensor) else part.region
                    self._add(part._replace(region=region), flat)

    def _add(self, part: Part, flat: Tensor) -> None:
        sums = sums_of_part(part.cut(flat), part.region)
        sums[SIGNS].sqrt_()
        if (source := self._sources.get(part.name)) is None:
            entry = describe(part) | {"eps": torch.finfo(flat.dtype).eps}
            self._sources[part.name] = _Source(entry, sums, sums, self.passes)
            return
        source.last = source.last + sums if source.last_pass == self.passes else sums
        source.total, source.last_pass, source.count = source.total + sums, self.passes, source.count + 1

    def follow(self) -> None:
        for tensor, parts in self._models.sources():
            if tensor.requires_grad and tensor.is_leaf and id(tensor) not in self._hooks:
                self._hooks[id(tensor)] = tensor.register_hook(partial(self._take, parts))

    def leave(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()

    def _optimized(self) -> Iterator[tuple[int, list[Tensor]]]:
        for optimizer in filter(None, (reference() for reference in self._models.optimizers)):
            yield id(optimizer), [t for t in parameters_of(optimizer.param_groups) if id(t) in self._models.holders]

    def _names(self, tensors: list[Tensor]) -> list[str]:
        return [name for holder in self._models.holders_of(tensors) for name in holder.names]

    def unfollow(self, tensors: list[Tensor]) -> None:
        """Their gradients cannot be traced back to the ranks' own."""
        self._unfollowed.update(self._names(tensors))

    def _probe(self) -> None:
        """Finds a small gradient of each optimizer that is not zero. It stands for all the others."""
        self._probes = {}
        for key, tensors in self._optimized():
            present = sorted((t for t in tensors if t.grad is not None), key=lambda tensor: local(tensor).numel())
            found = ((tensor, norm) for tensor in present[:: len(present) // 4 + 1] if (norm := _norm_of(tensor)))
            if (probe := next(found, None)) is not None:
                self._probes[key] = (*probe, tensors)

    def carried(self) -> dict[int, str]:
        """Before the first pass: by optimizer, a tensor that still has a gradient of earlier steps."""
        self._probe()
        for _, _, tensors in self._probes.values():
            self.unfollow(tensors)
        carried, self._probes = {key: self._names([probe[0]])[0] for key, probe in self._probes.items()}, {}
        return carried

    def has_source(self, name: str) -> bool:
        return name in self._sources

    def before_backward(self) -> None:
        self.follow()
        for key, (tensor, before, tensors) in self._probes.items():
            if not (norm := _norm_of(tensor)):
                self.dropped[key] = self.passes
                for name in self._names(tensors):
                    self._sources.pop(name, None)
            elif norm < before / 1.5:
                self.faded = before / norm
        self.passes += 1
        self._is_in_pass = True

    def after_backward(self, may_be_last: bool) -> None:
        self._is_in_pass = False
        self._probe()
        if may_be_last:
            self.note_gradients("reduced", self._models.holders.values(), reduced_after=self.passes)

    def json(self) -> Json:
        pieces = [entry for entries in self._pieces.values() for _, entry in entries]
        for entry in pieces:
            if entry.pop("reduced_after", None) != self.passes:
                entry.pop("reduced", None)
            entry |= {"is_unfollowed": True} if entry["name"] in self._unfollowed else {}
        sources = [
            s.entry | {"sums": s.total, "count": s.count} | ({"last": s.last} if s.last_pass == self.passes > 1 else {})
            for s in self._sources.values()
        ]
        return {"pieces": pieces, "sources": sources, "backward_calls": self.passes, "faded": self.faded}
