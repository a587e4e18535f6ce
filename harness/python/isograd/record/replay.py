"""Gives the one-process run the data and the noise that the ranks had. docs/verify.md says how."""

import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from isograd.record.adapter import Function
from isograd.record.draws import Draws, Place, RecordedDraws, ReplayedDraws
from isograd.record.feeds import Feeds, RecordedFeeds, ReplayedFeeds, feeders_of
from isograd.record.loaders import Loaders, RecordedLoaders, ReplayedLoaders, readers_of
from isograd.record.passes import Pass, pads_left
from isograd.record.tape import Share, Tape, TapeWriter
from isograd.trace.files import Json


class Plan(NamedTuple):
    in_turns: bool = False  # One process makes all the ranks' passes, one after the other, and does not join them.
    feeds: bool = False  # The model's inputs and labels are overwritten.
    loads: bool = True  # The loaders' batches are.


# The script makes its own data.
UNAIDED = Plan(loads=False)


class Replay:
    """What both runs do. `recorder` says where the script is."""

    readers = 0  # How many ranks' different data one process has taken together, in the same passes.

    def __init__(self, loaders: Loaders | None, draws: Draws, feeds: Feeds) -> None:
        self._loaders, self.draws, self._feeds = loaders, draws, feeds
        self._place: Place | None = None
        self.pid = os.getpid()  # A loader's workers have others.

    def install(self, recorder: Any) -> None:
        self._recorder = recorder
        if self._loaders is not None:
            self._loaders.install()
        self.draws.install(self._draw)
        self._feeds.install(lambda: self._is_active() and not recorder.modules and recorder.step is not None)

    def _is_active(self) -> bool:
        recorder = self._recorder
        # Until there is an optimizer, draws make weights and data sets.
        has_begun = bool(recorder.models.optimizers) or recorder.step is not None
        is_loading = self._loaders is not None and self._loaders.is_loading
        return has_begun and not (recorder.finished or recorder.working or is_loading) and os.getpid() == self.pid

    def _draw(self, draw: Callable[[], Tensor], operator: str) -> Tensor:
        if not self._is_active():
            return draw()
        recorder = self._recorder
        with recorder.drawing() as note_replayed:
            values = draw()
            if type(values) is Tensor and not values.is_meta:
                place = self._place if recorder.modules else None
                if place is not None:
                    place = place._replace(module=recorder.models.paths.get(recorder.modules[-1], ""))
                with recorder.own_work(keeps_grad_mode=True):
                    note_replayed(self.draws.take(values.data, operator, place))
        return values

    def feed(self, given: Any) -> Any:
        """Takes a pass's arguments and keywords, and returns those that the model is to get."""
        return self._feeds.inputs(given)

    def begin_pass(self, current: Pass, given: Any) -> None:
        self._place = Place(self._feeds.number, "", self._feeds.origins(current), pads_left(given))

    def end_pass(self) -> None:
        self._place = None

    def open_step(self, index: int, judged: range) -> None:
        self._feeds.step = index

    def close_step(self, index: int, passes: list[Pass]) -> Json:
        return self.draws.close_step()

    @property
    def grown(self) -> bool:
        """Whether one process takes a larger batch than the script would have made for it."""
        return False


class Recording(Replay):
    def __init__(self, tape: TapeWriter) -> None:
        super().__init__(RecordedLoaders(tape), RecordedDraws(tape), RecordedFeeds(tape))
        self._tape = tape

    def open_step(self, index: int, judged: range) -> None:
        super().open_step(index, judged)
        # Loaders may fetch a few steps ahead.
        self._tape.is_brief = 0 < index < judged.start - 4


def share_in(probe: Tape, rank: int) -> Share:
    """Of a rank of the reference run, from the record of its probe."""
    feeders = [probe.get("samples", feeder) for feeder in feeders_of(probe)]
    if (own := probe.get("samples", rank)) in feeders:
        return Share(feeders.index(own), len(feeders))
    # A later pipeline stage gets only labels.
    loaders = (readers_of(probe, key) for key in reversed(probe.keys()) if rank in probe.ranks(key))
    readers = next(filter(None, loaders), {rank: 0})
    return Share(sorted(set(readers.values())).index(readers[rank]), len(set(readers.values())))


def _samples_in(passes: list[Json]) -> list[list[int]]:
    return [found["inputs"][0]["views"][0] for found in passes if found["inputs"] and not found["derived"]]


class Playing(Replay):
    def __init__(
        self, trace: Path, manifests: list[Json], plan: Plan, share: Share, on_change: Callable[[], None]
    ) -> None:
        """`manifests` are the ranks' of the first step. `on_change` is called before the script gets other data."""
        tape = Tape(trace, len(manifests))
        self._manifests, self._plan, self._feeders = manifests, plan, share.of(feeders_of(tape))
        self.readers = 1 if plan.in_turns else len(self._feeders)
        self._is_part = share.parts > 1
        self._replayed = ReplayedLoaders(tape, share, plan.in_turns, on_change)
        self._fed = ReplayedFeeds(tape, self._feeders, plan.in_turns, plan.feeds)
        self.on_better: Callable[[Plan], None] = lambda _: None
        if plan.feeds:
            on_change()
        super().__init__(
            self._replayed if plan.loads else None, ReplayedDraws(tape, self._feeders, plan.in_turns), self._fed
        )

    @property
    def grown(self) -> bool:
        return self._replayed.grown or self._fed.grown

    def split_batchnorm(self) -> None:
        """BatchNorm takes its statistics from the samples that a rank had together."""
        real: Function = F.batch_norm

        def batch_norm(values: Tensor, *arguments: Any, **options: Any) -> Tensor:
            modules = self._recorder.modules
            origins = self._place.origins if self._place is not None and not torch.compiler.is_compiling() else None
            if not origins or len(origins) != len(values) or isinstance(modules[-1], torch.nn.SyncBatchNorm):
                return real(values, *arguments, **options)  # type: ignore[no-any-return]
            order = sorted(range(len(origins)), key=origins.__getitem__)
            sizes = Counter(origins[row][:2] for row in order).values()
            parts = [real(part, *arguments, **options) for part in values[order].split(list(sizes))]
            return torch.cat(parts)[torch.tensor(order).argsort()]

        setattr(F, "batch_norm", batch_norm)  # noqa: B010

    def _review(self, own: list[list[int]]) -> Plan | None:
        """A plan under which this run would get the ranks' samples, if it has not."""
        theirs = [_samples_in(self._manifests[rank]["script"]["passes"]) for rank in self._feeders]
        ours, wanted = (
            {s for samples in passes for s in samples} for passes in (own, [p for rank in theirs for p in rank])
        )
        if (
            not own
            or not wanted
            or self._fed.is_cut_across
            or (wanted <= ours and not ((self._replayed.replayed or self._is_part) and wanted < ours))
        ):
            return None
        plan, total = self._plan, sum(map(len, theirs))
        if not plan.in_turns and len(theirs) > 1 and len(own) == total:
            return plan._replace(in_turns=True)
        # Inputs that a model or a transform has made differ in their last bits.
        if plan.feeds or (sum(map(len, own)) == sum(len(p) for rank in theirs for p in rank) and self._fed.is_close):
            return None
        fits = len(own) == (total if plan.in_turns else len(theirs[0]))
        return plan._replace(feeds=True) if fits else UNAIDED

    def close_step(self, index: int, passes: list[Pass]) -> Json:
        if index == 0 and self._plan != UNAIDED:
            better = self._review(_samples_in([found.json() for found in passes if found.used]))
            if better is not None and (better != UNAIDED or self._replayed.replayed):
                self.on_better(better)
        has_labels = self._fed.has_labels or all(found.gives_loss for found in passes if found.used)
        data = {"loaded": self._replayed.replayed, "fed": self._fed.fed, "has_labels": has_labels}
        return super().close_step(index, passes) | data | {"in_turns": self._plan.in_turns, "grown": self.grown}
