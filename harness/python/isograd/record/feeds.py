"""Replays a model's inputs, and the labels that PyTorch's loss functions get, for data that no loader brings."""

import functools
from collections import defaultdict, deque
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from isograd.record.adapter import Function
from isograd.record.draws import Origin
from isograd.record.passes import Pass, plain, tensors_in
from isograd.record.tape import Tape, TapeWriter, share_of

_LOSSES = (
    *("cross_entropy", "nll_loss", "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits"),
)


def _data_in(given: Any) -> dict[str, Tensor]:
    found = ((name, plain(tensor)) for name, tensor in tensors_in(given) if not tensor.requires_grad)
    return {name: values for name, values in found if values is not None and values.dim() > 0}


def _replaced(given: Any, change: Callable[[str, Tensor], Tensor], name: str = "") -> Any:
    """Names as in tensors_in. Mappings are changed themselves."""
    if isinstance(given, Tensor):
        return change(name, given)
    if isinstance(given, MutableMapping):
        for key, item in list(given.items()):
            given[key] = _replaced(item, change, f"{name}[{key!r}]")
    if type(given) in (list, tuple):
        return type(given)(_replaced(item, change, f"{name}[{index}]") for index, item in enumerate(given))
    return given


def _moments(values: Tensor) -> Tensor:
    return torch.stack([values.cpu().double().pow(power).sum() for power in (1, 2, 4)])


def _is_padded(whole: Tensor, parts: list[Tensor | None]) -> bool:
    """Whether it is these parts joined, with at least one of them padded further on the right or on the left."""
    found = [part for part in parts if part is not None and part.dim() == whole.dim() > 1]
    if (
        len(found) < len(parts)
        or sum(map(len, found)) != len(whole)
        or all(p.shape[1:] == whole.shape[1:] for p in found)
    ):
        return False

    def holds(rows: Tensor, part: Tensor, left: bool) -> bool:
        return torch.equal(rows[tuple(slice(-size, None) if left else slice(size) for size in part.shape)].cpu(), part)

    pieces = list(zip(whole.split([len(part) for part in found]), found, strict=True))
    return any(all(holds(rows, part, left) for rows, part in pieces) for left in (False, True))


class Feeds:
    def __init__(self) -> None:
        self.number = -1  # Of the latest pass.
        self.step = self._labels = 0

    def install(self, is_active: Callable[[], bool]) -> None:
        def loss(real: Function, input: Tensor, target: Any, *arguments: Any, **options: Any) -> Any:
            if not torch.compiler.is_compiling() and isinstance(target, Tensor) and input.requires_grad and is_active():
                self._labels += 1
                if _data_in(target):
                    target = self.labels(target, self._labels, options.get("reduction") in ("sum", "none"))
            return real(input, target, *arguments, **options)

        def wrapped(real: Function) -> Function:
            return functools.wraps(real)(lambda *arguments, **options: loss(real, *arguments, **options))

        for name in _LOSSES:
            setattr(F, name, wrapped(getattr(F, name)))

    def inputs(self, given: Any) -> Any:
        self.number, self._labels = self.number + 1, 0
        return given

    def labels(self, target: Tensor, number: int, is_summed: bool) -> Tensor:
        return target

    def origins(self, current: Pass) -> list[Origin] | None:
        return None


class RecordedFeeds(Feeds):
    def __init__(self, tape: TapeWriter) -> None:
        super().__init__()
        self._tape = tape

    def inputs(self, given: Any) -> Any:
        self._tape.add("inputs", {name: values.cpu() for name, values in _data_in(given).items()})
        return super().inputs(given)

    def labels(self, target: Tensor, number: int, is_summed: bool) -> Tensor:
        if not self._tape.is_brief:
            self._tape.add(("labels", self.number, number), _data_in(target)[""].cpu())
        return target

    def origins(self, current: Pass) -> None:
        self._tape.add("samples", [] if current.derived else current.samples)
        self._tape.add("step", self.step)
        self._tape.add("views", {found["name"]: found["views"][0] for found in current.inputs})


def feeders_of(tape: Tape) -> list[int]:
    """The ranks whose models get data. Of those that get the same, one."""
    by_samples = {}
    for rank in reversed(tape.ranks("samples")):
        if first := tape.get("samples", rank):
            by_samples[tuple(first)] = rank
    return sorted(by_samples.values())


class ReplayedFeeds(Feeds):
    def __init__(self, tape: Tape, feeders: list[int], in_turns: bool, overwrites: bool) -> None:
        super().__init__()
        self._tape, self._feeders, self._in_turns, self._overwrites = tape, feeders, in_turns, overwrites
        self._origins: dict[tuple[int, int], deque[Origin]] = defaultdict(deque)  # By step and sample.
        for number in range(max((tape.count("samples", rank) for rank in feeders), default=0)):
            for rank in feeders:
                samples, step = tape.get("samples", rank, number) or [], tape.get("step", rank, number)
                for row, sample in enumerate(samples):
                    self._origins[step, sample].append(Origin(rank, number, row, len(samples)))
        self.fed = self.grown = False
        self.has_labels = False  # They were overwritten too, in a way that leaves nothing of the script's own.
        self.is_cut_across = False  # The ranks had pieces of this run's rows, as under context parallelism.
        self._counts_differ = False
        self._rows = 0
        self._padded: list[str] = []  # The inputs of this pass that are the ranks', but for their padding.
        self._sums, self._gaps = torch.zeros(2, 3, dtype=torch.float64, device="cpu")

    @property
    def is_close(self) -> bool:
        """Whether the first inputs so far are the ranks' but for rounding, by their sums and those of their squares."""
        return bool((self._gaps[:2].abs() < 0.02 * self._sums[1:].sqrt()).all())

    def _share(self) -> list[tuple[int, int]]:
        return share_of(self.number, self._feeders, self._in_turns)

    def _joined(self, own: Tensor, parts: list[Tensor | None]) -> Tensor:
        found = [part for part in parts if part is not None and part.dtype == own.dtype]
        if not found or len(found) < len(parts) or len({part.shape[1:] for part in found}) > 1:
            return own
        # What every rank has alike, such as a table of positions, is not of the samples.
        if (
            len(found) > 1
            and found[0].shape == own.shape
            and len(own) != self._rows
            and all(map(found[0].equal, found))
        ):
            return found[0].to(own.device)
        joined = torch.cat(found).to(own.device)
        self.fed |= not torch.equal(joined, own)
        self.grown |= len(joined) > len(own)
        return joined

    def inputs(self, given: Any) -> Any:
        super().inputs(given)
        self._padded = []
        parts = [self._tape.get("inputs", *place) or {} for place in self._share()]
        own = _data_in(given)
        if not own or not parts:
            return given
        name, first = next(iter(own.items()))
        self._rows = len(first)
        theirs = [part[name] for part in parts if name in part]
        is_whole = first.dim() > 1 and sum(part.numel() for part in theirs) == first.numel()
        self.is_cut_across |= is_whole and all(part.shape[1:2] < first.shape[1:2] for part in theirs)
        self._sums += _moments(first) * first.is_floating_point()
        self._gaps += _moments(first) - sum(map(_moments, theirs)) if first.is_floating_point() else torch.inf
        self._padded = [at for at, values in own.items() if _is_padded(values, [part.get(at) for part in parts])]
        if not self._overwrites:
            return given
        return _replaced(
            given, lambda at, tensor: self._joined(tensor, [part.get(at) for part in parts]) if at in own else tensor
        )

    def labels(self, target: Tensor, number: int, is_summed: bool) -> Tensor:
        if not self._overwrites:
            return target
        self._rows = len(target)
        joined = self._joined(target, [self._tape.get(("labels", at, number), rank) for rank, at in self._share()])
        # The script has probably counted its own labels, to divide the sum by.
        ignored = [0 if labels.is_floating_point() else int(labels.lt(0).sum()) for labels in (target, joined)]
        self._counts_differ |= is_summed and (ignored[0] != ignored[1] or len(target) != len(joined))
        self.has_labels = joined is not target and not self._counts_differ
        return joined

    def origins(self, current: Pass) -> list[Origin] | None:
        if current.derived or not current.samples:
            return None
        padded = {f"{('args', 'kwargs')[int(name[1])]}{name[3:]}" for name in self._padded}
        for found in (found for found in current.inputs if found["name"] in padded):
            theirs = [(self._tape.get("views", *at) or {}).get(found["name"], []) for at in self._share()]
            found["views"] = [[sample for samples in theirs for sample in samples]]
        if all(len(self._origins[self.step, sample]) >= current.samples.count(sample) for sample in current.samples):
            return [self._origins[self.step, sample].popleft() for sample in current.samples]
        # Inputs that were computed differ by rounding, and are then taken to be in the ranks' order.
        sizes = [(at, len(self._tape.get("samples", *at) or [])) for at in self._share()]
        origins = [Origin(*at, row, rows) for at, rows in sizes for row in range(rows)]
        return origins if len(origins) == len(current.samples) else None
