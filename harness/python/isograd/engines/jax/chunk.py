"""Forward and backward of a run of segments: the whole model, or a pipeline's part of it."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from isograd.engines.jax.meter import Meter, Program
from isograd.engines.jax.model import Segment
from isograd.engines.jax.stage import GRADIENT, ROWS, Arrays, Stage


class Chunk:
    """`x` is None in the first chunk. In the last, forward gives each row's loss, and backward takes their weight."""

    def __init__(self, stage: Stage, segments: list[str], rows: int, meter: Meter) -> None:
        self.stage, self.segments = stage, segments
        inputs, layout = stage.inputs, stage.inputs.layout
        self.names = list(dict.fromkeys(name for segment in segments for name in inputs.names_in(segment)))
        self.trained = [name for name in self.names if inputs.parameters[name]["trains"]]
        self.is_last = "head" in segments
        # Only GPipe has other work between the last chunk's forward and its backward.
        self.is_fused = self.is_last and (layout.pp == 1 or layout.schedule != "gpipe")
        stream = stage.stream(rows).sharding
        sums = {name: stage.sharding_of(name, GRADIENT) for name in self.trained}
        y, dx = stage.sharding(ROWS) if self.is_last else stream, None if "embed" in segments else stream
        program = partial(Program, stage=stage, meter=meter)
        self.zeros = program(self._zeros, out_shardings=sums)
        self.forward = program(self._forward, out_shardings=(y, None))
        self.backward = program(self._backward, out_shardings=(sums, dx), donate_argnames="sums")
        self.both = program(self._both, out_shardings=(y, sums, dx), donate_argnames="sums")

    def _zeros(self) -> Arrays:
        return {
            name: jnp.zeros(self.stage.like(name, GRADIENT).shape, self.stage.inputs.master) for name in self.trained
        }

    def _segment(self, prefix: str, weights: Arrays, batch: Arrays, x: Array) -> Array:
        return Segment(self.stage, prefix, weights, batch)(x)

    def _apply(self, batch: Arrays, weights: Arrays, x: Array | None) -> Array:
        x = batch["inputs"] if x is None else x
        for prefix in self.segments:
            segment = partial(self._segment, prefix)
            if self.stage.inputs.layout.recompute and prefix.startswith("layers."):
                segment = jax.checkpoint(segment)
            elif not self.is_fused:
                # All that crosses from one program to the next is written out, where XLA would have fused it away.
                segment = jax.checkpoint(segment, policy=jax.checkpoint_policies.dots_saveable, prevent_cse=False)
            x = segment({name: weights[name] for name in self.stage.inputs.names_in(prefix)}, batch, x)
        return x

    def _forward(self, weights: Arrays, x: Array | None, batch: Arrays) -> tuple[Array, Any]:
        y, pullback = jax.vjp(partial(self._apply, batch), weights, x)
        # Or each micro-batch would keep a copy of the weights.
        pullback.args_res[0] = {
            name: None if isinstance(kept, Array) else kept for name, kept in pullback.args_res[0].items()
        }
        return y, pullback

    def _backward(self, weights: Arrays, pullback: Any, dy: Array, sums: Arrays | None) -> tuple[Arrays, Array | None]:
        """Adds to `sums`, if a step has several passes."""
        pullback.args_res[0] = {
            name: weights[name] if kept is None else kept for name, kept in pullback.args_res[0].items()
        }
        gradients, dx = pullback(dy)
        return {name: gradients[name] if sums is None else sums[name] + gradients[name] for name in self.trained}, dx

    def _both(
        self, weights: Arrays, x: Array | None, batch: Arrays, dy: Array, sums: Arrays | None
    ) -> tuple[Array, Arrays, Array | None]:
        y, pullback = self._forward(weights, x, batch)
        return y, *self._backward(weights, pullback, dy, sums)
