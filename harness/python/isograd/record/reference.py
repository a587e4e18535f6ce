"""The reference runs. Each starts every step from the parallel run's parameters, and updates with its gradients."""

import math
import statistics
import zlib
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from isograd.pytorch.tensors import PRECISIONS, to_array, to_tensor
from isograd.record import summaries
from isograd.record.fp64 import fits, nudge
from isograd.record.holders import Holder, Part
from isograd.record.models import Models
from isograd.record.runs import Run, cuts
from isograd.record.skips import ForcedSkips, Stop
from isograd.runtime.flight import FlightRecord
from isograd.trace.files import Json, read_json
from isograd.trace.findings import Code
from isograd.trace.safetensors import Array
from isograd.trace.steps import NUDGES, StepReader

# With fewer parameters, more threads cost more than they save.
_LARGE = 1 << 22


def _weights_in(manifest: Json) -> list[list[tuple[int, float]]]:
    passes = (found for found in manifest["script"]["passes"] if found["inputs"] and not found["derived"])
    return [list(zip(found["inputs"][0]["views"][0], found["weights"], strict=False)) for found in passes]


class Rerun(NamedTuple):
    """One process's part in a reference run. The run's ranks work together, or in turn on a rank's batch each."""

    name: str
    rank: int = 0
    ranks: int = 1
    sums: Path | None = None  # If they work in turn: where each adds its gradients for the next.
    headroom: int = 1  # As in ForcedSkips.
    threads: int = 1  # The cores that it has, of those of the parallel run.


class ReferenceRun(Run):
    looks_for_rescaling = True

    def __init__(self, trace: Path, rerun: Rerun, judged: range, flight: FlightRecord, stop: Stop) -> None:
        super().__init__(trace / "one-process" / rerun.name, rerun.rank, judged, flight, stop)
        self._trace, self._rerun, self._header = trace, rerun, read_json(trace / "trace.json")["script"]
        self._direction = {"nudged-up": 1, "nudged-down": -1}.get(rerun.name, 0)
        self.watches_updates = rerun.name == "plain"
        self.skips = ForcedSkips(trace, rerun.headroom, self._header["precision"], stop)
        self.world_size = 1 if rerun.sums else rerun.ranks
        # Of those that work in turn, only the last has the whole gradient.
        self._has_results = not rerun.sums or rerun.rank == rerun.ranks - 1
        self._before: list[tuple[Holder, Tensor]] = []

    def open(self, step: int, models: Models) -> None:
        super().open(step, models)
        self._before = []
        if sum(parameter.numel() for parameter in models.parameters()) > _LARGE:
            torch.set_num_threads(max(torch.get_num_threads(), self._rerun.threads))
        if not self.is_written:
            return
        self._parallel = StepReader(self._trace, step, self._header["world_size"])
        if self.is_judged and step < self.judged.stop:
            self._prepare()
        for module in models.paths:
            for adapter in models.adapters:
                adapter.before_overwrite(module)
        if step == 0 or step == self.judged.start - 1:
            models.adopt_prefix(
                StepReader(self._trace, self.judged.start, self._header["world_size"]).names("parameter")
            )

    def _prepare(self) -> None:
        # If the recorder missed the parallel run's clipping, only the clipped gradients can be compared.
        self.sees_clipping = bool(self._parallel.names("applied"))
        self.sample_factors = self._part_of_batch()
        if Code.LOSS_WEIGHTING.value in self._header.get("as_split", ()):
            self.sample_factors = self._ranks_weights()
        self._coarse: Json = {}
        if self._direction:
            self._plain = StepReader(self._trace / "one-process/plain", self._step, self._rerun.ranks)
            self._coarse = self._plain.manifests[self._rank]["script"].get("coarse_updates", {})

    def _ranks_weights(self) -> dict[int, float] | None:
        """Each sample's weight in the ranks' losses, against its weight in the run on the joined batch."""
        joined = map(read_json, self._trace.glob(f"one-process/joined/step-{self._step}/rank-*.json"))
        if not (own := {sample: weight for rank in joined for found in _weights_in(rank) for sample, weight in found}):
            return None
        passes = {
            tuple(sample for sample, _ in found): found
            for rank in self._parallel.manifests
            for found in _weights_in(rank)
        }
        ratios = {
            samples: statistics.median([weight / own[s] for s, weight in found if own.get(s, 0) > 0] or [1]) or 1
            for samples, found in passes.items()
        }
        # A mean of means gives each pass the same weight in all, which fixes the factor that they have in common.
        common = statistics.mean(1 / ratio for ratio in ratios.values()) if ratios else 1
        return {sample: ratio * common for samples, ratio in ratios.items() for sample in samples}

    def follow_settings(self, group: Json, holders: list[Holder], notes: Json) -> Json:
        """A learning rate scaled by the ranks, or a schedule in batches of another size, is the parallel run's."""
        name = next((name for holder in holders for name in holder.names), "")
        all_ = (manifest["script"]["settings"].get(name) for manifest in self._parallel.manifests)
        theirs: Json = next(filter(None, all_), {})
        base = "initial_lr" if "initial_lr" in group else "lr"
        if not isinstance(theirs.get(base), float) or not isinstance(group.get(base), float) or not group[base]:
            return {}
        ratio, ranks = theirs[base] / group[base], self._header["world_size"]
        degrees = [degree for degree in range(2, ranks + 1) if ranks % degree == 0]
        if any(math.isclose(ratio, factor, rel_tol=1e-6) for degree in degrees for factor in (degree, degree**0.5)):
            notes["lr_factor"] = ratio
        elif self.replay is None or not self.replay.grown:
            return {}
        replaced = {
            key: group[key] for key in ("lr", "betas", "momentum") if key in group and theirs.get(key) is not None
        }
        group.update({key: tuple(theirs[key]) if key == "betas" else theirs[key] for key in replaced})
        notes["takes_schedule"] = notes.get("takes_schedule") or any(group[key] != own for key, own in replaced.items())
        return replaced

    def _part_of_batch(self) -> dict[int, float] | None:
        end, _, unit = self._rerun.name.partition("-")
        if end not in ("first", "last"):
            return None
        passes = (manifest["script"]["passes"] for manifest in self._parallel.manifests)
        ranks = list(filter(None, ([p for p in own if p["inputs"] and not p["derived"]] for own in passes))) or [[]]
        index = 0 if end == "first" else -1
        chosen = ranks[index] if unit == "rank" else [own[index] for own in ranks if own]
        return {sample: 1 for found in chosen for sample in found["inputs"][0]["views"][0]}

    def _nudged(self, holder: Holder, values: Tensor, size: float) -> Tensor:
        """Changes `values` itself."""
        if self._direction != 0 and holder.parts:
            # Less than a unit of its own type would be rounded away.
            share = self._direction * max(size, torch.finfo(values.dtype).eps)
            nudge(values, share, self._seed(holder))
        return values

    def _seed(self, holder: Holder) -> int:
        return zlib.crc32(f"{self._step}/{holder.names[0]}".encode())

    def _unit_of_rounded_masters(self) -> float | None:
        """Set if all are 16-bit numbers, as after loading such a model. Casting them would round a nudge away."""
        narrow = next(
            (t for t, name in PRECISIONS.items() if name == self._header["precision"] and t.itemsize == 2), None
        )
        names = self._parallel.names("parameter")
        pieces = (piece for name in names for piece in self._parallel.pieces("parameter", name).values())
        if narrow is None or not all(
            fits(to_tensor(p), narrow) for p in pieces if isinstance(p, Array) and all(p.shape)
        ):
            return None
        return torch.finfo(narrow).eps

    def parameters(self, holders: list[Holder], shards: list[Holder]) -> None:
        if self._step == self.judged.stop:
            return
        size = NUDGES[self._header.get("nudge_as", self._header["precision"])]
        unit = self._unit_of_rounded_masters() if self._direction else None
        for holder in [*shards, *holders]:
            values = self._nudged(holder, holder.filled(holder.values(), self._parallel, "parameter"), size)
            if unit is not None and values.element_size() > 2 and holder.parts:
                # As many 16-bit copies change by a unit as the nudge would change of any other masters.
                nudge(values, self._direction * unit, self._seed(holder) + 1, rarely=1.5 * size / unit)
            holder.set_values(values)
        if self._has_results and (self._direction or self._rerun.name == "plain"):
            widest = sorted([*holders, *shards], key=lambda holder: -holder.width)
            self._before += [(holder, holder.values().to("cpu", copy=True)) for holder in widest]

    def carry(self, kind: str, holder: Holder, values: Tensor) -> None:
        values.copy_(holder.filled(values, self._parallel, kind))

    def _mean_so_far(self, part: Part, gradient: Tensor) -> Tensor:
        if self._rerun.sums is None:
            return gradient
        name = f"{self._step}-{zlib.crc32(part.name.encode())}-{len(part.name)}"
        earlier = self._rerun.sums / f"{self._rank - 1}-{name}"
        total = gradient.double() + (torch.load(earlier) if earlier.exists() else 0)
        if not self._has_results:
            torch.save(total, self._rerun.sums / f"{self._rank}-{name}")
        return (total / self._rerun.ranks).to(gradient.dtype)

    def _write_gradient(self, part: Part, own: Tensor) -> None:
        """The plain run's is written whole. A nudged one is measured against that, any other against the ranks'."""
        own = self._mean_so_far(part, own)
        if not self._has_results or self._writer.has("gradient", part.name):
            return
        if self._rerun.name == "plain":
            self._writer.add("gradient", part.name, part.region, to_array(own.clone()))
            return
        other = part.read(self._plain if self._direction else self._parallel, "gradient")
        other = torch.zeros_like(own) if other is None else other
        summary = summaries.distance(own, other) if self._direction else summaries.fit(other, own)
        self._writer.add_summary("gradient", part.name, part.region, summary)

    def gradients(self, kind: str, holders: list[Holder], last: bool) -> None:
        source = "applied" if last and self.sees_clipping else "gradient"
        for holder in holders:
            if (own := holder.gradient()) is None:
                continue
            for part, values in cuts(holder, own, copy=False):
                if kind == "gradient":
                    self._write_gradient(part, values)
                elif self._rerun.name == "plain" and self._has_results:
                    self._write_clipped(part, part.read(self._parallel, "gradient"), values)
            theirs = holder.filled(own, self._parallel, source)
            size = 16 * torch.finfo(torch.promote_types(own.dtype, torch.float32)).eps
            # An optimizer that rounds inside shows its rounding only if the gradient moves by as much.
            if precision := self._coarse.get(holder.names[0] if holder.parts else ""):
                size = torch.finfo(torch.bfloat16 if precision == "bf16" else torch.float16).eps / 2
            holder.set_gradient(self._nudged(holder, theirs, size) if last else theirs)

    def _write_update(self, part: Part, before: Tensor, after: Tensor, following: StepReader) -> None:
        wide = torch.promote_types(before.dtype, torch.float32)
        if self._direction:
            if (picks := self._plain.files[self._rank].get(f"places/{part.name}")) is not None:
                at = to_tensor(picks)
                moves = to_array(after[at].to(wide) - before[at].to(wide))
                self._writer.add_summary("update", part.name, part.region, {}, moves=moves)
            return
        update = after.to(wide) - before.to(wide)
        start, end = part.read(self._parallel, "parameter"), part.read(following, "parameter")
        # The judge will name a parameter that the runs do not share.
        start, end = (before, after) if start is None or end is None else (start, end)
        theirs = end.to(torch.promote_types(end.dtype, wide)) - start
        summary, at = summaries.update_misses(start, update, theirs)
        self._writer.add_summary(
            "update", part.name, part.region, summary, places=to_array(at), moves=to_array(update[at])
        )

    def close(self, manifest: Json) -> None:
        following = StepReader(self._trace, self._step + 1, self._header["world_size"]) if self._before else None
        for holder, before in self._before:
            for part, after in cuts(holder, holder.values(), copy=False):
                if following is not None and not self._writer.has("update", part.name):
                    self._write_update(part, part.cut(before), after, following)
        super().close(manifest)
