"""Reads and replaces arrays inside traced code, through host callbacks."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from isograd.jax.arrays import Host
from isograd.trace.steps import Region

Leaves = dict[str, Any]


def is_float(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray) and bool(jnp.issubdtype(leaf.dtype, jnp.floating))


def _name(path: tuple[Any, ...]) -> str:
    return str(jax.tree_util.keystr(path, simple=True, separator=".")) or "parameter"


def leaves_of(tree: Any) -> Leaves:
    """Its floating-point arrays, by their paths."""
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree) if is_float(leaf)}


def with_leaves(tree: Any, leaves: Leaves) -> Any:
    return jax.tree.map_with_path(lambda path, leaf: leaves.get(_name(path), leaf), tree)


def manual_mesh() -> Any:
    """That of the shard_map or pmap around this code, if there is one."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh if mesh.manual_axes else None


def mesh_of(leaves: list[Any]) -> Any:
    if (manual := manual_mesh()) is not None:
        return manual
    shardings = [
        (jax.typeof(x) if isinstance(x, jax.core.Tracer) else x).sharding for x in leaves if isinstance(x, jax.Array)
    ]
    meshes = [*(own.mesh for own in shardings if isinstance(own, NamedSharding)), jax.sharding.get_abstract_mesh()]
    return next((mesh for mesh in meshes if not mesh.empty), None)


def observe(listener: Callable[[int | None, list[Host]], None], leaves: list[Any]) -> None:
    """Each device calls `listener` with its place in the mesh and its values: shards in manual code, and else whole.

    Where no mesh is known, there is one call, with no place.
    """

    def call(place: Any, *values: Any) -> None:
        listener(int(np.asarray(place)) if np.asarray(place) >= 0 else None, [np.array(value) for value in values])

    def each(*values: Any) -> None:
        jax.debug.callback(call, -1 if mesh is None else jax.lax.axis_index(mesh.axis_names), *values)

    mesh, function = mesh_of(leaves), each
    if mesh is not None and not mesh.manual_axes:
        # JAX would call back on one device. But copies that it takes for equal differ if a pmean is missing.
        function = jax.shard_map(each, mesh=mesh, in_specs=P(), out_specs=None, check_vma=False)
        if mesh.explicit_axes:
            leaves = [jax.sharding.reshard(leaf, NamedSharding(mesh, P())) for leaf in leaves]
    # Eager code then runs an executable too, after which the recorder has its turn.
    jax.jit(function)(*leaves)


def replace(supplier: Callable[[list[Host]], list[Host]], leaves: list[Any]) -> list[Any]:
    """Only on one device."""

    def call(*values: Any) -> list[Host]:
        own = [np.asarray(value) for value in values]
        return [np.asarray(new, old.dtype) for new, old in zip(supplier(own), own, strict=True)]

    def swap(*values: Any) -> list[Any]:
        shapes = [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in values]
        # The selection gives a new array the old one's sharding, and the axes over which it varies.
        return [jnp.where(True, new, old) for new, old in zip(io_callback(call, shapes, *values), values, strict=True)]

    return list(jax.jit(swap)(*leaves))


def axes_of(entry: Any) -> tuple[str, ...]:
    """Those that one entry of a PartitionSpec names."""
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def coordinates(mesh: Any, place: int) -> dict[str, int]:
    return dict(zip(mesh.axis_names, map(int, np.unravel_index(place, mesh.axis_sizes)), strict=True))


def region_of(extent: tuple[int, ...], spec: Any, mesh: Any, place: int | None) -> Region:
    """Of the shard that shard_map gives the device at that place."""
    shape, offset = list(extent), [0] * len(extent)
    for dim, axes in enumerate(map(axes_of, spec or ())):
        sizes = [mesh.shape[axis] for axis in axes]
        if axes:
            own = coordinates(mesh, place or 0)
            offset[dim] = extent[dim] * int(np.ravel_multi_index([own[axis] for axis in axes], sizes))
            shape[dim] *= math.prod(sizes)
    return Region.block(shape, offset, extent)
