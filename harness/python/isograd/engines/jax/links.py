"""Moves arrays from one stage's mesh to another's."""

from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from isograd.engines.jax.stage import Stage


@cache
def _link(sender: Any, receiver: Any) -> tuple[NamedSharding, Any]:
    mesh = Mesh(np.array([sender, receiver]), ("side",))
    send = jax.shard_map(
        lambda own: jax.lax.ppermute(own, "side", [(0, 1)]), mesh=mesh, in_specs=P("side"), out_specs=P("side")
    )
    return NamedSharding(mesh, P("side")), jax.jit(send)


def move(array: Any, source: Stage, target: Stage, like: jax.ShapeDtypeStruct) -> Any:
    """`array` is None outside the source, and the result outside the target. `like` describes it on the target.

    All processes must make their moves in one order.
    """
    if source.own and target.own:
        return jax.device_put(array, like.sharding)
    if not source.own and not target.own:
        return None
    # device_put does not cross processes on CPUs. So each device joins its counterpart in a program.
    [own] = source.own or target.own
    [pair] = (pair for pair in zip(source.mesh.devices.flat, target.mesh.devices.flat, strict=True) if own in pair)
    sharding, send = _link(*pair)
    shape = like.sharding.shard_shape(like.shape)
    shard = array.addressable_data(0) if source.own else jnp.zeros(shape, like.dtype, device=own)
    shard = shard if shape else shard.reshape(1)
    sent = send(jax.make_array_from_single_device_arrays((2 * len(shard), *shard.shape[1:]), sharding, [shard]))
    if source.own:
        return None
    return jax.make_array_from_single_device_arrays(
        like.shape, like.sharding, [sent.addressable_data(0).reshape(shape)]
    )
