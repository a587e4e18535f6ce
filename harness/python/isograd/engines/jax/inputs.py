"""A case's first weights, batches and layout, in NumPy's terms."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np

from isograd.engines.exporter import Exporter
from isograd.engines.inputs import ExportedInputs, ExportedLayout
from isograd.jax.arrays import Host, to_numpy
from isograd.trace.files import Json


class Inputs(ExportedInputs[ExportedLayout, Host]):
    def __init__(self, folder: Path, config: Json, exporter: Exporter) -> None:
        super().__init__(folder, config, exporter, ExportedLayout, to_numpy)
        # The casting policy of reference/precision.hpp.
        self.master = np.dtype(np.float64 if self.case["precision"] == "fp64" else np.float32)
        self.working = np.dtype(jnp.bfloat16) if self.case["precision"] == "bf16" else self.master

    def names_in(self, segment: str) -> list[str]:
        """The parameters that a segment reads."""
        others = {"embed": "position.weight", "head": "embed.weight" if self.model["tied"] else None}
        return [name for name in self.parameters if name.startswith(f"{segment}.") or name == others.get(segment)]
