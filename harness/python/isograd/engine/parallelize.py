"""Applies PyTorch's parallelisms to a chunk, in order: tensor parallelism, compilation, data parallelism."""

from functools import cache

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_module
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel

from isograd.engine.inputs import Inputs, Layout
from isograd.engine.model import Attention, Chunk, Residual

AXES = ("pp", "dp_replicate", "dp_shard", "tp")


class Groups:
    """A layout's mesh and groups. Every rank of the launch builds it, also one that the layout leaves out."""

    def __init__(self, device_type: str, ranks: torch.Tensor) -> None:
        self.member = dist.get_rank() < ranks.numel()
        self.mesh = DeviceMesh(device_type, ranks, mesh_dim_names=AXES)
        self.all = self._own(ranks.view(1, -1), "world")
        both = ranks.shape[1] > 1 and ranks.shape[2] > 1
        self._dp = (
            self._own(ranks.permute(0, 3, 1, 2).flatten(2).flatten(0, 1), "dp_replicate+dp_shard") if both else None
        )
        # The first and the last stage, which both hold a tied embedding.
        self.tied = self._own(ranks[[0, -1]].flatten(1).T, "tied") if ranks.shape[0] > 1 else None

    @staticmethod
    def _own(members: torch.Tensor, name: str) -> dist.ProcessGroup | None:
        group = dist.new_subgroups_by_enumeration(members.tolist(), group_desc=name)[0]
        return group if isinstance(group, dist.ProcessGroup) else None

    def index(self, axis: str) -> int:
        return self.mesh.get_local_rank(axis)

    def data_parallel(self) -> dist.ProcessGroup:
        return self._dp or self.mesh.get_group("dp_shard" if self.mesh.size(2) > 1 else "dp_replicate")


@cache
def _groups(device_type: str, shape: tuple[int, ...], ranks: tuple[int, ...]) -> Groups:
    return Groups(device_type, torch.tensor(ranks).view(shape))


def groups_of(layout: Layout, device_type: str) -> Groups:
    """Groups are kept for the whole launch, since DTensor's caches refer to them by name."""
    return _groups(device_type, (layout.pp, layout.dp_replicate, layout.dp_shard, layout.tp), tuple(layout.ranks))


def split_tensors(chunk: Chunk, mesh: DeviceMesh, sp: bool) -> None:
    """Megatron's plan. Under sp the residual stream stays a DTensor, since its parts may be unequal."""
    stream = Shard(1) if sp else Replicate()
    plan: dict[str, ParallelStyle] = {}
    if chunk.embed is not None:
        plan["embed.tokens"] = RowwiseParallel(
            input_layouts=Replicate(), output_layouts=stream, use_local_output=not sp
        )
        if sp and chunk.embed.positions is not None:
            distribute_module(chunk.embed.positions, mesh)
    for path, segment in chunk.named_modules():
        if not isinstance(segment, Residual):
            continue
        even = isinstance(segment, Attention) or chunk.dims["ffn"] % mesh.size() == 0
        for name in {"q", "k", "v", "gate", "up"} & dict(segment.named_children()).keys():
            plan[f"{path}.{name}"] = ColwiseParallel(use_local_output=even)
        plan[f"{path}.enter"] = PrepareModuleInput(input_layouts=stream, desired_input_layouts=Replicate())
        plan[f"{path}.out"] = RowwiseParallel(output_layouts=stream, use_local_output=not sp)
        if sp:
            plan[f"{path}.norm"] = SequenceParallel()
    if chunk.head is not None:
        plan["head.proj"] = ColwiseParallel(input_layouts=stream, output_layouts=Shard(-1), use_local_output=False)
        if sp:
            plan["head.norm"] = SequenceParallel()
    parallelize_module(chunk, mesh, dict(sorted(plan.items())), src_data_rank=None)
    chunk.sequence_mesh = mesh if sp else None


def wrap_units(chunk: Chunk, layout: Layout) -> list[list[nn.Module]]:
    """The modules of each unit but the root's. A tied embedding belongs to the root, which holds both of its users."""
    modules = dict(chunk.named_modules())
    rooted = {"embed", "head"} if chunk.dims["tied"] and layout.pp == 1 else set()
    segments = {prefix for prefixes in layout.chunks for prefix in prefixes} & modules.keys()
    units = []
    for unit in layout.units:
        own = [prefix for prefix in unit if prefix in modules and prefix not in rooted]
        if not own or segments <= set(unit):
            continue
        block = modules[own[0].rpartition(".")[0]]
        members = [modules[prefix] for prefix in own]
        units.append([block] if block is not chunk and members == list(block.children()) else members)
    return units


def split_data(chunk: Chunk, layout: Layout, groups: Groups) -> nn.Module:
    if layout.dp == 1:
        return chunk
    if layout.fully_sharded:
        mesh = groups.mesh["dp_replicate", "dp_shard"] if layout.dp_replicate > 1 else groups.mesh["dp_shard"]
        # A pipeline keeps its weights gathered through the step, as in torchtitan. Zero-bubble finds no others.
        reshard = layout.zero == 3 and layout.pp == 1
        for modules in wrap_units(chunk, layout):
            fully_shard(modules if len(modules) > 1 else modules[0], mesh=mesh, reshard_after_forward=reshard)
        fully_shard(chunk, mesh=mesh, reshard_after_forward=reshard)
        return chunk
    if not any(parameter.requires_grad for parameter in chunk.parameters()):
        return chunk
    if layout.tp > 1:
        # Given a part of a mesh, DDP swaps each DTensor for its local part.
        return DistributedDataParallel(
            chunk, device_mesh=groups.mesh["dp_shard" if layout.zero else "dp_replicate"], gradient_as_bucket_view=True
        )
    return DistributedDataParallel(chunk, process_group=groups.data_parallel(), gradient_as_bucket_view=True)


def parallelize(chunk: Chunk, inputs: Inputs, layout: Layout, groups: Groups) -> nn.Module:
    if layout.tp > 1:
        split_tensors(chunk, groups.mesh["tp"], layout.sp)
    if chunk.dims["tied"] and chunk.embed is not None and chunk.head is not None:
        chunk.head.proj.weight = chunk.embed.tokens.weight
    if inputs.case["compile"] and not inputs.case["compiled_autograd"]:
        # Block by block, as torchtitan does: the blocks share one compilation, and FSDP's hooks stay outside.
        for block in chunk.layers.values():
            block.compile(dynamic=False)
        if layout.tp > 1 and chunk.embed is not None:
            # Backward fails if a compiled block's input is a sum that is still on its way. A copy has arrived.
            chunk.embed.register_forward_hook(lambda _module, _inputs, output: output.clone())
    return split_data(chunk, layout, groups)
