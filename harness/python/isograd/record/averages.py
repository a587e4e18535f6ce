"""Moving averages of the trained parameters: finds them, and measures how each step moves them."""

import gc
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from isograd.pytorch.tensors import local, spec_of
from isograd.record.models import Models
from isograd.trace.files import Json

_SAMPLE = 4096  # Elements of each tensor.


def _sample(tensor: Tensor) -> Tensor:
    return local(tensor).reshape(-1)[:_SAMPLE].to("cpu", torch.float64, copy=True)


def _twins(modules: list[nn.Module], trained: set[int]) -> Iterator[tuple[str, list[Tensor], list[Tensor]]]:
    """Untrained modules whose parameters have the shapes of a module with most of the trained ones."""
    lists: dict[nn.Module, list[Tensor]] = {module: list(module.parameters()) for module in modules}
    counts = {module: sum(id(p) in trained for p in own) for module, own in lists.items()}
    shapes = {m: tuple(p.shape for p in own if not nn.parameter.is_lazy(p)) for m, own in lists.items()}
    leaders = {shapes[module]: lists[module] for module in modules if 2 * counts[module] > len(trained)}
    for module in modules:
        if counts[module] == 0 and shapes[module] in leaders:
            yield type(module).__name__, lists[module], leaders[shapes[module]]


class Averages:
    def __init__(self, models: Models) -> None:
        self._models = models
        self._found: dict[int, tuple[str, list[tuple[Tensor, Tensor]]]] = {}  # Each follower with its leader.
        self._before: dict[int, list[Tensor]] = {}

    def discover(self) -> None:
        everything, optimized = gc.get_objects(), self._models.optimized()
        modules = [m for m in everything if issubclass(type(m), nn.Module) and hasattr(m, "_modules")]
        trained = {id(p) for p in optimized if p.requires_grad}
        lists = [found for adapter in self._models.adapters for found in adapter.averages(everything)]
        for name, followers, leaders in [*_twins(modules, trained), *((n, own, optimized) for n, own in lists)]:
            pairs = [(a, b) for a, b in zip(followers, leaders, strict=False) if id(b) in trained and not a.is_meta]
            if pairs and all(local(a).shape == local(b).shape for a, b in pairs):
                self._found.setdefault(id(followers[0]), (name, pairs))

    def begin_step(self) -> None:
        self._before = {key: [_sample(a) for a, _ in pairs] for key, (_, pairs) in self._found.items()}

    def unused(self, called: set[nn.Module]) -> list[str]:
        """The models' parameters that are averages, and that no forward pass has read."""
        read = {id(p) for module in called for p in module.parameters(recurse=False)}
        followers = (a for _, pairs in self._found.values() for a, _ in pairs if id(a) not in read)
        return [name for holder in self._models.holders_of(followers) for name in holder.names]

    def json(self) -> list[Json]:
        """Sums from which the judge can tell whether each has gone one share of the way to the new parameters."""
        entries = []
        for key, before in self._before.items():
            name, pairs = self._found[key]
            old = torch.cat(before)
            move, way = (torch.cat([_sample(pair[side]) for pair in pairs]) - old for side in (0, 1))
            sums = {"moved": move.dot(move), "along": move.dot(way), "way": way.dot(way), "size": old.dot(old)}
            facts = {"eps": torch.finfo(pairs[0][0].dtype).eps, "is_shard": spec_of(pairs[0][0]) is not None}
            entries.append({"name": name, **facts, **{label: float(value) for label, value in sums.items()}})
        return sorted(entries, key=lambda entry: str(entry["name"]))
