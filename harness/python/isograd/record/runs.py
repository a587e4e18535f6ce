"""What a run does with its tensors. The parallel run writes them; reference.py has the runs that take them over."""

import math
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from isograd.pytorch.tensors import local, to_array
from isograd.record.holders import Holder, Part
from isograd.record.models import Models
from isograd.record.replay import Replay
from isograd.record.skips import Skips, Stop
from isograd.record.summaries import Clipping
from isograd.runtime.flight import FlightRecord
from isograd.trace.files import Json
from isograd.trace.steps import Earlier, StepWriter


def cuts(holder: Holder, values: Tensor | None, copy: bool = True) -> Iterator[tuple[Part, Tensor]]:
    """Each part that has elements, with those on the host."""
    for part in holder.parts:
        if values is not None and part.region.begin < part.region.end:
            yield part, part.cut(values).detach().to("cpu", copy=copy)


class Run:
    """Writes its steps to a folder of the trace. Those before `at` are not judged, and have no tensors there."""

    sees_clipping = True
    looks_for_rescaling = False  # Whether it measures the gradients after each backward pass.
    watches_updates = False  # Whether it looks for rounding inside the optimizer.
    sample_factors: dict[int, float] | None = None  # As in Pass.
    replay: Replay | None = None
    world_size = 1

    def __init__(self, folder: Path, rank: int, judged: range, flight: FlightRecord, stop: Stop) -> None:
        self._folder, self._rank, self.judged, self.flight, self._stop = folder, rank, judged, flight, stop
        self.skips = Skips(folder, rank, stop)
        self._clipping = Clipping()
        self._step = 0

    @property
    def is_judged(self) -> bool:
        return self._step >= self.judged.start

    @property
    def is_written(self) -> bool:
        """The first step shows how the data is divided, and the last that is not judged hands its state on."""
        return self._step == 0 or self._step >= self.judged.start - 1

    def open(self, step: int, models: Models) -> None:
        self._step = step
        if self.is_written:
            self._writer = StepWriter(self._folder, step, self._rank, self.flight.progress)

    def parameters(self, holders: list[Holder], shards: list[Holder]) -> None:
        """A judged step starts from these. `shards` are what an optimizer updates in their place."""
        raise NotImplementedError

    def gradients(self, kind: str, holders: list[Holder], last: bool) -> None:
        """Of a judged step. `last` says that the optimizer gets them next."""
        raise NotImplementedError

    def carry(self, kind: str, holder: Holder, values: Tensor) -> None:
        """State that the first judged step starts from, in the holder's shape."""
        raise NotImplementedError

    def carry_states(self, holders: list[Holder], states: Any) -> list[str]:
        """An optimizer's, if they can be seen. Returns the parameters that may have other state too."""
        lacking = []
        for holder in holders:
            state = {
                key: v for key, v in (states or {}).get(holder.tensor, {}).items() if isinstance(v, Tensor) and v.dim()
            }
            shape = holder.values().shape
            fitting = {key: local(v) for key, v in state.items() if v.is_floating_point() and local(v).shape == shape}
            for key, values in fitting.items():
                self.carry(f"state.{key}", holder, values)
            lacking += holder.names if len(fitting) < len(state) or states is None else []
        return lacking

    def follow_settings(self, group: Json, holders: list[Holder], notes: Json) -> Json:
        """May give an optimizer's group other settings for one step. Returns those that it replaced."""
        return {}

    def finish(self, called: bool) -> None:
        """Ends the recording. `called` says that the script has called a model, so that a step is open."""

    def _write(self, kind: str, holder: Holder, values: Tensor | None) -> None:
        for part, own in cuts(holder, values):
            if not self._writer.has(kind, part.name):
                self._writer.add(kind, part.name, part.region, to_array(own))

    def _write_clipped(self, part: Part, gradient: Tensor | None, clipped: Tensor) -> None:
        if (
            gradient is not None
            and gradient.dtype == clipped.dtype
            and (scaled := self._clipping.of(gradient, clipped))
        ):
            self._writer.add_scaled(part.name, part.region, to_array(clipped), scaled)
        else:
            self._writer.add("applied", part.name, part.region, to_array(clipped.clone()))

    def drop_gradients(self, holders: Iterable[Holder]) -> None:
        for name in {name for holder in holders for name in holder.names} if self.is_judged else ():
            self._writer.drop("gradient", name)
            self._writer.drop("applied", name)

    def close(self, manifest: Json) -> None:
        if self.is_written:
            self._writer.close(manifest)


class ParallelRun(Run):
    def __init__(self, folder: Path, rank: int, judged: range, flight: FlightRecord, stop: Stop) -> None:
        super().__init__(folder, rank, judged, flight, stop)
        self._frozen: dict[str, Earlier] = {}
        self._unclipped: dict[str, Tensor] = {}

    def take_rank(self, rank: int, world_size: int, flight: FlightRecord) -> None:
        self._rank = self.skips.rank = rank
        self.world_size, self.flight = world_size, flight

    def parameters(self, holders: list[Holder], shards: list[Holder]) -> None:
        # Where the optimizer has master weights in more bits than the model, they are the parameters.
        widths = {name: 0 if holder.is_stale else holder.width for holder in holders for name in holder.names}
        masters = [shard for shard in shards if shard.width > widths.get(shard.names[0], 8)]
        narrow = {widths[master.names[0]] for master in masters}
        own = (h for h in holders if h.tensor.requires_grad and h.width not in narrow and not h.is_stale)
        for holder in [*masters, *own]:
            self._write("parameter", holder, holder.values())
        for holder in (holder for holder in holders if not holder.tensor.requires_grad):
            for part, values in cuts(holder, holder.values()):
                if not self._writer.has("parameter", part.name):
                    self._writer.add_frozen(part.name, part.region, to_array(values), self._frozen.get(part.name))

    def gradients(self, kind: str, holders: list[Holder], last: bool) -> None:
        for holder in holders:
            for part, values in cuts(holder, holder.gradient(), copy=kind != "applied"):
                if self._writer.has(kind, part.name):
                    continue
                if kind == "applied":
                    self._write_clipped(part, self._unclipped.pop(part.name, None), values)
                else:
                    self._writer.add(kind, part.name, part.region, to_array(values))
                    self._unclipped |= {} if last else {part.name: values}
            self._writer.commit()

    def carry(self, kind: str, holder: Holder, values: Tensor) -> None:
        self._write(kind, holder, values)

    def close(self, manifest: Json) -> None:
        self._unclipped = {}
        if self._step == self.judged.start:
            # A pipeline's rank can count only its own stage's. The gradients of a second run are as large again.
            sizes = self._writer.whole_bytes
            each = sum(size * (2 if key.startswith("gradient/") else 1) for key, size in sizes.items())
            written = sum(path.stat().st_size for path in self._folder.glob(f"step-{self._step}/*.safetensors"))
            free = shutil.disk_usage(self._folder).free + written
            if (needed := math.ceil((len(self.judged) + 1 / 3) * each)) > free:
                self._stop({"needed_bytes": needed, "free_bytes": free})
        super().close(manifest)
        self._frozen |= self._writer.frozen

    def finish(self, called: bool) -> None:
        self.skips.require_a_step()
        if called and self.is_judged:
            self._writer.close({})


class ProbeRun(Run):
    """One step of a reference run on several ranks, with no tensors. Its replay record shows who reads which data."""

    def __init__(self, folder: Path, rank: int, flight: FlightRecord, stop: Stop) -> None:
        super().__init__(folder, rank, range(1, 1), flight, stop)

    def parameters(self, holders: list[Holder], shards: list[Holder]) -> None:
        """Nothing is judged."""

    def carry(self, kind: str, holder: Holder, values: Tensor) -> None:
        """No step follows."""
