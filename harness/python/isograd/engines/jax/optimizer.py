"""A stage's Optax optimizer, with clipping by the norm of all stages."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from isograd.engines.jax.meter import Meter, Program
from isograd.engines.jax.stage import PARAMETER, STATE, Arrays, Stage


class Optimizer:
    def __init__(self, stage: Stage, trained: list[str], meter: Meter) -> None:
        self._stage, self._settings = stage, stage.inputs.optimizer
        self.trained = trained
        likes = {name: stage.like(name, PARAMETER) for name in trained}
        init = self._transformation(0.0).init
        state = jax.tree.map_with_path(self._sharding, jax.eval_shape(init, likes))
        weights = {name: like.sharding for name, like in likes.items()}
        self.init = Program(init, stage, meter, out_shardings=state)
        self.add_squares = Program(self._add_squares, stage, meter, out_shardings=stage.sharding())
        self.update = Program(self._update, stage, meter, out_shardings=(weights, state), donate_argnums=(0, 1))

    def _sharding(self, path: tuple[Any, ...], leaf: Any) -> Any:
        return self._stage.sharding_of(path[-1].key, STATE) if leaf.ndim else self._stage.sharding()

    def _transformation(self, lr: Array | float) -> Any:
        settings = self._settings
        mask = {name: self._stage.inputs.parameters[name]["decays"] for name in self.trained}
        if settings["kind"] == "sgd":
            decay = optax.add_decayed_weights(settings["weight_decay"], mask)
            return optax.chain(decay, optax.sgd(lr, settings["momentum"] or None))
        return optax.adamw(
            lr, *settings["betas"], settings["epsilon"], weight_decay=settings["weight_decay"], mask=mask
        )

    @staticmethod
    def _add_squares(earlier: Array, gradients: Arrays) -> Array:
        return sum((jnp.square(gradient).sum() for gradient in gradients.values()), earlier)

    def _update(self, weights: Arrays, state: Any, gradients: Arrays, squares: Array, lr: Array) -> tuple[Arrays, Any]:
        # optax.clip_by_global_norm would see one stage, and lacks the 1e-6 of PyTorch's rule.
        if (limit := self._settings["clip_norm"]) > 0:
            factor = jnp.minimum(1, limit / (jnp.sqrt(squares) + 1e-6))
            gradients = {name: gradient * factor for name, gradient in gradients.items()}
        updates, state = self._transformation(lr).update(gradients, state, weights)
        return optax.apply_updates(weights, updates), state
