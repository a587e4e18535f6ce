"""A case's exported weights, batches and layout, which docs/trace.md describes."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from isograd import tensor_files
from isograd.launch import Json

IGNORED = -100


@dataclass
class Layout:
    pp: int
    dp_replicate: int
    dp_shard: int
    tp: int
    zero: int
    sp: bool
    recompute: bool
    schedule: str
    microbatches: int
    ranks: list[int]
    chunks: list[list[str]]
    units: list[list[str]]
    rows: list[list[list[int]]]

    @property
    def dp(self) -> int:
        return self.dp_replicate * self.dp_shard

    @property
    def fully_sharded(self) -> bool:
        return self.zero >= 2


class Inputs:
    def __init__(self, folder: Path) -> None:
        content = json.loads((folder / "inputs.json").read_text(encoding="utf-8"))
        self.case: Json = content["case"]
        self.model: Json = content["model"]
        self.optimizer: Json = content["optimizer"]
        self.layout = Layout(**content["layout"])
        self.resume_from = Layout(**content["resume_from"]) if content["resume_from"] else None
        self.parameters: dict[str, Json] = {entry["name"]: entry for entry in self.model["parameters"]}
        self.dtype = torch.float64 if self.case["precision"] == "fp64" else torch.float32
        self.weights = tensor_files.load(folder / "weights.safetensors")
        self._batches = [tensor_files.load(folder / f"batch-{step}.safetensors") for step in range(content["batches"])]

    def batch(self, step: int) -> dict[str, Tensor]:
        return self._batches[step % len(self._batches)]
