"""Flax's two module systems, with dropout, BatchNorm and accumulation."""

import argparse
import os
from functools import partial

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4"

import jax
import numpy as np
import optax
from flax import jax_utils, linen, nnx
from flax.training import common_utils, train_state
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

parser = argparse.ArgumentParser()
parser.add_argument("system", choices=["linen", "nnx"])
parser.add_argument("--mistake", default="")
parser.add_argument("--dropout", type=float, default=0.0)
parser.add_argument("--every", type=int, default=1)
args = parser.parse_args()

optimizer = optax.adamw(1e-2)
if args.every > 1:
    optimizer = optax.MultiSteps(optimizer, args.every)
data = np.random.default_rng(0)
batches = [(data.integers(50, size=(16, 6)), data.integers(50, size=(16, 6))) for _ in range(10)]


def cross_entropy(logits, targets):
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()


class Linen(linen.Module):
    @linen.compact
    def __call__(self, ids):
        x = linen.Embed(50, 32)(ids)
        x = x + linen.MultiHeadDotProductAttention(4, dropout_rate=args.dropout, deterministic=False)(x)
        axis = None if self.is_initializing() or args.mistake == "local-statistics" else "batch"
        x = linen.BatchNorm(use_running_average=False, axis_name=axis)(x)
        return linen.Dense(50)(linen.Dropout(args.dropout, deterministic=False)(linen.gelu(x)))


class Nnx(nnx.Module):
    def __init__(self, rngs):
        self.embed, self.head = nnx.Embed(50, 32, rngs=rngs), nnx.Linear(32, 50, rngs=rngs)
        self.layers = nnx.List([nnx.Linear(32, 32, rngs=rngs) for _ in range(11)])
        self.norm, self.dropout = nnx.BatchNorm(32, rngs=rngs), nnx.Dropout(args.dropout, rngs=rngs)

    def __call__(self, ids):
        x = self.embed(ids)
        for layer in self.layers:
            x = x + 0.3 * nnx.gelu(layer(x))
        return self.head(self.dropout(self.norm(x)))


@partial(jax.pmap, axis_name="batch")
def linen_step(state, statistics, key, ids, targets):
    def loss(parameters):
        variables = {"params": parameters, "batch_stats": statistics}
        logits, changed = state.apply_fn(variables, ids, rngs={"dropout": key}, mutable="batch_stats")
        return cross_entropy(logits, targets), changed["batch_stats"]

    gradients, statistics = jax.grad(loss, has_aux=True)(state.params)
    total = jax.lax.psum if args.mistake == "psum" else jax.lax.pmean
    return state.apply_gradients(grads=total(gradients, "batch")), statistics


@nnx.jit
def nnx_step(model, optimizer, ids, targets):
    optimizer.update(model, nnx.grad(lambda model: cross_entropy(model(ids), targets))(model))


if args.system == "linen":
    variables = Linen().init(jax.random.key(0), batches[0][0])
    state = train_state.TrainState.create(apply_fn=Linen().apply, params=variables["params"], tx=optimizer)
    state, statistics = jax_utils.replicate((state, variables["batch_stats"]))
    for step, batch in enumerate(batches):
        keys = jax.random.split(jax.random.key(step), jax.device_count())
        state, statistics = linen_step(state, statistics, keys, *common_utils.shard(batch))
else:
    mesh = jax.make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)
    model = Nnx(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optimizer, wrt=nnx.Param)
    nnx.update((model, optimizer), jax.device_put(nnx.state((model, optimizer)), NamedSharding(mesh, P())))
    model.head.kernel[...] = jax.device_put(model.head.kernel[...], NamedSharding(mesh, P(None, "model")))
    for batch in batches:
        nnx_step(model, optimizer, *jax.device_put(batch, NamedSharding(mesh, P("data"))))
