"""A layout's device mesh and process groups."""

import itertools
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from isograd.engines.pytorch.inputs import Layout


class Groups:
    """Every rank of the launch builds them, even one that the layout leaves out."""

    def __init__(self, device_type: str, ranks: torch.Tensor, axes: list[str], number: int) -> None:
        self.member = dist.get_rank() < ranks.numel()
        # DTensor's caches take meshes with equal ranks and names for the same, and would use destroyed groups.
        self._names = {axis: f"{axis}#{number}" for axis in axes}
        self._mesh = DeviceMesh(device_type, ranks, mesh_dim_names=tuple(self._names.values()))
        self._owned = self._mesh.get_all_groups() if self.member else []
        self.all = self._new_group(ranks, axes, "world")
        replicas = [axis for axis in ("dp_replicate", "dp_shard") if ranks.shape[axes.index(axis)] > 1]
        self.data_parallel = self._new_group(ranks, replicas, "+".join(replicas)) if len(replicas) > 1 else None
        if len(replicas) == 1 and self.member:
            self.data_parallel = self.along(replicas[0])
        # The first and the last stage both hold a tied embedding.
        self.tied = self._new_group(ranks[[0, -1]], ["pp"], "tied") if len(ranks) > 1 else None

    def _new_group(self, ranks: torch.Tensor, axes: Sequence[str], name: str) -> dist.ProcessGroup | None:
        """The ranks that differ from this one only along `axes`."""
        inner = ranks.movedim([list(self._names).index(axis) for axis in axes], list(range(-len(axes), 0)))
        members = inner.reshape(-1, inner.shape[-len(axes) :].numel())
        group = dist.new_subgroups_by_enumeration(members.tolist(), group_desc=name)[0]
        if not isinstance(group, dist.ProcessGroup):
            return None
        self._owned.append(group)
        return group

    def mesh(self, *axes: str) -> DeviceMesh:
        return self._mesh[tuple(self._names[axis] for axis in axes)]

    def along(self, axis: str) -> dist.ProcessGroup:
        return self._mesh.get_group(self._names[axis])

    def index(self, axis: str) -> int:
        return self._mesh.get_local_rank(self._names[axis])

    def destroy(self) -> None:
        # An axis that spans the launch uses the default group.
        for group in dict.fromkeys(self._owned):
            if group is not dist.group.WORLD:
                dist.destroy_process_group(group)


class GroupCache:
    """Each NCCL communicator holds GPU memory, so a launch keeps only those of the case that it is running."""

    def __init__(self, device_type: str) -> None:
        self._device_type, self._numbers = device_type, itertools.count()
        self._groups: dict[tuple[tuple[int, ...], tuple[int, ...]], Groups] = {}

    def of(self, layout: Layout) -> Groups:
        shape, ranks = key = layout.mesh
        if key not in self._groups:
            self._groups[key] = Groups(
                self._device_type, torch.tensor(ranks).view(shape), layout.axes, next(self._numbers)
            )
        return self._groups[key]

    def keep_only(self, layouts: list[Layout]) -> None:
        for key in [key for key in self._groups if all(key != layout.mesh for layout in layouts)]:
            self._groups.pop(key).destroy()
