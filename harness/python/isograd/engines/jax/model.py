"""The reference models as functions. They say where arrays lie, and XLA adds the collectives."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from isograd.engines.inputs import IGNORED
from isograd.engines.jax.stage import GATHERED, ROWS, Arrays, Stage


def _narrow_product(x: Array, narrow: Array, master: Array) -> Array:
    """Uses `narrow`, and gives `master` the gradient. Plain autodiff would sum that over the replicas in bf16."""
    return jnp.einsum("rti,oi->rto", x, narrow)


def _mixed_backward(saved: tuple[Array, Array], dy: Array) -> tuple[Array, None, Array]:
    x, narrow = saved
    return dy @ narrow, None, jnp.einsum("rto,rti->oi", dy, x, preferred_element_type=np.float32)


_mixed_product = jax.custom_vjp(_narrow_product)
_mixed_product.defvjp(lambda x, narrow, master: (_narrow_product(x, narrow, master), (x, narrow)), _mixed_backward)


class Segment:
    """One call of a segment, on one micro-batch."""

    def __init__(self, stage: Stage, prefix: str, weights: Arrays, batch: Arrays) -> None:
        self.stage, self.prefix, self.weights, self.batch = stage, prefix, weights, batch
        self.inputs, self.dims = stage.inputs, stage.inputs.model

    def __call__(self, x: Array) -> Array:
        """The head gives each row's summed loss, and the others the residual stream."""
        if self.prefix == "head":
            return self.loss(self.linear("embed" if self.dims["tied"] else "head", self.normed(x)))
        if self.prefix == "embed":
            return self.as_stream(self.dropout(self.embed(x), "embed"))
        core = self.attend if self.prefix.endswith(".attn") else self.feed_forward
        hidden = self.dropout(self.place(core(self.normed(x)), None, "tp"), f"{self.prefix}.hidden")
        update = self.as_stream(self.linear(f"{self.prefix}.out", hidden)).astype(x.dtype)
        return self.as_stream(x + self.dropout(update, f"{self.prefix}.residual"))

    def place(self, x: Array, tokens: str | None, features: str | None) -> Array:
        return jax.lax.with_sharding_constraint(x, self.stage.sharding(ROWS, tokens, features))

    def as_stream(self, x: Array) -> Array:
        return self.place(x, "tp" if self.inputs.layout.sp else None, None)

    def weight(self, name: str, narrow: bool = False) -> Array:
        """Gathered from its shards, and without its padding."""
        padded = self.weights[name].astype(self.inputs.working if narrow else self.inputs.master)
        gathered = jax.lax.with_sharding_constraint(padded, self.stage.sharding_of(name, GATHERED))
        return gathered[tuple(map(slice, self.inputs.parameters[name]["shape"]))]

    def linear(self, name: str, x: Array) -> Array:
        weight = self.weight(f"{name}.weight")
        if x.dtype == weight.dtype:
            y = jnp.einsum("rti,oi->rto", x, weight)
        else:
            y = _mixed_product(x, jax.lax.stop_gradient(self.weight(f"{name}.weight", narrow=True)), weight)
        if f"{name}.bias" not in self.weights:
            return y
        # In the master precision, or the bias's gradient would be summed in bf16.
        return (y + self.weight(f"{name}.bias")).astype(y.dtype)

    def dropout(self, x: Array, site: str) -> Array:
        """With the exported masks, which are the same in every layout."""
        rate = self.inputs.case["dropout"]
        return x if rate == 0 else jnp.where(self.batch[f"keep/{site}"], x / (1 - rate), 0)

    def norm(self, name: str, x: Array) -> Array:
        """RMSNorm in a Llama, and else LayerNorm."""
        is_centred = self.dims["family"] != "llama"
        x = x.astype(self.inputs.master)
        if is_centred:
            x = x - x.mean(-1, keepdims=True)
        x = x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.dims["norm_epsilon"])
        x = x * self.weight(f"{name}.weight")
        return x + self.weight(f"{name}.bias") if is_centred else x

    def normed(self, x: Array) -> Array:
        return self.place(self.norm(f"{self.prefix}.norm", x).astype(self.inputs.working), None, None)

    def positions(self) -> Array:
        return self.batch.get("positions", np.arange(self.inputs.case["seq_len"], dtype=np.int32)[None])

    def embed(self, ids: Array) -> Array:
        x = self.weight("embed.weight")[ids]
        return x + self.weight("position.weight")[self.positions()] if self.dims["positions"] else x

    def heads(self, name: str, x: Array) -> Array:
        """[rows, tokens, heads, head_dim]."""
        heads = self.place(self.linear(f"{self.prefix}.{name}", x), None, "tp")
        return heads.reshape(*x.shape[:2], -1, self.dims["head_dim"])

    def rotated(self, name: str, x: Array) -> Array:
        heads = self.heads(name, x)
        if self.dims["head_norms"]:
            heads = self.norm(f"{self.prefix}.{name}_norm", heads).astype(x.dtype)
        if self.dims["family"] != "llama":
            return heads
        angles = np.outer(np.arange(self.inputs.case["seq_len"]), self.dims["rope_frequencies"])[:, None]
        tables = (jnp.asarray(wave(angles) * self.dims["rope_gain"], self.inputs.master) for wave in (np.cos, np.sin))
        cos, sin = (table[self.positions()] for table in tables)
        first, second = jnp.split(heads, 2, -1)
        return jnp.concatenate((first * cos - second * sin, second * cos + first * sin), -1).astype(x.dtype)

    def attend(self, x: Array) -> Array:
        """By hand, since jax.nn.dot_product_attention takes its softmax in fp32, even of fp64."""
        q, k, v = self.rotated("q", x), self.rotated("k", x), self.heads("v", x)
        rows, tokens, groups, width = k.shape
        q = q.reshape(rows, tokens, groups, -1, width)
        scores = jnp.einsum("rqghd,rkgd->rghqk", q, k, preferred_element_type=self.inputs.master) / math.sqrt(width)
        keys = jnp.arange(tokens, dtype=np.int32)
        seen = keys <= keys[:, None]
        if "starts" in self.batch:
            seen = seen & (keys >= self.batch["starts"][:, None, None, :, None])
        shares = jax.nn.softmax(jnp.where(seen, scores, -jnp.inf)).astype(x.dtype)
        return jnp.einsum("rghqk,rkgd->rqghd", shares, v).reshape(rows, tokens, -1)

    def feed_forward(self, x: Array) -> Array:
        up = self.linear(f"{self.prefix}.up", x).astype(self.inputs.master)
        if self.dims["family"] != "llama":
            return jax.nn.gelu(up, approximate=True).astype(x.dtype)
        return (jax.nn.silu(self.linear(f"{self.prefix}.gate", x).astype(up.dtype)) * up).astype(x.dtype)

    def loss(self, logits: Array) -> Array:
        logits, targets = self.place(logits, None, "tp").astype(self.inputs.master), self.batch["targets"]
        # A comparison, unlike a gather, leaves the vocabulary split.
        is_target = jnp.arange(logits.shape[-1], dtype=np.int32) == targets[..., None]
        losses = -jnp.where(is_target, jax.nn.log_softmax(logits), 0).sum(-1)
        return jnp.where(targets == IGNORED, 0, losses).sum(-1)
