"""Tensors as the pieces of a trace, which docs/trace.md describes."""

import hashlib
import json
import math
import shutil
import socket
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec

from isograd import tensor_files
from isograd.launch import Json, write_json
from isograd.sketch import sketch_of


@dataclass(frozen=True)
class Region:
    """Elements `begin` to `end` of the flattened block that starts at `offset` in a tensor of `shape`."""

    shape: tuple[int, ...]
    offset: tuple[int, ...]
    extent: tuple[int, ...]
    begin: int
    end: int

    @staticmethod
    def block(shape: tuple[int, ...], offset: tuple[int, ...], extent: tuple[int, ...]) -> "Region":
        return Region(tuple(shape), tuple(offset), tuple(extent), 0, math.prod(extent))

    @staticmethod
    def whole(shape: tuple[int, ...]) -> "Region":
        return Region.block(shape, (0,) * len(shape), shape)

    def block_of(self, whole: Tensor) -> Tensor:
        return whole[tuple(slice(start, start + size) for start, size in zip(self.offset, self.extent, strict=True))]

    def values_of(self, whole: Tensor) -> Tensor:
        return self.block_of(whole).reshape(-1)[self.begin : self.end]


def local(tensor: Tensor) -> Tensor:
    """This rank's own memory of a tensor, outside autograd."""
    if not isinstance(tensor, DTensor):
        return tensor.data
    values = tensor._local_tensor
    return (values.wait() if hasattr(values, "wait") else values).data


def spec_of(tensor: Tensor) -> DTensorSpec | None:
    """DistributedDataParallel replaces a DTensor by its local part, and notes on that what it was."""
    return tensor._spec if isinstance(tensor, DTensor) else getattr(tensor, "_st_info", None)


def region_of(tensor: Tensor) -> Region:
    if (spec := spec_of(tensor)) is None:
        return Region.whole(tensor.shape)
    mesh = spec.mesh
    offset, extent = [0] * tensor.dim(), list(spec.shape)
    cuts = [(axis, placement) for axis, placement in enumerate(spec.placements) if hasattr(placement, "dim")]
    # FSDP cuts what tensor parallelism has left, though its axis comes first. It marks such a cut as strided.
    for axis, placement in sorted(cuts, key=lambda cut: hasattr(cut[1], "split_factor")):
        dim = placement.dim
        size = -(-extent[dim] // mesh.size(axis))
        start = min(size * mesh.get_local_rank(axis), extent[dim])
        offset[dim], extent[dim] = offset[dim] + start, min(size, extent[dim] - start)
    if tuple(extent) != local(tensor).shape and local(tensor).numel() + math.prod(extent) > 0:
        raise ValueError(f"a DTensor with the placements {spec.placements} is not one block on each rank")
    return Region.block(spec.shape, tuple(offset), tuple(extent))


def reduced_gradient(parameter: Tensor) -> Tensor | None:
    """This rank's part of the gradient. A sum that DTensor has put off is done here, by all ranks together."""
    gradient = parameter.grad
    if isinstance(gradient, DTensor) and isinstance(parameter, DTensor) and gradient.placements != parameter.placements:
        gradient = gradient.redistribute(placements=parameter.placements)
    if gradient is None:
        return None
    return gradient.to_dense() if gradient.is_sparse else local(gradient)


def _digest(values: Tensor) -> int:
    digest = 0
    for block in values.reshape(-1).split(1 << 24):
        digest = zlib.crc32(tensor_files.memory_of(block), digest)
    return digest


class StepWriter:
    """One rank's files of one step."""

    def __init__(self, trace: Path, step: int, rank: int, on_progress: Callable[[], None]) -> None:
        self._folder = trace / f"step-{step}"
        self._step, self._rank, self._on_progress = step, rank, on_progress
        self._whole_bytes: dict[str, int] = {}
        self._drops: Counter[str] = Counter()
        self._pieces: dict[str, Json] = {}
        self._pending: dict[str, Tensor] = {}
        self._values: dict[str, Tensor] = {}
        (self._folder / "claims").mkdir(parents=True, exist_ok=True)

    def has(self, kind: str, name: str) -> bool:
        return f"{kind}/{name}" in self._pieces

    def _list(self, kind: str, name: str, region: Region) -> Json:
        piece: Json = {
            "kind": kind,
            "name": name,
            "shape": region.shape,
            "offset": region.offset,
            "extent": region.extent,
            "range": [region.begin, region.end],
        }
        self._pieces[f"{kind}/{name}"] = piece
        return piece

    def add(self, kind: str, name: str, region: Region, values: Tensor) -> None:
        """`values` may be on any device, and must stay as they are until they have been written."""
        if region.begin < region.end:
            self._list(kind, name, region)
            self._whole_bytes[f"{kind}/{name}"] = math.prod(region.shape) * values.element_size()
            self._pending[f"{kind}/{name}"] = values

    def add_digest(self, kind: str, name: str, region: Region, values: Tensor) -> None:
        if region.begin < region.end:
            self._list(kind, name, region)["crc32"] = _digest(values)
            self._on_progress()

    def add_sketch(self, name: str, region: Region, gradient: Tensor, seed: int) -> None:
        """Of a whole block of a matrix. Only one of the ranks that hold equal copies makes the sketch."""
        self.add_digest("gradient", name, region, gradient)
        if (piece := self._pieces.get(f"gradient/{name}")) is not None and self._claim(piece):
            made = sketch_of(gradient, name, region.shape, region.offset, seed)
            piece["sketched"] = {"squares": made.squares, "norm": made.norm}
            self._values |= {f"sketch/{name}": made.sketch, f"sample/{name}": made.sample}

    def drop(self, kind: str, name: str) -> None:
        """Forgets a piece. All ranks that have a copy must do so, since they may have relied on this one."""
        key = f"{kind}/{name}"
        self._drops[key] += 1
        for table in (self._pieces, self._pending, self._values, self._whole_bytes):
            table.pop(key, None)

    def whole_bytes(self) -> int:
        """What all ranks together write of the tensors of which this one has pieces."""
        return sum(self._whole_bytes.values())

    def commit(self) -> None:
        """From here on other ranks may rely on this writer's values, so it must not be dropped."""
        for key, values in self._pending.items():
            digest = _digest(values)
            if self._claim([self._pieces[key], digest, self._drops[key]]):
                self._values[key] = values
            else:
                self._pieces[key]["crc32"] = digest
            self._on_progress()
        self._pending = {}

    def _claim(self, identity: object) -> bool:
        """Of equal copies, the first rank to get here writes the values. A collective could hide a script's hang."""
        try:
            (self._folder / "claims" / hashlib.sha256(json.dumps(identity).encode()).hexdigest()).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def write_values(self) -> None:
        self.commit()
        if self._values:
            tensor_files.save(self._folder / f"rank-{self._rank}.safetensors", self._values, self._on_progress)
        self._values = {}

    def close(self, manifest: Json) -> None:
        self.write_values()
        pieces = {"pieces": list(self._pieces.values())}
        write_json(self._folder / f"rank-{self._rank}.json", blank_manifest(self._rank, self._step) | manifest | pieces)


def blank_manifest(rank: int, step: int) -> Json:
    return {
        "rank": rank,
        "step": step,
        "host": socket.gethostname(),
        "loss_sum": 0,
        "loss_tokens": 0,
        "tokens": 0,
        "pieces": [],
    }


def device_keys(device: torch.device) -> Json:
    uuid = f"GPU-{torch.cuda.get_device_properties(device).uuid}" if device.type == "cuda" else None
    return {"device": str(device), "device_uuid": uuid}


def drop_claims(trace: Path) -> None:
    """Once all ranks have written."""
    for claims in trace.glob("step-*/claims"):
        shutil.rmtree(claims)


class StepReader:
    """All ranks' files of one step."""

    def __init__(self, trace: Path, step: int, ranks: int) -> None:
        folder = trace / f"step-{step}"
        paths = [folder / f"rank-{rank}.json" for rank in range(ranks)]
        self.manifests: list[Json] = [json.loads(path.read_text()) for path in paths]
        # For each key and region, the first holder's digest if it wrote none, and the copies that were written.
        self._parts: dict[str, dict[Region, tuple[int | None, list[Tensor]]]] = {}
        for path, manifest in zip(paths, self.manifests, strict=True):
            file = path.with_suffix(".safetensors")
            values = tensor_files.load(file) if file.exists() else {}
            for piece in manifest["pieces"]:
                key = f"{piece['kind']}/{piece['name']}"
                region = Region(tuple(piece["shape"]), tuple(piece["offset"]), tuple(piece["extent"]), *piece["range"])
                copies = self._parts.setdefault(key, {}).setdefault(region, (piece.get("crc32"), []))[1]
                copies += [values[key]] if key in values else []

    def names(self, kind: str) -> set[str]:
        return {key.removeprefix(f"{kind}/") for key in self._parts if key.startswith(f"{kind}/")}

    def whole(self, kind: str, name: str, shape: tuple[int, ...]) -> Tensor | None:
        """None unless the step has such a tensor of that shape. Of copies that differ, the first holder's counts."""
        parts = [
            (region, next(copy for copy in copies if len(copies) == 1 or digest in (None, _digest(copy))))
            for region, (digest, copies) in self._parts.get(f"{kind}/{name}", {}).items()
        ]
        if not parts or any(region.shape != shape for region, _ in parts):
            return None
        whole = torch.zeros(shape, dtype=parts[0][1].dtype, device="cpu")
        for region, values in parts:
            block = region.block_of(whole)
            flat = block.reshape(-1).clone()
            flat[region.begin : region.end] = values.reshape(-1)
            block.copy_(flat.view(region.extent))
        return whole
