"""Replays a DataLoader's batches. The ranks' samples are joined by the script's own collate function."""

import pickle
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader, _utils, dataloader

from isograd.record.adapter import Function, patch
from isograd.record.passes import pads_left, paste, tensors_in
from isograd.record.tape import Share, Tape, TapeWriter, call_site, pack, share_of
from isograd.runtime.attach import when_imported

_END = "end"


@dataclass
class Collated:
    """A batch on its way from a worker, with the samples that it was made of."""

    batch: Any
    samples: bytes | None

    def pin_memory(self) -> "Collated":
        return Collated(_utils.pin_memory.pin_memory(self.batch), self.samples)


class Collate(NamedTuple):
    real: Function

    def __call__(self, samples: Any) -> Collated:
        # First, since a collate function may change its samples.
        packed = pack(samples)
        return Collated(self.real(samples), packed)


def _are_equal(a: Any, b: Any) -> bool:
    ours, theirs = dict(tensors_in(a)), dict(tensors_in(b))
    return ours.keys() == theirs.keys() and all(
        tensor.layout != torch.strided or torch.equal(tensor.cpu(), theirs[name].cpu()) for name, tensor in ours.items()
    )


def patch_loaders(name: str, replacement: Function) -> None:
    """Replaces a method of DataLoader, and of torchdata's, which does not call that one."""
    patch(DataLoader, name, replacement)
    when_imported("torchdata.stateful_dataloader", lambda module: patch(module.StatefulDataLoader, name, replacement))


class Loaders:
    """Knows a loader's iterator by where the script made it, and by how many it has made there."""

    def __init__(self) -> None:
        self.is_loading = False
        self._made: Counter[str] = Counter()

    def install(self) -> None:
        patch_loaders("_get_iterator", self._get_iterator)
        patch(dataloader._BaseDataLoaderIter, "__next__", self._next)

    @contextmanager
    def _loading(self) -> Iterator[None]:
        was, self.is_loading = self.is_loading, True
        try:
            yield
        finally:
            self.is_loading = was

    def _get_iterator(self, real: Function, loader: Any) -> Any:
        # A loader inside another's data set is replayed with that one.
        if self.is_loading or torch.utils.data.get_worker_info() is not None:
            return real(loader)
        site, collate = call_site(), loader.collate_fn
        self._made[site] += 1
        loader.collate_fn = Collate(collate)
        try:
            with self._loading():
                iterator = real(loader)
        finally:
            loader.collate_fn = collate
        iterator._isograd = ("loader", site, self._made[site]), collate
        return iterator

    def _next(self, real: Function, iterator: Any) -> Any:
        if not hasattr(iterator, "_isograd"):
            return real(iterator)
        with self._loading():
            return self.take(iterator, lambda: real(iterator), *iterator._isograd)

    def take(self, iterator: Any, fetch: Callable[[], Collated], key: Any, collate: Function) -> Any:
        raise NotImplementedError


class RecordedLoaders(Loaders):
    def __init__(self, tape: TapeWriter) -> None:
        super().__init__()
        self._tape = tape

    def take(self, iterator: Any, fetch: Callable[[], Collated], key: Any, collate: Function) -> Any:
        try:
            collated = fetch()
        except StopIteration:
            self._tape.add(key, _END, is_needed=True)
            raise
        self._tape.add(key, collated)
        return collated.batch


def _is_same(a: Collated, b: Collated) -> bool:
    return _are_equal(a.batch, b.batch) if any(tensors_in(a.batch)) else a.samples == b.samples


def readers_of(tape: Tape, key: Any) -> dict[int, int]:
    """For each rank that has this loader, the first that reads the same batches, as ranks that split a model do."""
    firsts = {rank: first for rank in tape.ranks(key) if isinstance(first := tape.get(key, rank), Collated)}
    return {
        rank: next(other for other in firsts if other == rank or _is_same(firsts[other], own))
        for rank, own in firsts.items()
    }


class ReplayedLoaders(Loaders):
    def __init__(self, tape: Tape, share: Share, in_turns: bool, on_change: Callable[[], None]) -> None:
        super().__init__()
        self._tape, self._share, self._in_turns, self._on_change = tape, share, in_turns, on_change
        self._taken: Counter[Any] = Counter()
        self._readers: dict[Any, list[int]] = {}
        self.replayed = False
        self.grown = False  # A batch is larger than the script would have made it.

    def _readers_of(self, key: Any) -> list[int]:
        if key not in self._readers:
            readers = sorted(set(readers_of(self._tape, key).values()))
            self._readers[key] = self._share.of(readers)
        return self._readers[key]

    def take(self, iterator: Any, fetch: Callable[[], Collated], key: Any, collate: Function) -> Any:
        readers = self._readers_of(key)
        parts = [self._tape.get(key, *place) for place in share_of(self._taken[key], readers, self._in_turns)]
        self._taken[key] += 1
        if parts and all(isinstance(part, str) for part in parts):
            self._taken[key] += (len(readers) - 1) * self._in_turns
            raise StopIteration
        own = fetch()
        parts = [part for part in parts if not isinstance(part, str)]
        if not parts or not all(part is not None and part.samples for part in [*parts, own]):
            return own.batch
        samples = [pickle.loads(part.samples) for part in [own, *parts]]
        own_count, *counts = (len(some) if iterator._auto_collation else 1 for some in samples)
        # Ranks that all read one part of the script's global batch leave the rest out, which must show.
        if len(readers) * self._share.parts == 1 and own_count > counts[0] and iterator._num_yielded == 1:
            self._readers[key] = []
            return own.batch
        if not self.replayed:
            self._on_change()
        self.replayed = True
        self.grown |= sum(counts) > own_count
        if len(parts) == 1:
            return parts[0].batch
        if not iterator._auto_collation:
            return tree_map(
                lambda *all_: torch.cat(all_) if isinstance(all_[0], Tensor) else all_[0], *(p.batch for p in parts)
            )
        joined = collate([sample for some in samples[1:] for sample in some])
        if not all(_are_equal(collate(pickle.loads(part.samples)), part.batch) for part in parts):
            self._copy_rows(joined, [part.batch for part in parts])
        return joined

    @staticmethod
    def _copy_rows(joined: Any, batches: list[Any]) -> None:
        """For a collate function that draws, as masking does. Its padding stays, and the ranks' rows do the rest."""
        left = pads_left(joined)
        for name, whole in tensors_in(joined):
            pieces = [dict(tensors_in(batch)).get(name) for batch in batches]
            found = [piece for piece in pieces if piece is not None and piece.dim() == whole.dim() > 0]
            if len(found) == len(pieces) and sum(map(len, found)) == len(whole):
                for rows, piece in zip(whole.split([len(piece) for piece in found]), found, strict=True):
                    paste(rows, piece, left)
