"""A trace's header, and each step's manifests and values."""

import hashlib
import json
import math
import shutil
import socket
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from isograd.trace.files import Json, read_json, write_json
from isograd.trace.safetensors import Array, load, save

# Of the timed pass. The judge follows their losses, and so needs their choices.
FOLLOWED_STEPS = 5
# How far a script's nudged runs move each parameter, relative to it. docs/verify.md has the measurements.
NUDGES = {"fp64": 16 * 2.0**-52, "fp32": 16 * 2.0**-23, "tf32": 2.0**-18, "fp16": 2.0**-18, "bf16": 2.0**-15}


class Region(NamedTuple):
    """Elements `begin` to `end` of the flattened block that starts at `offset` in a tensor of `shape`."""

    shape: tuple[int, ...]
    offset: tuple[int, ...]
    extent: tuple[int, ...]
    begin: int
    end: int

    @staticmethod
    def block(shape: Sequence[int], offset: Sequence[int], extent: Sequence[int]) -> "Region":
        return Region(tuple(shape), tuple(offset), tuple(extent), 0, math.prod(extent))

    @staticmethod
    def whole(shape: Sequence[int]) -> "Region":
        return Region.block(shape, (0,) * len(shape), shape)

    @property
    def slices(self) -> tuple[slice, ...]:
        """The block's index in the whole tensor."""
        return tuple(slice(start, start + size) for start, size in zip(self.offset, self.extent, strict=True))


class Call(NamedTuple):
    operation: str
    group: str
    group_id: str
    ranks: tuple[int, ...]
    bytes: int  # Of the whole array.
    precision: str | None
    peer: int | None  # Of a send or a receive, as a rank of the world.


class Traffic:
    """A manifest's `traffic`."""

    def __init__(self) -> None:
        self._payloads: Counter[str] = Counter()
        self._groups: dict[str, tuple[int, ...]] = {}
        self._sent = 0.0

    def add(self, call: Call) -> None:
        size = len(call.ranks)
        if size == 1 or call.operation == "barrier":
            return
        self._payloads[f"{call.group}/{call.operation}"] += call.bytes
        self._groups.setdefault(call.group, call.ranks)
        # This counts what a ring would send, since the library's real algorithm is not visible from here.
        shares = {"all_reduce": 2 * (size - 1) / size, "send": 1, "receive": 0}
        self._sent += call.bytes * shares.get(call.operation, (size - 1) / size)

    def json(self) -> Json:
        return {"payloads": dict(self._payloads), "groups": self._groups, "bytes_sent": self._sent}


def write_header(trace: Path, version: int, case: Json, placement: Json) -> None:
    shared = {key: placement[key] for key in ("device", "shares_devices", "shares_cores")}
    write_json(trace / "trace.json", {"format": "isograd-trace", "version": version, "case": case} | shared)


def _manifest(rank: int, step: int, keys: Json) -> Json:
    counts = {"loss_sum": 0, "loss_tokens": 0, "tokens": 0}
    return {"rank": rank, "step": step, "host": socket.gethostname(), **counts, "pieces": [], **keys}


def write_timed_pass(trace: Path, rank: int, steps: list[Json], slices: list[Json] | None) -> None:
    if slices is not None:
        write_json(trace / "timed" / f"slices-{rank}.json", slices)
    manifests = [_manifest(rank, step, keys) for step, keys in enumerate(steps)]
    write_json(trace / "timed" / f"rank-{rank}.json", {"steps": manifests})


def write_choices(folder: Path, step: int, rank: int, choices: dict[str, Array]) -> None:
    if choices:
        (folder / f"step-{step}").mkdir(parents=True, exist_ok=True)
        save(folder / f"step-{step}" / f"choices-{rank}.safetensors", choices, lambda: None)


def drop_claims(trace: Path) -> None:
    """Call it once all ranks have written."""
    for claims in trace.glob("step-*/claims"):
        shutil.rmtree(claims)


class Scaled(NamedTuple):
    """A clipped gradient, as what clipping did to the gradient."""

    factor: float
    limit: float | None = None  # On each element's size.


class Earlier(NamedTuple):
    """A frozen parameter's piece, as a rank has listed it."""

    digest: int
    step: int | None  # At which it wrote the values. None if another rank did.


class StepWriter:
    """One rank's files of one step."""

    def __init__(self, trace: Path, step: int, rank: int, on_progress: Callable[[], None]) -> None:
        self._folder = trace / f"step-{step}"
        self._step, self._rank, self._on_progress = step, rank, on_progress
        self.whole_bytes: dict[str, int] = {}  # What all ranks together write of each tensor that this one adds.
        self.frozen: dict[str, Earlier] = {}  # The frozen parameters whose values are in this step.
        self._frozen: set[str] = set()
        self._drops: Counter[str] = Counter()
        self._pieces: dict[str, Json] = {}
        self._pending: dict[str, Array] = {}
        self._values: dict[str, Array] = {}
        (self._folder / "claims").mkdir(parents=True, exist_ok=True)

    def has(self, kind: str, name: str) -> bool:
        return f"{kind}/{name}" in self._pieces

    def _list(self, kind: str, name: str, region: Region) -> Json:
        shape, offset, extent, *span = region
        block = {"shape": shape, "offset": offset, "extent": extent}
        piece = self._pieces[f"{kind}/{name}"] = {"kind": kind, "name": name, **block, "range": span}
        return piece

    def add(self, kind: str, name: str, region: Region, values: Array) -> None:
        """`values` must stay as they are until they have been written."""
        if region.begin < region.end:
            self._list(kind, name, region)
            self.whole_bytes[f"{kind}/{name}"] = math.prod(region.shape) * values.item_bytes
            self._pending[f"{kind}/{name}"] = values

    def add_digest(self, kind: str, name: str, region: Region, values: Array) -> None:
        if region.begin < region.end:
            self._list(kind, name, region)["crc32"] = values.crc32()
            self._on_progress()

    def add_frozen(self, name: str, region: Region, values: Array, earlier: Earlier | None) -> None:
        """A parameter, whose values are left out if an earlier step has them."""
        if earlier is None or earlier.digest != values.crc32():
            self.add("parameter", name, region, values)
            self.whole_bytes.pop(f"parameter/{name}", None)
            self._frozen.add(name)
        elif earlier.step is None:
            self._list("parameter", name, region)["crc32"] = earlier.digest
        else:
            self._list("parameter", name, region)["written_at"] = earlier.step

    def add_scaled(self, name: str, region: Region, values: Array, scaled: Scaled) -> None:
        self.add_digest("applied", name, region, values)
        if self.has("applied", name):
            self._pieces[f"applied/{name}"]["scaled"] = scaled._asdict()

    def add_summary(self, kind: str, name: str, region: Region, summary: Json, **arrays: Array) -> None:
        """A few numbers stand in for the values."""
        if region.begin < region.end:
            self._list(kind, name, region)["summary"] = summary
            self._values |= {f"{label}/{name}": array for label, array in arrays.items()}
            self._on_progress()

    def claim_sketch(self, name: str, region: Region, gradient: Array) -> bool:
        """Adds the gradient's digest. Of the ranks that hold equal copies, one gets True and must add the sketch."""
        self.add_digest("gradient", name, region, gradient)
        return self.has("gradient", name) and self._claim(self._pieces[f"gradient/{name}"])

    def add_sketch(self, name: str, sketch: Array, sample: Array, squares: float, norm: float) -> None:
        self._pieces[f"gradient/{name}"]["sketched"] = {"squares": squares, "norm": norm}
        self._values |= {f"sketch/{name}": sketch, f"sample/{name}": sample}

    def drop(self, kind: str, name: str) -> None:
        """Forgets a piece. All ranks that have a copy must do so, since they may have relied on this one."""
        key = f"{kind}/{name}"
        self._drops[key] += 1
        for table in (self._pieces, self._pending, self._values, self.whole_bytes):
            table.pop(key, None)

    def commit(self) -> None:
        """From here on other ranks may rely on this writer's values, so it must be closed."""
        for key, values in self._pending.items():
            digest = values.crc32()
            if self._claim([self._pieces[key], digest, self._drops[key]]):
                self._values[key] = values
            else:
                self._pieces[key]["crc32"] = digest
            if (name := key.removeprefix("parameter/")) in self._frozen:
                self.frozen[name] = Earlier(digest, self._step if key in self._values else None)
            self._on_progress()
        self._pending = {}

    def _claim(self, identity: object) -> bool:
        """Of equal copies, the first rank to ask writes the values. Files decide, as a collective could hide a hang."""
        try:
            (self._folder / "claims" / hashlib.sha256(json.dumps(identity).encode()).hexdigest()).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def write_values(self) -> None:
        self.commit()
        if self._values:
            save(self._folder / f"rank-{self._rank}.safetensors", self._values, self._on_progress)
        self._values = {}

    def close(self, keys: Json) -> None:
        self.write_values()
        manifest = _manifest(self._rank, self._step, keys | {"pieces": list(self._pieces.values())})
        write_json(self._folder / f"rank-{self._rank}.json", manifest)


class StepReader:
    """All ranks' files of one step."""

    def __init__(self, trace: Path, step: int, ranks: int) -> None:
        @cache
        def file_of(rank: int, written_at: int) -> dict[str, Array]:
            path = trace / f"step-{written_at}" / f"rank-{rank}.safetensors"
            return load(path) if path.exists() else {}

        self.manifests: list[Json] = [read_json(trace / f"step-{step}" / f"rank-{rank}.json") for rank in range(ranks)]
        self.files = [file_of(rank, step) for rank in range(ranks)]
        # For each key and region, the first holder's piece, and the copies that were written.
        self._parts: dict[str, dict[Region, tuple[Json, list[Array]]]] = {}
        for rank, manifest in enumerate(self.manifests):
            for piece in manifest["pieces"]:
                key, values = f"{piece['kind']}/{piece['name']}", file_of(rank, piece.get("written_at", step))
                region = Region(tuple(piece["shape"]), tuple(piece["offset"]), tuple(piece["extent"]), *piece["range"])
                copies = self._parts.setdefault(key, {}).setdefault(region, (piece, []))[1]
                copies += [values[key]] if key in values else []

    def names(self, kind: str) -> set[str]:
        return {key.removeprefix(f"{kind}/") for key in self._parts if key.startswith(f"{kind}/")}

    def pieces(self, kind: str, name: str) -> dict[Region, Array | tuple[Array, Scaled]]:
        """Of copies that differ, the first holder's counts. A clipped gradient may come as the gradient, scaled."""
        found: dict[Region, Any] = {}
        for region, (first, copies) in self._parts.get(f"{kind}/{name}", {}).items():
            if "scaled" in first:
                found[region] = self.pieces("gradient", name)[region], Scaled(**first["scaled"])
            elif copies:
                found[region] = next(c for c in copies if len(copies) == 1 or first.get("crc32") in (None, c.crc32()))
        return found
