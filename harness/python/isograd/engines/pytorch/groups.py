"""A layout's device mesh and process groups."""

import itertools

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from isograd.engines.pytorch.inputs import Layout


def _by_experts(ranks: torch.Tensor, expert_groups: list[list[int]]) -> torch.Tensor:
    """For each place in an expert group, the part of the mesh that has it."""
    parts = []
    for members in torch.tensor(expert_groups).T:
        has_them = torch.isin(ranks, members)
        replicas = int(has_them[0, :, :, 0].any(1).sum())
        parts.append(ranks[has_them].view(len(ranks), replicas, -1, ranks.shape[3]))
    return torch.stack(parts)


class Groups:
    """Every rank of the launch builds them, even one that the layout leaves out."""

    def __init__(self, device_type: str, layout: Layout, number: int) -> None:
        self.member = dist.get_rank() < len(layout.ranks)
        self._device_type, self._number = device_type, number
        self._owned: list[dist.ProcessGroup] = []
        grid = layout.grid
        # Along each of the layout's axes.
        self.place = dict(zip(layout.axes, grid.eq(dist.get_rank()).nonzero().flatten().tolist(), strict=False))
        ranks = grid.view(layout.pp, layout.replicas, layout.shards, layout.tp)
        self._mesh = self._new_mesh(ranks, ["pp", "dp_replicate", "dp_shard", "tp"])
        self.all = self._new_group(ranks, [0, 1, 2, 3], "world")
        self.data_parallel = None
        if layout.replicas > 1 and layout.shards > 1:
            self.data_parallel = self._new_group(ranks, [1, 2], "dp_replicate+dp_shard")
        elif layout.dp > 1 and self.member:
            self.data_parallel = self.along("dp_shard" if layout.shards > 1 else "dp_replicate")
        # The first and the last stage both hold a tied embedding.
        self.tied = self._new_group(ranks[[0, -1]], [0], "tied") if layout.pp > 1 else None
        self.context = self._new_group(grid, [layout.axes.index("cp")], "cp") if layout.cp > 1 else None
        self.experts = self._new_group(torch.tensor(layout.expert_groups), [1], "ep") if layout.ep > 1 else None
        self._expert_mesh = None
        if 1 < layout.ep < layout.dp:
            axes = ["ep", "pp", "expert_replicate", "expert_shard", "tp"]
            self._expert_mesh = self._new_mesh(_by_experts(ranks, layout.expert_groups), axes)

    def _name(self, axis: str) -> str:
        # DTensor's caches take meshes with equal ranks and names for the same, and would use destroyed groups.
        return f"{axis}#{self._number}"

    def _new_mesh(self, ranks: torch.Tensor, axes: list[str]) -> DeviceMesh:
        mesh = DeviceMesh(self._device_type, ranks, mesh_dim_names=tuple(map(self._name, axes)))
        self._owned += mesh.get_all_groups() if self.member else []
        return mesh

    def _new_group(self, ranks: torch.Tensor, dims: list[int], name: str) -> dist.ProcessGroup | None:
        """The ranks that differ from this one only along `dims`."""
        members = ranks.movedim(dims, list(range(-len(dims), 0))).flatten(-len(dims))
        group = dist.new_subgroups_by_enumeration(members.reshape(-1, members.shape[-1]).tolist(), group_desc=name)[0]
        if not isinstance(group, dist.ProcessGroup):
            return None
        self._owned.append(group)
        return group

    def same_experts(self) -> DeviceMesh | None:
        """The replicas and shards of this rank's experts. None if it alone has them."""
        if self._expert_mesh is None:
            return None
        return self._expert_mesh[self._name("expert_replicate"), self._name("expert_shard")]

    def mesh(self, *axes: str) -> DeviceMesh:
        return self._mesh[tuple(map(self._name, axes))]

    def along(self, axis: str) -> dist.ProcessGroup:
        return self._mesh.get_group(self._name(axis))

    def destroy(self) -> None:
        # An axis that spans the launch uses the default group.
        for group in dict.fromkeys(self._owned):
            if group is not dist.group.WORLD:
                dist.destroy_process_group(group)


class GroupCache:
    """Each NCCL communicator holds GPU memory, so a launch keeps only those of the case that it is running."""

    def __init__(self, device_type: str) -> None:
        self._device_type, self._numbers = device_type, itertools.count()
        self._groups: dict[object, Groups] = {}

    def of(self, layout: Layout) -> Groups:
        if layout.placement not in self._groups:
            self._groups[layout.placement] = Groups(self._device_type, layout, next(self._numbers))
        return self._groups[layout.placement]

    def keep_only(self, layouts: list[Layout]) -> None:
        for key in [key for key in self._groups if all(key != layout.placement for layout in layouts)]:
            self._groups.pop(key).destroy()
