"""What a run does with its tensors: the parallel run writes them, and a one-process run takes them over."""

import json
import shutil
import zlib
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from isograd.flight import Flight
from isograd.launch import Json
from isograd.pieces import StepReader, StepWriter
from isograd.verify.holders import Holder
from isograd.verify.host import nudge
from isograd.verify.models import Models
from isograd.verify.skips import Stop

# How far a nudge moves each parameter, relative to it. docs/verify.md has the measurements.
NUDGES = {"fp64": 16 * 2.0**-52, "fp32": 16 * 2.0**-23, "tf32": 2.0**-18, "fp16": 2.0**-18, "bf16": 2.0**-15}


class Parallel:
    # How many runs will write to this one's folder: itself, and the three usual one-process runs.
    runs = 4

    def __init__(self, trace: Path, rank: int, steps: int, flight: Flight, stop: Stop) -> None:
        self.trace, self.rank, self.steps = trace, rank, steps
        self._flight, self._stop = flight, stop
        self._step = 0
        self.kept: set[int] | None = None
        self.writer: StepWriter

    def open(self, step: int, models: Models) -> None:
        self._step = step
        self.writer = StepWriter(self.trace, step, self.rank, self._flight.progress)

    def _write(self, kind: str, holder: Holder, values: Tensor | None) -> None:
        for name, region, part in holder.pieces(values) if values is not None else ():
            if not self.writer.has(kind, name):
                self.writer.add(kind, name, region, part.detach().to("cpu", copy=True))

    def parameters(self, holders: list[Holder], shards: list[Holder]) -> None:
        # Where the optimizer has master weights in more bits than the model, they are the parameters.
        widths = {place.name: holder.tensor.element_size() for holder in holders for place in holder.places}
        masters = [shard for shard in shards if shard.tensor.element_size() > widths.get(shard.places[0].name, 8)]
        narrow = {widths[master.places[0].name] for master in masters}
        for holder in [
            *masters,
            *(h for h in holders if not (h.tensor.requires_grad and h.tensor.element_size() in narrow)),
        ]:
            self._write("parameter", holder, holder.values())

    def sees_clipping(self) -> bool:
        return True

    def gradients(self, kind: str, holders: list[Holder], last: bool) -> None:
        """`last` says that the optimizer gets them next."""
        for holder in holders:
            self._write(kind, holder, holder.gradient())
            self.writer.commit()

    def drop_gradients(self, holders: Iterable[Holder]) -> None:
        for name in {place.name for holder in holders for place in holder.places}:
            self.writer.drop("gradient", name)
            self.writer.drop("applied", name)

    def _require_room(self) -> None:
        """Before the first values are written. A pipeline's rank knows only of its own stage."""
        free = shutil.disk_usage(self.trace).free
        written = sum(path.stat().st_size for path in self.trace.glob("step-*/*.safetensors"))
        needed = self.runs * self.steps * self.writer.whole_bytes()
        if needed > free + written:
            self._stop({"needed_bytes": needed, "free_bytes": free + written})

    def close(self, manifest: Json) -> None:
        if self._step == 0 and manifest:
            self._require_room()
        self.writer.close(manifest)


class Alone(Parallel):
    """Starts each step from the parallel run's parameters, and clips and updates with that run's gradients."""

    runs = 1

    def __init__(self, trace: Path, rerun: str, steps: int, flight: Flight, stop: Stop) -> None:
        super().__init__(trace / "one-process" / rerun, 0, steps, flight, stop)
        self._source, self._rerun = trace, rerun
        self._run = json.loads((trace / "trace.json").read_text(encoding="utf-8"))["script"]
        self._direction = {"nudged-up": 1, "nudged-down": -1}.get(rerun, 0)
        self._before: list[tuple[Holder, Tensor]] = []
        self._parallel: StepReader

    def open(self, step: int, models: Models) -> None:
        super().open(step, models)
        self._before = []
        self._parallel = StepReader(self._source, step, self._run["world_size"])
        self.kept = self._part_of_batch()
        # Copies that FSDP has kept gathered would not follow the parameters.
        for module in models.paths:
            if isinstance(module, FSDPModule):
                module.reshard()
        # The parallel run may have a wrapper of its own around the model.
        own = [place.name for holder in models.holders.values() for place in holder.places]
        theirs = self._parallel.names("parameter")
        for name in theirs if own and not theirs & set(own) else ():
            prefix = name.removesuffix(f".{own[0]}")
            if theirs == {f"{prefix}.{leaf}" for leaf in own}:
                models.prefix = prefix
                models.index()

    def _part_of_batch(self) -> set[int] | None:
        end, _, unit = self._rerun.partition("-")
        if unit not in ("pass", "rank"):
            return None
        passes = (
            [p for p in m["script"]["passes"] if p["inputs"] and not p["derived"]] for m in self._parallel.manifests
        )
        ranks = [own for own in passes if own] or [[]]
        index = 0 if end == "first" else -1
        chosen = ranks[index] if unit == "rank" else [own[index] for own in ranks if own]
        return {sample for found in chosen for sample in found["inputs"][0]["views"][0]}

    def _nudged(self, holder: Holder, values: Tensor, size: float) -> Tensor:
        """Changes `values` itself."""
        if self._direction != 0 and holder.places:
            # Less than a unit of its own type would be rounded away.
            share = self._direction * max(size, torch.finfo(values.dtype).eps)
            nudge(values, share, zlib.crc32(f"{self._step}/{holder.places[0].name}".encode()))
        return values

    def parameters(self, holders: list[Holder], shards: list[Holder]) -> None:
        for holder in [*shards, *holders]:
            values = holder.filled(holder.values(), partial(self._parallel.whole, "parameter"))
            holder.set_values(self._nudged(holder, values, NUDGES[self._run.get("nudge_as", self._run["precision"])]))
        widest = sorted([*holders, *shards], key=lambda holder: -holder.tensor.element_size())
        self._before += [(holder, holder.values().to("cpu", copy=True)) for holder in widest]

    def sees_clipping(self) -> bool:
        """Where the parallel run clips unseen, what is left after clipping is all that can be compared."""
        return bool(self._parallel.names("applied"))

    def gradients(self, kind: str, holders: list[Holder], last: bool) -> None:
        source = "applied" if last and self.sees_clipping() else "gradient"
        for holder in holders:
            if (own := holder.gradient()) is None:
                continue
            self._write(kind, holder, own)
            theirs = holder.filled(own, partial(self._parallel.whole, source))
            size = 16 * torch.finfo(torch.promote_types(own.dtype, torch.float32)).eps
            holder.set_gradient(self._nudged(holder, theirs, size) if last else theirs)

    def close(self, manifest: Json) -> None:
        for holder, before in self._before:
            wide = torch.promote_types(before.dtype, torch.float32)
            self._write("update", holder, holder.values().to("cpu", wide) - before.to(wide))
        super().close(manifest)
