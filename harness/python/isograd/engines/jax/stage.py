"""A pipeline stage's mesh, and how arrays lie on it. Without a pipeline there is one stage."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from isograd.engines.jax.inputs import Inputs
from isograd.jax.arrays import Host
from isograd.trace.steps import Region

AXES = ("dp_replicate", "dp_shard", "tp")
ROWS = ("dp_replicate", "dp_shard")
# The ZeRO stage from which each kind of array is sharded.
STATE, GRADIENT, PARAMETER, GATHERED = 1, 2, 3, 4

Arrays = dict[str, jax.Array]


def _region(shape: list[int], index: tuple[slice, ...]) -> Region:
    """The part of a shard that is no padding."""
    spans = [range(size)[part] for size, part in zip(shape, index, strict=True)]
    return Region.block(shape, [span.start for span in spans], [len(span) for span in spans])


class Stage:
    def __init__(self, inputs: Inputs, devices: Host) -> None:
        self.inputs = inputs
        self.mesh = Mesh(devices, AXES)
        self.own: list[Any] = [device for device in devices.flat if device.process_index == jax.process_index()]

    def sharding(self, *spec: Any) -> NamedSharding:
        return NamedSharding(self.mesh, P(*spec))

    def _axes(self, name: str, is_sharded: bool) -> list[tuple[str, ...]]:
        """Those that split each dim. ZeRO takes the dim that tensor parallelism leaves, if there is one."""
        entry = self.inputs.parameters[name]
        axes: list[tuple[str, ...]] = [("tp",) * (dim == entry["split_dim"]) for dim in range(len(entry["shape"]))]
        if is_sharded:
            axes[-1 if entry["split_dim"] == 0 else 0] += ("dp_shard",)
        return axes

    def sharding_of(self, name: str, kind: int) -> NamedSharding:
        return self.sharding(*(axes or None for axes in self._axes(name, self.inputs.layout.zero >= kind)))

    def like(self, name: str, kind: int) -> jax.ShapeDtypeStruct:
        """JAX shards an array only evenly, so a parameter is padded with zeros."""
        parts = [math.prod(self.mesh.shape[axis] for axis in axes) for axes in self._axes(name, True)]
        shape = [size + -size % count for size, count in zip(self.inputs.parameters[name]["shape"], parts, strict=True)]
        return jax.ShapeDtypeStruct(shape, self.inputs.master, sharding=self.sharding_of(name, kind))

    def stream(self, rows: int) -> jax.ShapeDtypeStruct:
        """What chunks hand each other."""
        inputs = self.inputs
        splits_tokens = inputs.layout.sp and inputs.case["seq_len"] % inputs.layout.tp == 0
        shape = rows, inputs.case["seq_len"], inputs.model["hidden"]
        return jax.ShapeDtypeStruct(shape, inputs.master, sharding=self.sharding(ROWS, "tp" if splits_tokens else None))

    def scalar(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((), self.inputs.master, sharding=self.sharding())

    def put(self, values: Host, *spec: Any) -> jax.Array:
        return jax.make_array_from_callback(values.shape, self.sharding(*spec), lambda index: values[index])

    def load(self, name: str) -> jax.Array:
        """A parameter's first values. Only this process's shards are read."""
        like = self.like(name, PARAMETER)

        def read(index: tuple[slice, ...]) -> Host:
            shard = np.zeros(like.sharding.shard_shape(like.shape), like.dtype)
            region = _region(self.inputs.parameters[name]["shape"], index)
            real = shard[tuple(map(slice, region.extent))]
            for rows, values in self.inputs.read_blocks(name, region):
                real[rows] = np.frombuffer(values, np.float32).reshape(real[rows].shape)
            return shard

        return jax.make_array_from_callback(like.shape, like.sharding, read)

    def pieces(self, name: str, array: jax.Array) -> Iterator[tuple[Any, Region, Host]]:
        """What each of this process's devices holds of a parameter or its gradient, as JAX itself says."""
        for shard in array.addressable_shards:
            region = _region(self.inputs.parameters[name]["shape"], shard.index)
            yield shard.device, region, np.asarray(shard.data)[tuple(map(slice, region.extent))]
