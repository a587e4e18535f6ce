"""A case's first weights, batches and layout, which docs/trace.md describes."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from isograd.engines.pytorch.exporter import Exporter
from isograd.pytorch.tensors import to_tensor
from isograd.trace.files import Json, read_json
from isograd.trace.safetensors import load

IGNORED = -100


@dataclass
class Layout:
    pp: int
    dp_replicate: int
    dp_shard: int
    cp: int
    tp: int
    axes: list[str]  # The mesh's, in the order of `ranks`. Each is also a field, which gives its degree.
    zero: int
    ep: int
    expert_groups: list[list[int]]
    attention: str
    positions: list[list[list[int]]]
    sp: bool
    recompute: bool
    schedule: str
    microbatches: int
    ranks: list[int]
    chunks: list[list[str]]
    units: list[list[str]]
    rows: list[list[list[int]]]
    gathers_in_bf16: bool

    @property
    def grid(self) -> Tensor:
        return torch.tensor(self.ranks).view([getattr(self, axis) for axis in self.axes])

    @property
    def placement(self) -> tuple[object, ...]:
        """Equal for layouts that have the same groups."""
        return self.grid.shape, tuple(self.ranks), self.shards, self.ep

    @property
    def dp(self) -> int:
        """To PyTorch's wrappers, the cp ranks are further replicas or shards."""
        return self.dp_replicate * self.dp_shard * self.cp

    @property
    def shards(self) -> int:
        return self.dp_shard * self.cp if self.zero else 1

    @property
    def replicas(self) -> int:
        return self.dp // self.shards

    @property
    def fully_sharded(self) -> bool:
        """ZeroRedundancyOptimizer can only broadcast the master weights, so FSDP does ZeRO-1's bf16 gathers."""
        return self.zero >= (1 if self.gathers_in_bf16 else 2)


@dataclass(frozen=True)
class Dtypes:
    """The casting policy of reference/precision.hpp."""

    master: torch.dtype
    working: torch.dtype  # Of matrix products and attention.
    stream: torch.dtype  # Of the residual stream, its sums over ranks, and gathered norms and embeddings.

    @staticmethod
    def of(case: Json) -> "Dtypes":
        master = torch.float64 if case["precision"] == "fp64" else torch.float32
        working = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(case["precision"], master)
        return Dtypes(master, working, working if case.get("comm_precision") == "bf16" else master)


class Inputs:
    def __init__(self, folder: Path, config: Json, exporter: Exporter) -> None:
        self.read_weights = partial(exporter.read_weights, config)
        content = read_json(folder / "inputs.json")
        self.case: Json = content["case"]
        self.trace_version: int = content["trace_version"]
        self.model: Json = content["model"]
        self.optimizer: Json = content["optimizer"]
        self.dtypes = Dtypes.of(self.case)
        options: Json = {"gathers_in_bf16": self.dtypes.stream == torch.bfloat16}
        self.layout = Layout(**content["layout"], **options)
        self.resume_from = Layout(**content["resume_from"], **options) if content["resume_from"] else None
        self.layouts = [layout for layout in (self.resume_from, self.layout) if layout is not None]
        self.parameters: dict[str, Json] = {entry["name"]: entry for entry in self.model["parameters"]}
        files = (load(folder / f"batch-{step}.safetensors") for step in range(content["batches"]))
        self._batches = [{key: to_tensor(array) for key, array in file.items()} for file in files]

    def batch(self, step: int) -> dict[str, Tensor]:
        return self._batches[step % len(self._batches)]
