"""One small network, in each of the ways in which JAX scripts are made parallel."""

import argparse
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

parser = argparse.ArgumentParser()
parser.add_argument("style", choices=["pmap", "shard_map", "outside", "auto", "explicit", "fsdp", "tp", "eager"])
parser.add_argument("--mistake", default="")
parser.add_argument("--dtype", default="float32")
parser.add_argument("--steps", type=int, default=12)
parser.add_argument("--batch", type=int, default=24)
for switch in ("processes", "scan", "accumulate", "frozen", "bare", "two", "per-device"):
    parser.add_argument(f"--{switch}", action="store_true")
args = parser.parse_args()
style, mistake = args.style, args.mistake
jax.config.update("jax_enable_x64", args.dtype == "float64")
if args.processes:
    jax.distributed.initialize()

count = jax.device_count()
used = max(1, count // 2) if mistake == "half-mesh" else count
kind = AxisType.Explicit if style == "explicit" else AxisType.Auto
mesh = jax.make_mesh((used,), ("d",), (kind,), devices=jax.devices()[:used])
random = np.random.default_rng(jax.process_index() if mistake == "seed-by-process" else 0)
master = np.float64 if args.dtype == "float64" else np.float32
shapes = {"up": (12, 48), "bias": (48,), "down": (48, 8)}
parameters = {name: (0.3 * random.normal(size=shape)).astype(master) for name, shape in shapes.items()}
frozen = (np.eye(12) + 0.1 * random.normal(size=(12, 12))).astype(master)
tall = random.normal(size=(64, 48)).astype(master) / 64

rate = 0.1 * (count if mistake == "lr-by-devices" else 1)
if style in ("fsdp", "tp"):
    # A global norm would need a psum, which Optax's clipping lacks.
    clipping = optax.clip_by_global_norm(0.05) if mistake == "local-norm" else optax.identity()
    optimizer = optax.chain(clipping, optax.sgd(rate, 0.9))
elif args.bare:
    optimizer = optax.adam(rate / 10)
else:
    schedule = optax.linear_schedule(rate / 10, 0, 20)
    optimizer = optax.chain(optax.clip_by_global_norm(0.25), optax.adamw(schedule))

specs = dict.fromkeys(shapes, P())
if style in ("fsdp", "auto", "explicit") and mistake != "batch-not-split":
    specs = dict.fromkeys(shapes, P("d"))
if style == "tp":
    specs = {"up": P(None, "d"), "bias": P("d"), "down": P("d")}
rows = P() if style == "tp" or mistake == "batch-not-split" else P("d")


def loss(p, extra, x, y):
    if style == "fsdp":
        p = jax.tree.map(partial(jax.lax.all_gather, axis_name="d", tiled=True), p)
    if style == "explicit":
        p = jax.sharding.reshard(p, P())
    p, x = jax.tree.map(lambda a: a.astype(args.dtype), (p, x @ extra[0] if args.frozen else x))
    hidden = jnp.tanh(x @ p["up"] + p["bias"] + (extra[1].sum(0) if args.frozen else 0))
    logits = hidden @ p["down"]
    if style == "tp" and mistake != "no-psum":
        logits = jax.lax.psum(logits, "d")
    return -(jax.nn.log_softmax(logits.astype(master)) * jax.nn.one_hot(y, 8)).sum(-1).mean()


def gradients_of(p, extra, x, y):
    if style == "outside":
        total = jax.lax.psum if mistake == "psum" else jax.lax.pmean
        shards = (P(), P(), rows, rows)
        mean = jax.shard_map(lambda *own: total(loss(*own), "d"), mesh=mesh, in_specs=shards, out_specs=P())
        return jax.grad(mean)(p, extra, x, y)
    if args.accumulate:
        halves = [jax.grad(loss)(p, extra, x[half::2], y[half::2]) for half in range(2)]
        gradients = jax.tree.map(lambda a, b: (a + b) / 2, *halves)
    else:
        gradients = jax.value_and_grad(lambda p: loss(p, extra, x, y))(p)[1]
    if style == "fsdp":
        return jax.tree.map(lambda g: g / jax.lax.axis_size("d"), gradients)
    if style not in ("pmap", "shard_map") or mistake == "no-pmean":
        return gradients
    summed = jax.lax.psum(gradients, "d") if mistake == "psum" else jax.lax.pmean(gradients, "d")
    return summed | ({"bias": gradients["bias"]} if mistake == "bias-left-out" else {})


def update(p, state, gradients):
    updates, state = optimizer.update(gradients, state, None if args.bare else p)
    if args.two:
        optax.sgd(0.1).update({"other": gradients["up"]}, optax.sgd(0.1).init({"other": p["up"]}))
    return optax.apply_updates(p, updates), state


def step(p, state, extra, x, y):
    if style == "shard_map":
        reduced = jax.shard_map(
            gradients_of, mesh=mesh, in_specs=(P(), P(), rows, rows), out_specs=P(), check_vma=False
        )
        return update(p, state, reduced(p, extra, x, y))
    return update(p, state, gradients_of(p, extra, x, y))


def put(tree, spec):
    def one(values, own):
        values = np.asarray(values)
        return jax.make_array_from_callback(values.shape, NamedSharding(mesh, own), lambda index: values[index])

    return jax.tree.map(one, tree, jax.tree.broadcast(spec, tree, is_leaf=lambda node: isinstance(node, P)))


state, extra = optimizer.init(parameters), (frozen, tall)
state_specs = optax.tree.map_params(optimizer, lambda _, spec: spec, state, specs, transform_non_params=lambda _: P())
data, batch = np.random.default_rng(1), args.batch * (count if args.per_device else 1)
xs, ys = data.normal(size=(args.steps, batch, 12)).astype(master), data.integers(8, size=(args.steps, batch))

if style == "pmap":
    train = jax.pmap(step, "d", devices=jax.devices()[:used])
    parameters, state, extra = jax.tree.map(lambda a: np.stack([a] * used), (parameters, state, extra))
    for x, y in zip(xs, ys, strict=True):
        x, y = (np.stack([a] * used if mistake == "same-batch" else np.split(a, used)) for a in (x, y))
        parameters, state = train(parameters, state, extra, x, y)
    raise SystemExit

if style in ("fsdp", "tp"):
    shards = (specs, state_specs, P(), rows, rows)
    step = jax.shard_map(step, mesh=mesh, in_specs=shards, out_specs=shards[:2])
parameters, state, extra = put(parameters, specs), put(state, state_specs), put(extra, P())
if style == "explicit":
    jax.set_mesh(mesh)
if args.scan:
    run = jax.jit(lambda carry, extra, *all_: jax.lax.scan(lambda own, xy: (step(*own, extra, *xy), 0), carry, all_))
    jax.block_until_ready(run((parameters, state), extra, *put((xs, ys), P(None, *rows))))
else:
    train = step if style == "eager" else jax.jit(step, donate_argnums=(0, 1))
    for x, y in zip(xs, ys, strict=True):
        parameters, state = train(parameters, state, extra, *put((x, y), rows))
    jax.block_until_ready(parameters)
