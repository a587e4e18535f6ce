"""Data parallelism by hand in JAX, with Flax and Optax. Check it with `isograd verify -n 4 examples/with_jax.py`."""

import argparse
from typing import Any

import jax
import numpy as np
import optax
from flax import linen as nn
from flax.training.train_state import TrainState
from jax.sharding import PartitionSpec as P

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--mistake", action="store_true", help="never average the gradients")
mistake = parser.parse_args().mistake

model = nn.Sequential([nn.Dense(64), nn.gelu, nn.Dense(10)])
parameters = model.init(jax.random.key(0), np.zeros((1, 16), np.float32))
state = TrainState.create(apply_fn=model.apply, params=parameters, tx=optax.adamw(1e-2))
mesh = jax.sharding.Mesh(jax.devices(), ("data",))


def step(state: Any, x: jax.Array, y: jax.Array) -> Any:
    def loss(parameters: Any) -> Any:
        return optax.softmax_cross_entropy_with_integer_labels(state.apply_fn(parameters, x), y).mean()

    gradients = jax.grad(loss)(state.params)
    return state.apply_gradients(grads=gradients if mistake else jax.lax.pmean(gradients, "data"))


specs = P(), P("data"), P("data")
train = jax.jit(jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=P(), check_vma=False))
random = np.random.default_rng(0)
for _ in range(20):
    state = train(state, random.normal(size=(32, 16)).astype(np.float32), random.integers(10, size=32))
