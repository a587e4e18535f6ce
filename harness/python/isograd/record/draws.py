"""Sees PyTorch's random draws in the dispatcher, where rand, randn, randint and dropout all end in a few operators."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from isograd.pytorch.collectives import not_compiled
from isograd.pytorch.tensors import memory_of
from isograd.record.adapter import in_backward
from isograd.record.passes import digest, paste
from isograd.record.tape import Tape, TapeWriter, call_site, share_of
from isograd.trace.files import Json

_OPERATORS = (
    *("bernoulli_.float", "bernoulli_.Tensor", "uniform_", "normal_", "random_", "random_.from", "random_.to"),
    *("exponential_", "cauchy_", "log_normal_", "geometric_"),
)
# Equal draws of fewer elements can be chance.
_TELLING = 8
# Gets the draw to make, and its operator's name.
OnDraw = Callable[[Callable[[], Tensor], str], Tensor]


class Origin(NamedTuple):
    """Where a sample was in the parallel run."""

    rank: int
    number: int  # Of the pass.
    row: int
    rows: int


class Place(NamedTuple):
    """Where in a pass a draw is made."""

    number: int
    module: str
    origins: list[Origin] | None = None  # Of one process's samples, if they are known.
    pads_left: bool = False


def _digest(values: Tensor) -> int:
    return digest(bytes(memory_of(values)))


def see_draws(operators: Iterable[str], on_draw: OnDraw) -> Any:
    """It lasts as long as the library that is returned."""
    library = torch.library.Library("aten", "IMPL")
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    @not_compiled
    def kernel(name: str, real: Any, keys: Any, /, *arguments: Any, **options: Any) -> Tensor:
        return on_draw(partial(real.redispatch, keys & below, *arguments, **options), name)

    for name in operators:
        operator, _, overload = name.partition(".")
        real = getattr(getattr(torch.ops.aten, operator), overload or "default")
        library.impl(name, partial(kernel, operator, real), "BackendSelect", with_keyset=True)
    return library


class Draws:
    def __init__(self) -> None:
        self.masks = False  # The model draws.
        self._counts: Counter[Hashable] = Counter()

    def install(self, on_draw: OnDraw) -> None:
        self._library = see_draws(_OPERATORS, on_draw)
        self._library.impl("native_dropout", _dropout, "BackendSelect")

    def _numbered(self, *key: Hashable) -> tuple[Hashable, int]:
        self._counts[key] += 1
        return key, self._counts[key] - 1

    def take(self, values: Tensor, operator: str, place: Place | None) -> bool:
        """Whether both runs have the same values now."""
        if in_backward():
            # Only recomputation has gradients enabled there.
            return not torch.is_grad_enabled() or self.again(values)
        if place is None:
            return self.outside(values, *self._numbered("draw", call_site(), operator))
        self.masks = True
        return self.inside(values, place, self._numbered(place.number, place.module, operator)[1], operator)

    def outside(self, values: Tensor, key: Any, number: int) -> bool:
        raise NotImplementedError

    def inside(self, values: Tensor, place: Place, number: int, operator: str) -> bool:
        raise NotImplementedError

    def again(self, values: Tensor) -> bool:
        raise NotImplementedError

    def close_step(self) -> Json:
        """What the manifest says of them."""
        raise NotImplementedError


def _dropout(values: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """A GPU's fused kernel draws inside, where no operator shows it."""
    if train is False:
        return values.clone(), torch.ones_like(values, dtype=torch.bool)
    kept = torch.empty_like(values, dtype=torch.bool).bernoulli_(1 - p)
    return values * kept * (0 if p == 1 else 1 / (1 - p)), kept


class RecordedDraws(Draws):
    def __init__(self, tape: TapeWriter) -> None:
        super().__init__()
        self._tape = tape
        self._forward: dict[torch.Size, dict[int, str]] = defaultdict(dict)  # The modules that drew, by digest.
        self._redrawn: str | None = None

    def outside(self, values: Tensor, key: Any, number: int) -> bool:
        self._tape.add(key, values.cpu())
        return True

    def inside(self, values: Tensor, place: Place, number: int, operator: str) -> bool:
        self._forward[values.shape][_digest(values)] = place.module
        kept = values.bool() if operator == "bernoulli_" else values
        if not self._tape.is_brief:
            self._tape.add(("mask", place.number, place.module, operator), kept.cpu())
        return True

    def again(self, values: Tensor) -> bool:
        if (known := self._forward.get(values.shape)) and _digest(values) not in known:
            self._redrawn = self._redrawn or list(known.values())[-1]
        return True

    def close_step(self) -> Json:
        self._forward.clear()
        return {"redrawn": self._redrawn}


class ReplayedDraws(Draws):
    def __init__(self, tape: Tape, feeders: list[int], in_turns: bool) -> None:
        super().__init__()
        self._tape, self._feeders, self._in_turns = tape, feeders, in_turns
        self._replaced: dict[int, Tensor] = {}  # By the digest of this run's own draw.
        self._shared_noise: str | None = None
        self._shared_masks: str | None = None

    @staticmethod
    def _are_shared(parts: list[Tensor]) -> bool:
        first = parts[0]
        varies = first.numel() >= _TELLING * (1 if first.is_floating_point() else 8) and first.min() != first.max()
        return len(parts) > 1 and bool(varies) and all(torch.equal(first, part) for part in parts[1:])

    def outside(self, values: Tensor, key: Any, number: int) -> bool:
        ranks = [rank for rank in self._feeders if rank in self._tape.ranks(key)]
        firsts = [self._tape.get(key, rank) for rank in ranks]
        if not ranks:
            return False
        are_equal = all(torch.equal(firsts[0], first) for first in firsts[1:])
        # A draw that all ranks make alike may be for the global batch, and then one process makes it as each did.
        parts = [self._tape.get(key, *place) for place in share_of(number, ranks, self._in_turns and not are_equal)]
        if any(part is None for part in parts):
            if self._in_turns and number >= 1.5 * self._tape.count(key, ranks[0]) > 3 and self._are_shared(firsts):
                self._shared_noise = key[1]
            return False
        if parts[0].shape == values.shape and all(torch.equal(parts[0], part) for part in parts[1:]):
            values.copy_(parts[0])
            return True
        for dim in range(values.dim()):
            others = {(*part.shape[:dim], *part.shape[dim + 1 :]) for part in parts}
            if (
                others == {(*values.shape[:dim], *values.shape[dim + 1 :])}
                and sum(p.shape[dim] for p in parts) == values.shape[dim]
            ):
                values.copy_(torch.cat(parts, dim))
                if self._are_shared(parts):
                    self._shared_noise = key[1]
                return True
        return False

    def inside(self, values: Tensor, place: Place, number: int, operator: str) -> bool:
        origins = place.origins or []
        rows = {(origin.rank, origin.number): origin.rows for origin in origins}
        parts = {at: self._tape.get(("mask", at[1], place.module, operator), at[0], number) for at in rows}
        if not parts or any(part is None or part.dim() != values.dim() for part in parts.values()):
            return False
        own, first = _digest(values), next(iter(parts.values()))

        def counts_samples(dim: int) -> bool:
            each, rest = divmod(values.shape[dim], len(origins))
            return rest == 0 and all(part.shape[dim] == each * rows[at] for at, part in parts.items())

        if (dim := next(filter(counts_samples, range(values.dim())), None)) is not None:
            each = values.shape[dim] // len(origins)
            for row, origin in enumerate(origins):
                source = parts[origin.rank, origin.number].narrow(dim, origin.row * each, each)
                paste(values.narrow(dim, row * each, each), source, place.pads_left)
            if self._are_shared(list({at[0]: part for at, part in reversed(parts.items())}.values())):
                self._shared_masks = self._shared_masks or place.module
        elif all(part.shape == values.shape and torch.equal(part, first) for part in parts.values()):
            values.copy_(first)
        else:
            return False
        self._replaced[own] = values.clone()
        return True

    def again(self, values: Tensor) -> bool:
        if (replaced := self._replaced.get(_digest(values))) is not None:
            values.copy_(replaced)
        return True

    def close_step(self) -> Json:
        self._replaced.clear()
        return {"shared_noise": self._shared_noise, "shared_masks": self._shared_masks}
