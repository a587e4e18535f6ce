"""What a run does with its tensors: the parallel run writes them, and a one-process run takes them over."""

import math
import shutil
import statistics
import zlib
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from isograd.pytorch.tensors import to_array
from isograd.record.fp64 import nudge
from isograd.record.holders import Holder
from isograd.record.models import Models
from isograd.record.replay import Replay
from isograd.record.skips import ForcedSkips, Skips, Stop
from isograd.runtime.flight import FlightRecord
from isograd.trace.files import Json, read_json
from isograd.trace.findings import Code
from isograd.trace.steps import StepReader, StepWriter

# How far a nudge moves each parameter, relative to it. docs/verify.md has the measurements.
NUDGES = {"fp64": 16 * 2.0**-52, "fp32": 16 * 2.0**-23, "tf32": 2.0**-18, "fp16": 2.0**-18, "bf16": 2.0**-15}


def _weights_in(manifest: Json) -> list[list[tuple[int, float]]]:
    passes = (found for found in manifest["script"]["passes"] if found["inputs"] and not found["derived"])
    return [list(zip(found["inputs"][0]["views"][0], found["weights"], strict=False)) for found in passes]


class Run:
    """What the two kinds of run share: each writes its steps to a folder of the trace."""

    runs_in_folder = 1
    sees_clipping = True
    looks_for_rescaling = False  # Whether it measures the gradients after each backward pass.
    watches_updates = False  # Whether it looks for rounding inside the optimizer.
    sample_factors: dict[int, float] | None = None  # As in Pass.
    replay: Replay | None = None
    world_size = 1

    def __init__(self, folder: Path, rank: int, steps: int, flight: FlightRecord, stop: Stop) -> None:
        self._folder, self._rank, self.steps, self.flight, self._stop = folder, rank, steps, flight, stop
        self.skips = Skips(folder, rank, stop)

    def open(self, step: int, models: Models) -> None:
        self._step, self._writer = step, StepWriter(self._folder, step, self._rank, self.flight.progress)

    def parameters(self, holders: list[Holder], shards: list[Holder]) -> None:
        """The step starts from these. `shards` are what an optimizer updates in their place."""
        raise NotImplementedError

    def gradients(self, kind: str, holders: list[Holder], last: bool) -> None:
        """`last` says that the optimizer gets them next."""
        raise NotImplementedError

    def follow_settings(self, group: Json, holders: list[Holder], notes: Json) -> Json:
        """May give an optimizer's group other settings for one step. Returns those that it replaced."""
        return {}

    def finish(self, called: bool) -> None:
        """Ends the recording. `called` says that the script has called a model, so that a step is open."""

    def _write(self, kind: str, holder: Holder, values: Tensor | None) -> None:
        for part in holder.parts:
            if values is not None and not self._writer.has(kind, part.name):
                self._writer.add(kind, part.name, part.region, to_array(part.cut(values).detach().to("cpu", copy=True)))

    def drop_gradients(self, holders: Iterable[Holder]) -> None:
        for name in {name for holder in holders for name in holder.names}:
            self._writer.drop("gradient", name)
            self._writer.drop("applied", name)

    def close(self, manifest: Json) -> None:
        if self._step == 0:
            # No values have been written yet. A pipeline's rank can count only its own stage's.
            written = sum(path.stat().st_size for path in self._folder.glob("step-*/*.safetensors"))
            free = shutil.disk_usage(self._folder).free + written
            if (needed := self.runs_in_folder * self.steps * sum(self._writer.whole_bytes.values())) > free:
                self._stop({"needed_bytes": needed, "free_bytes": free})
        self._writer.close(manifest)


class ParallelRun(Run):
    runs_in_folder = 4  # Itself, and the three usual one-process runs.

    def take_rank(self, rank: int, world_size: int, flight: FlightRecord) -> None:
        self._rank = self.skips.rank = rank
        self.world_size, self.flight = world_size, flight

    def parameters(self, holders: list[Holder], shards: list[Holder]) -> None:
        # Where the optimizer has master weights in more bits than the model, they are the parameters.
        widths = {name: holder.width for holder in holders for name in holder.names}
        masters = [shard for shard in shards if shard.width > widths.get(shard.names[0], 8)]
        narrow = {widths[master.names[0]] for master in masters}
        for holder in [*masters, *(h for h in holders if not (h.tensor.requires_grad and h.width in narrow))]:
            self._write("parameter", holder, holder.values())

    def gradients(self, kind: str, holders: list[Holder], last: bool) -> None:
        for holder in holders:
            self._write(kind, holder, holder.gradient())
            self._writer.commit()

    def finish(self, called: bool) -> None:
        self.skips.require_a_step()
        if called:
            self._writer.close({})


class OneProcessRun(Run):
    """Starts each step from the parallel run's parameters, and clips and updates with that run's gradients."""

    looks_for_rescaling = True

    def __init__(self, trace: Path, rerun: str, headroom: int, steps: int, flight: FlightRecord, stop: Stop) -> None:
        super().__init__(trace / "one-process" / rerun, 0, steps, flight, stop)
        self._trace, self._rerun, self._header = trace, rerun, read_json(trace / "trace.json")["script"]
        self._direction = {"nudged-up": 1, "nudged-down": -1}.get(rerun, 0)
        self.watches_updates = rerun == "plain"
        self.skips = ForcedSkips(trace, headroom, self._header["precision"], stop)

    def open(self, step: int, models: Models) -> None:
        super().open(step, models)
        self._before: list[tuple[Holder, Tensor]] = []
        self._parallel = StepReader(self._trace, step, self._header["world_size"])
        # If the recorder missed the parallel run's clipping, only the clipped gradients can be compared.
        self.sees_clipping = bool(self._parallel.names("applied"))
        self.sample_factors = self._part_of_batch()
        if Code.LOSS_WEIGHTING.value in self._header.get("as_split", ()):
            self.sample_factors = self._ranks_weights()
        plain = self._trace / f"one-process/plain/step-{step}/rank-0.json"
        self._coarse = (
            read_json(plain)["script"].get("coarse_updates", {}) if self._direction and plain.exists() else {}
        )
        for module in models.paths:
            for adapter in models.adapters:
                adapter.before_overwrite(module)
        models.adopt_prefix(self._parallel.names("parameter"))

    def _ranks_weights(self) -> dict[int, float] | None:
        """Each sample's weight in the ranks' losses, against its weight in the run on the joined batch."""
        if not (joined := self._trace / f"one-process/joined/step-{self._step}/rank-0.json").exists():
            return None
        own = {sample: weight for found in _weights_in(read_json(joined)) for sample, weight in found}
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
        end, _, unit = self._rerun.partition("-")
        if unit not in ("pass", "rank"):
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
            nudge(values, share, zlib.crc32(f"{self._step}/{holder.names[0]}".encode()))
        return values

    def parameters(self, holders: list[Holder], shards: list[Holder]) -> None:
        size = NUDGES[self._header.get("nudge_as", self._header["precision"])]
        for holder in [*shards, *holders]:
            holder.set_values(self._nudged(holder, holder.filled(holder.values(), self._parallel, "parameter"), size))
        widest = sorted([*holders, *shards], key=lambda holder: -holder.width)
        self._before += [(holder, holder.values().to("cpu", copy=True)) for holder in widest]

    def gradients(self, kind: str, holders: list[Holder], last: bool) -> None:
        source = "applied" if last and self.sees_clipping else "gradient"
        for holder in holders:
            if (own := holder.gradient()) is not None:
                self._write(kind, holder, own)
                theirs = holder.filled(own, self._parallel, source)
                size = 16 * torch.finfo(torch.promote_types(own.dtype, torch.float32)).eps
                # An optimizer that rounds inside shows its rounding only if the gradient moves by as much.
                if precision := self._coarse.get(holder.names[0] if holder.parts else ""):
                    size = torch.finfo(torch.bfloat16 if precision == "bf16" else torch.float16).eps / 2
                holder.set_gradient(self._nudged(holder, theirs, size) if last else theirs)

    def close(self, manifest: Json) -> None:
        for holder, before in self._before:
            wide = torch.promote_types(before.dtype, torch.float32)
            self._write("update", holder, holder.values().to("cpu", wide) - before.to(wide))
        super().close(manifest)
