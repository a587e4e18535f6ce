"""Applies PyTorch's parallelisms to a chunk, in order: tensor parallelism, compilation, FSDP, and then DDP."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module
from torch.distributed.tensor import parallel as tp
from torch.nn.parallel import DistributedDataParallel

from isograd.engines.pytorch.chunk import Chunk
from isograd.engines.pytorch.experts import Experts, Router
from isograd.engines.pytorch.groups import Groups
from isograd.engines.pytorch.inputs import Dtypes, Inputs, Layout
from isograd.engines.pytorch.model import Attention, Norm, Normed, Projected
from isograd.pytorch.tensors import local, region_of


def _without_gaps(gathered: Tensor) -> Tensor:
    """PyTorch 2.10 leaves gaps where it padded unequal parts, and then takes the DTensor for contiguous."""
    return gathered.clone(memory_format=torch.contiguous_format)


class SummedRowwise(tp.RowwiseParallel):
    """Sums the ranks' outputs in the dtype `forward`, and under sp gathers their gradients in `backward`."""

    def __init__(self, forward: torch.dtype, backward: torch.dtype, **options: Any) -> None:
        super().__init__(**options)
        self._dtypes = forward, backward

    def _prepare_output_fn(self, layouts: Any, plain: bool, _: Any, outputs: DTensor, __: Any) -> Tensor:  # type: ignore[override]
        forward, backward = self._dtypes
        if outputs.requires_grad and layouts[0].is_shard() and outputs.shape[1] % outputs.device_mesh.size() != 0:
            outputs.register_hook(_without_gaps)
        summed = outputs.redistribute(placements=layouts, async_op=True, forward_dtype=forward, backward_dtype=backward)
        return summed.to_local() if plain else summed


def _enter(mesh: DeviceMesh, dtypes: Dtypes, _: nn.Module, arguments: tuple[Tensor]) -> Tensor:
    """Forward, sp gathers the tokens. Backward, the ranks' gradients are summed."""
    [x] = arguments
    x = x if isinstance(x, DTensor) else DTensor.from_local(x, mesh, [Replicate()], run_check=False)
    whole = x.redistribute(placements=[Replicate()], forward_dtype=dtypes.working, backward_dtype=dtypes.stream)
    return _without_gaps(whole) if x.placements[0].is_shard() and x.shape[1] % mesh.size() != 0 else whole


def split_tensors(chunk: Chunk, mesh: DeviceMesh, sp: bool) -> None:
    """Megatron's plan. Under sp the residual stream stays a DTensor, since its parts may be unequal."""
    dtypes = chunk.dtypes
    onto_stream = {"output_layouts": Shard(1) if sp else Replicate(), "use_local_output": not sp}
    plan: dict[str, tp.ParallelStyle] = {}
    if chunk.embed is not None:
        plan["embed.tokens"] = SummedRowwise(dtypes.stream, dtypes.stream, input_layouts=Replicate(), **onto_stream)
        if sp and chunk.embed.positions is not None:
            distribute_module(chunk.embed.positions, mesh)
    for path, segment in chunk.named_modules():
        if isinstance(segment, Normed):
            segment.enter.register_forward_pre_hook(partial(_enter, mesh, dtypes))
            plan |= {f"{path}.norm": tp.SequenceParallel()} if sp else {}
        if isinstance(segment, Projected):
            even = isinstance(segment, Attention) or chunk.dims["ffn"] % mesh.size() == 0
            for name in {"q", "k", "v", "gate", "up"} & dict(segment.named_children()).keys():
                plan[f"{path}.{name}"] = tp.ColwiseParallel(use_local_output=even)
            for name in {"q_norm", "k_norm"} & dict(segment.named_children()).keys():
                plan[f"{path}.{name}"] = tp.SequenceParallel(use_local_output=True)
            plan[f"{path}.out"] = SummedRowwise(dtypes.stream, dtypes.working, **onto_stream)
    if chunk.head is not None:
        plan["head.proj"] = tp.ColwiseParallel(use_local_output=False)
    tp.parallelize_module(chunk, mesh, dict(sorted(plan.items())), src_data_rank=None)
    chunk.sequence_mesh = mesh if sp else None


def wrap_units(chunk: Chunk, layout: Layout, two_dtypes: bool) -> list[list[nn.Module]]:
    """The modules of each unit but the root's. A tied embedding belongs to the root, which holds both of its users."""
    modules = dict(chunk.named_modules())
    rooted = {"embed", "head"} if chunk.dims["tied"] and layout.pp == 1 else set()
    segments = {prefix for prefixes in layout.chunks for prefix in prefixes} & modules.keys()
    units = []
    for unit in layout.units:
        own = [prefix for prefix in unit if prefix in modules and prefix not in rooted]
        if segments <= set(unit) and not two_dtypes:
            continue
        if two_dtypes and "embed" in own:
            own.remove("embed")
            units.append([modules["embed"]])
        if own:
            block = modules[own[0].rpartition(".")[0]]
            members = [modules[prefix] for prefix in own]
            units.append([block] if block is not chunk and members == list(block.children()) else members)
    return units


def split_experts(chunk: Chunk, layout: Layout) -> list[nn.Parameter]:
    """The parameters that differ between the data-parallel ranks."""
    return [
        p for module in chunk.modules() if isinstance(module, Experts) and layout.ep > 1 for p in module.parameters()
    ]


def shard(chunk: Chunk, layout: Layout, groups: Groups) -> None:
    """Matrices and their biases are gathered in the working dtype, and norms and embeddings in the stream's.

    A unit has one dtype, so where the two differ, the root gathers the norms of all units.
    """
    dtypes = chunk.dtypes
    mesh = groups.mesh("dp_replicate", "dp_shard") if layout.replicas > 1 else groups.mesh("dp_shard")
    # A pipeline keeps its weights gathered through the step, as in torchtitan. Zero-bubble works with no others.
    reshard = layout.zero == 3 and layout.pp == 1

    def apply(
        modules: list[nn.Module], dtype: torch.dtype, ignored: Iterable[nn.Parameter] = (), mesh: DeviceMesh = mesh
    ) -> None:
        policy = MixedPrecisionPolicy(dtype, dtypes.master, cast_forward_inputs=False)
        policy = policy if dtype != dtypes.master else MixedPrecisionPolicy()
        unit = modules if len(modules) > 1 else modules[0]
        fully_shard(unit, mesh=mesh, reshard_after_forward=reshard, mp_policy=policy, ignored_params={*ignored, *lone})

    # Experts are sharded among the ranks that have the same ones, if there are any.
    experts_mesh = groups.same_experts()
    lone = split_experts(chunk, layout) if experts_mesh is None else []
    for module in chunk.modules():
        if isinstance(module, Experts) and experts_mesh is not None:
            apply([module], dtypes.working, mesh=experts_mesh)
    two_dtypes = dtypes.working != dtypes.stream
    norms = nn.ModuleList(module for module in chunk.modules() if two_dtypes and isinstance(module, Norm | Router))
    for modules in wrap_units(chunk, layout, two_dtypes):
        apply(modules, dtypes.stream if modules == [chunk.embed] else dtypes.working, norms.parameters())
    # The root does not look inside other units, so for a moment the norms are its children too.
    chunk.norms = norms
    apply([chunk], dtypes.stream)
    del chunk.norms


def replicate(chunk: Chunk, layout: Layout, groups: Groups) -> nn.Module:
    if not any(parameter.requires_grad for parameter in chunk.parameters()):
        return chunk
    experts = set(split_experts(chunk, layout))
    ignored = [path for path, parameter in chunk.named_parameters() if parameter in experts]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(chunk, ignored)
    if layout.tp > 1:
        # Given a part of a mesh, DDP swaps each DTensor for its local part.
        mesh = groups.mesh("dp_shard" if layout.zero else "dp_replicate")
        return DistributedDataParallel(chunk, device_mesh=mesh, gradient_as_bucket_view=True)
    return DistributedDataParallel(chunk, process_group=groups.data_parallel, gradient_as_bucket_view=True)


def _read(inputs: Inputs, name: str, blank: nn.Parameter, device: torch.device) -> nn.Parameter:
    values = torch.empty(local(blank).shape, dtype=blank.dtype, device=device)
    inputs.read_weights(name, region_of(blank), values)
    if isinstance(blank, DTensor):
        mesh = blank.device_mesh
        values = DTensor.from_local(values, mesh, blank.placements, shape=blank.shape, stride=blank.stride())
    return nn.Parameter(values, blank.requires_grad)


def load_weights(chunk: Chunk, inputs: Inputs, device: torch.device) -> None:
    """Gives a chunk that was split on the meta device its values. A rank reads only the blocks that it keeps."""
    loaded = {blank: _read(inputs, chunk.canonical(path), blank, device) for path, blank in chunk.named_parameters()}
    # Both names of a tied weight get one parameter.
    named = {path: loaded[blank] for path, blank in chunk.named_parameters(remove_duplicate=False)}
    chunk.load_state_dict(named, assign=True)


def parallelize(chunk: Chunk, inputs: Inputs, layout: Layout, groups: Groups, device: torch.device) -> nn.Module:
    if layout.tp > 1:
        split_tensors(chunk, groups.mesh("tp"), layout.sp)
    if chunk.dims["tied"] and chunk.embed is not None and chunk.head is not None:
        chunk.head.proj.weight = chunk.embed.tokens.weight
    # Freezing comes after the split, since SequenceParallel makes new parameters that all train.
    for path, parameter in chunk.named_parameters():
        parameter.requires_grad_(inputs.parameters[chunk.canonical(path)]["trains"])
    if inputs.case["compile"] and not inputs.case["compiled_autograd"]:
        # Block by block, as torchtitan does: the blocks share one compilation, and FSDP's hooks stay outside.
        for block in chunk.layers.values():
            block.compile(dynamic=False)
        if layout.tp > 1 and chunk.embed is not None:
            # Backward fails if a compiled block's input is an unfinished all-reduce. Copying waits for it.
            chunk.embed.register_forward_hook(lambda _module, _inputs, output: output.clone())
    if layout.dp > 1 and layout.fully_sharded:
        shard(chunk, layout, groups)
    load_weights(chunk, inputs, device)
    return replicate(chunk, layout, groups) if layout.dp > 1 and not layout.fully_sharded else chunk
