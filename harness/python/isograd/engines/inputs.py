"""A case's first weights, batches and layout, which docs/trace.md describes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Generic, TypeVar

from isograd.engines.exporter import Exporter
from isograd.trace.files import Json, read_json
from isograd.trace.safetensors import Array, load

IGNORED = -100


@dataclass
class ExportedLayout:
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
    tasks: list[Json]
    units: list[list[str]]
    rows: list[list[list[int]]]

    @property
    def degrees(self) -> list[int]:
        return [getattr(self, axis) for axis in self.axes]


LayoutT = TypeVar("LayoutT", bound=ExportedLayout)
TensorT = TypeVar("TensorT")


class ExportedInputs(Generic[LayoutT, TensorT]):
    def __init__(
        self,
        folder: Path,
        config: Json,
        exporter: Exporter,
        make_layout: Callable[..., LayoutT],
        make_tensor: Callable[[Array], TensorT],
    ) -> None:
        self.read_blocks = partial(exporter.read_weights, config)
        self.fault: str | None = config.get("inject")
        content = read_json(folder / "inputs.json")
        self.case: Json = content["case"]
        self.trace_version: int = content["trace_version"]
        self.model: Json = content["model"]
        self.optimizer: Json = content["optimizer"]
        self.layout = make_layout(**content["layout"])
        self.resume_from = make_layout(**content["resume_from"]) if content["resume_from"] else None
        self.layouts = [layout for layout in (self.resume_from, self.layout) if layout is not None]
        self.parameters: dict[str, Json] = {entry["name"]: entry for entry in self.model["parameters"]}
        files = (load(folder / f"batch-{step}.safetensors") for step in range(content["batches"]))
        self._batches = [{key: make_tensor(array) for key, array in file.items()} for file in files]

    def batch(self, step: int) -> dict[str, TensorT]:
        return self._batches[step % len(self._batches)]
