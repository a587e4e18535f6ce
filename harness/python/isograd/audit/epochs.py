"""Follows the data loaders: the time spent in them, their epochs, and each epoch's order."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler, dataloader

from isograd.record.adapter import Function, patch
from isograd.record.loaders import patch_loaders
from isograd.record.passes import digest
from isograd.record.tape import call_site

_TELLING_INDICES = 32


@dataclass
class Epoch:
    loader: str  # Where the script starts it.
    shuffles: bool
    has_ended: bool = False
    indices: list[Any] = field(default_factory=list)  # The first.
    batches: int = 0
    steps: int = 0  # That came after one of its batches.
    first_batch: int = 0  # How many it had given before the first of those.
    is_pending: bool = False  # It has given a batch since the last step.


def _shuffles(loader: Any) -> bool:
    samplers = [loader.sampler, loader.batch_sampler]
    for _ in range(3):
        samplers += [getattr(sampler, name, None) for sampler in samplers for name in ("sampler", "batch_sampler")]
    drawn = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)
    return any(isinstance(sampler, drawn) or getattr(sampler, "shuffle", None) is True for sampler in samplers)


class Epochs:
    def __init__(self, auditor: Any) -> None:
        self._auditor = auditor
        self.is_loading = False
        self._starting: Epoch | None = None
        self._fed: list[Epoch] = []
        self.latest: Epoch | None = None  # That training has had batches of.
        patch_loaders("__iter__", self._iterate)
        patch(dataloader._BaseDataLoaderIter, "__next__", self._next)
        patch(dataloader._BaseDataLoaderIter, "_next_index", self._next_index)

    def _iterate(self, real: Function, loader: Any) -> Any:
        if self._auditor.finished or self.is_loading:
            return real(loader)
        with self._auditor.guarded():
            is_sized = not isinstance(loader.dataset, torch.utils.data.IterableDataset)
            self._starting = Epoch(call_site(), is_sized and _shuffles(loader))
            self._auditor.note_event("epoch")
        try:
            with self._auditor.costs.loading():
                iterator = real(loader)
            if isinstance(iterator, dataloader._BaseDataLoaderIter):
                vars(iterator)["_isograd_epoch"] = self._starting
            return iterator
        finally:
            self._starting = None

    def _next_index(self, real: Function, iterator: Any) -> Any:
        index = real(iterator)
        # Workers ask for their first before the iterator is made.
        epoch = self._starting or getattr(iterator, "_isograd_epoch", None)
        if epoch is not None and epoch.shuffles and len(epoch.indices) < _TELLING_INDICES:
            epoch.indices += index[:_TELLING_INDICES] if isinstance(index, list) else [index]
        return index

    def _next(self, real: Function, iterator: Any) -> Any:
        epoch = getattr(iterator, "_isograd_epoch", None)
        if epoch is None or self._auditor.finished or self.is_loading:
            return real(iterator)
        self.is_loading = True
        try:
            with self._auditor.costs.loading():
                batch = real(iterator)
        except StopIteration:
            epoch.has_ended = True
            raise
        finally:
            self.is_loading = False
        with self._auditor.guarded():
            epoch.batches += 1
            if not epoch.is_pending:
                epoch.is_pending = True
                self._fed = [*self._fed[-7:], epoch]
            self._auditor.note_batch(batch)
        return batch

    def end_step(self) -> list[dict[str, Any]]:
        """The epochs that have just shown themselves to be training's, and not an evaluation's."""
        found = []
        for epoch in self._fed:
            epoch.is_pending, epoch.steps = False, epoch.steps + 1
            epoch.first_batch = epoch.first_batch or epoch.batches
            self.latest = epoch if epoch.steps > 1 else self.latest
            if epoch.steps == 3:
                order = [str(index) for index in epoch.indices[:_TELLING_INDICES]]
                is_telling = epoch.shuffles and len(set(order)) >= 10
                # A script that resumes may fetch batches only to pass them over.
                passed = epoch.first_batch - (epoch.batches - epoch.first_batch) // 2
                found.append({"loader": epoch.loader, "passed": passed})
                found[-1] |= {"order": digest(" ".join(order).encode())} if is_telling else {}
        self._fed = []
        return found
