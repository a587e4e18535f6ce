"""A layout's device mesh and process groups."""

import itertools

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from isograd.engine.inputs import Layout

AXES = ("pp", "dp_replicate", "dp_shard", "tp")


class Groups:
    """Every rank of the launch builds them, also one that the layout leaves out."""

    def __init__(self, device_type: str, ranks: torch.Tensor, number: int) -> None:
        self.member = dist.get_rank() < ranks.numel()
        # DTensor's caches take meshes with equal ranks and names for the same, and would use destroyed groups.
        self._names = {axis: f"{axis}#{number}" for axis in AXES}
        self._mesh = DeviceMesh(device_type, ranks, mesh_dim_names=tuple(self._names.values()))
        self._owned = self._mesh.get_all_groups() if self.member else []
        self.all = self._own(ranks.view(1, -1), "world")
        both = ranks.shape[1] > 1 and ranks.shape[2] > 1
        self._dp = (
            self._own(ranks.permute(0, 3, 1, 2).flatten(2).flatten(0, 1), "dp_replicate+dp_shard") if both else None
        )
        # The first and the last stage, which both hold a tied embedding.
        self.tied = self._own(ranks[[0, -1]].flatten(1).T, "tied") if ranks.shape[0] > 1 else None

    def _own(self, members: torch.Tensor, name: str) -> dist.ProcessGroup | None:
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

    def data_parallel(self) -> dist.ProcessGroup:
        return self._dp or self.along("dp_shard" if self._mesh.size(2) > 1 else "dp_replicate")

    def destroy(self) -> None:
        # An axis that spans the launch uses the default group.
        for group in dict.fromkeys(self._owned):
            if group is not dist.group.WORLD:
                dist.destroy_process_group(group)


class GroupCache:
    """Each NCCL communicator holds GPU memory, so a launch keeps only those of the case that it is running."""

    def __init__(self, device_type: str) -> None:
        self._device_type = device_type
        self._numbers = itertools.count()
        self._groups: dict[tuple[tuple[int, ...], tuple[int, ...]], Groups] = {}

    @staticmethod
    def _key(layout: Layout) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return (layout.pp, layout.dp_replicate, layout.dp_shard, layout.tp), tuple(layout.ranks)

    def of(self, layout: Layout) -> Groups:
        shape, ranks = key = self._key(layout)
        if key not in self._groups:
            self._groups[key] = Groups(self._device_type, torch.tensor(ranks).view(shape), next(self._numbers))
        return self._groups[key]

    def keep_only(self, layouts: list[Layout]) -> None:
        for key in [key for key in self._groups if key not in map(self._key, layouts)]:
            self._groups.pop(key).destroy()
