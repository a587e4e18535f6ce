"""A case's first weights, batches and layout, in PyTorch's terms."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from isograd.engines.exporter import Exporter
from isograd.engines.inputs import ExportedInputs, ExportedLayout
from isograd.pytorch.tensors import to_tensor
from isograd.trace.files import Json
from isograd.trace.steps import Region


@dataclass
class Layout(ExportedLayout):
    gathers_in_bf16: bool

    @property
    def grid(self) -> Tensor:
        return torch.tensor(self.ranks).view(self.degrees)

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


class Inputs(ExportedInputs[Layout, Tensor]):
    def __init__(self, folder: Path, config: Json, exporter: Exporter) -> None:
        make_layout = partial(Layout, gathers_in_bf16=config.get("comm_precision") == "bf16")
        super().__init__(folder, config, exporter, make_layout, to_tensor)
        self.dtypes = Dtypes.of(self.case)

    def read_weights(self, name: str, region: Region, out: Tensor) -> None:
        """Fills `out`, which may be on any device, with a block of a parameter's first values."""
        for rows, values in self.read_blocks(name, region):
            out[rows] = torch.frombuffer(values, dtype=torch.float32).view(out[rows].shape)
