"""Finds a script's models, and gives their parameters the names that they have in every run."""

import gc
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from isograd.pieces import Region, region_of, spec_of
from isograd.verify.holders import DeepSpeedHolder, Holder, Place

# Where DDP, torch.compile, FSDP, activation checkpointing, DeepSpeed and FairScale keep what they wrap.
WRAPPED = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}


def is_deepspeed(module: nn.Module) -> bool:
    return hasattr(module, "_take_model_step")


def _fsdp_groups(module: nn.Module) -> list[Any]:
    state: Any = module._get_fsdp_state() if isinstance(module, FSDPModule) else None
    return list(filter(None, getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]))


def _join(path: str, leaf: str) -> str:
    return f"{path}.{leaf}" if path else leaf


def _overlap(place: Place, first: int, shard_first: int, shard_size: int) -> Place | None:
    """The part of a parameter that a flat shard holds, given where each starts in one run of elements."""
    begin = max(first, shard_first)
    end = min(first + place.region.end, shard_first + shard_size)
    return (
        Place(place.name, replace(place.region, begin=begin - first, end=end - first), begin - shard_first)
        if begin < end
        else None
    )


class Models:
    def __init__(self) -> None:
        self.optimizers: list[weakref.ref[torch.optim.Optimizer]] = []
        self.tops: list[nn.Module] = []
        self.prefix = ""
        self.paths: dict[nn.Module, str] = {}
        self.holders: dict[int, Holder] = {}  # The parameters, by id.
        self._shards: dict[int, Holder] = {}  # What an optimizer updates in their place.
        # Each declaration keeps its object alive, so that the id stays its own.
        self._names: dict[int, tuple[Any, str]] = {}
        self._splits: dict[int, tuple[Tensor, Region]] = {}
        self._flats: dict[int, tuple[Tensor, list[Tensor], int]] = {}
        self._split_peers: set[int] = set()

    def declare_name(self, part: nn.Module | Tensor, path: str) -> None:
        self._names[id(part)] = part, path

    def declare_split(self, parameter: Tensor, dim: int, group: dist.ProcessGroup | None) -> None:
        if not dist.is_initialized():
            return
        sizes = [0] * dist.get_world_size(group)
        dist.all_gather_object(sizes, parameter.shape[dim], group)
        shape, offset = list(parameter.shape), [0] * parameter.dim()
        shape[dim], offset[dim] = sum(sizes), sum(sizes[: dist.get_rank(group)])
        self._splits[id(parameter)] = parameter, Region.block(tuple(shape), tuple(offset), parameter.shape)
        self._split_peers.update(dist.get_process_group_ranks(group or dist.group.WORLD))

    def declare_flat(self, shard: Tensor, parameters: list[Tensor], start: int) -> None:
        self._flats[id(shard)] = shard, parameters, start

    def optimized(self) -> list[Tensor]:
        alive = (optimizer for reference in self.optimizers if (optimizer := reference()) is not None)
        return [tensor for optimizer in alive for group in optimizer.param_groups for tensor in group["params"]]

    def discover(self, called: nn.Module | None) -> None:
        """Adds the outermost modules around the one called and around the optimizers' parameters."""
        modules = [
            found for found in gc.get_objects() if issubclass(type(found), nn.Module) and hasattr(found, "_modules")
        ]
        inner = {id(child) for module in modules for child in module._modules.values()}
        owned = {module: {id(p) for p in module.parameters()} for module in modules if id(module) not in inner}
        known = {id(p) for top in self.tops for p in top.parameters()}
        for tensor in [*(called.parameters() if called is not None else []), *self.optimized()]:
            around = [] if id(tensor) in known else [top for top, ids in owned.items() if id(tensor) in ids]
            if around:
                # A wrapper that was made and then left unused is passed over for the one that is called.
                top = max(around, key=lambda top: (any(module is called for module in top.modules()), len(owned[top])))
                self.tops.append(top)
                known |= owned[top]

    def _walk(self, module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
        path = self._names.get(id(module), (None, path))[1]
        yield path, module
        children = {name: child for name, child in module._modules.items() if child is not None}
        for name, child in children.items():
            wraps = name in WRAPPED and (name != "module" or len(children) == 1 or is_deepspeed(module))
            yield from self._walk(child, path if wraps else _join(path, name))

    def _named(self, top: nn.Module, prefix: str) -> list[tuple[str, Tensor]]:
        # After an evaluation, FSDP leaves gathered copies in the place of the parameters that the optimizer has.
        managed = (entry for module in top.modules() for group in _fsdp_groups(module) for entry in group.fsdp_params)
        sharded = {id(getattr(entry, "_unsharded_param", None)): entry.sharded_param for entry in managed}
        return [
            (self._names.get(id(parameter), (None, _join(path, leaf)))[1], sharded.get(id(parameter), parameter))
            for path, module in self._walk(top, prefix)
            for leaf, parameter in module._parameters.items()
            if parameter is not None and not nn.parameter.is_lazy(parameter)
        ]

    def _add(self, name: str, tensor: Tensor, deepspeed: bool = False) -> None:
        if not tensor.is_floating_point() or tensor.is_meta:
            return
        region = Region.whole(tensor.ds_shape) if hasattr(tensor, "ds_shape") else region_of(tensor)
        holder = self.holders.setdefault(id(tensor), (DeepSpeedHolder if deepspeed else Holder)(tensor, []))
        if all(place.name != name for place in holder.places):
            holder.places.append(Place(name, self._splits.get(id(tensor), (None, region))[1]))

    def index(self) -> None:
        """Between steps, since FSDP swaps a module's parameters while it computes."""
        # Under DDP, a tensor-parallel module has no parameters left after its first call.
        self.holders = {key: holder for key, holder in self.holders.items() if hasattr(holder.tensor, "_st_info")}
        self.paths, self._shards = {}, {}
        for number, top in enumerate(self.tops):
            self.index_top(top, number)
        for part, path in self._names.values():
            if isinstance(part, Tensor) and id(part) not in self.holders:
                self._add(path, part)
        if any(map(is_deepspeed, self.tops)):
            return
        free = 0
        for tensor in self.optimized():
            if id(tensor) in self.holders or id(tensor) in self._shards:
                continue
            if places := self._places_of_shard(tensor):
                self._shards[id(tensor)] = Holder(tensor, places)
            elif id(tensor) not in self._flats:
                self._add(f"optimizer.{free}", tensor)
                free += 1

    def index_top(self, top: nn.Module, number: int) -> None:
        taken = {place.name for holder in self.holders.values() for place in holder.places}
        # Pipeline chunks keep the whole model's names. Models whose names clash are told apart by their order.
        clash = any(
            name in taken
            for name, tensor in self._named(top, self.prefix)
            if id(tensor) not in self.holders and id(tensor) not in self._names
        )
        prefix = f"model{number + 1}" if clash else self.prefix
        self.paths |= {module: path for path, module in self._walk(top, prefix)}
        for name, tensor in self._named(top, prefix):
            self._add(name, tensor, is_deepspeed(top))

    def _places_of_shard(self, shard: Tensor) -> list[Place]:
        firsts: list[tuple[Holder, int]] = []
        if id(shard) in self._flats:
            _, parameters, shard_first = self._flats[id(shard)]
            sizes = [parameter.numel() for parameter in parameters]
            firsts = [(self.holders[id(parameter)], sum(sizes[:i])) for i, parameter in enumerate(parameters)]
        elif not isinstance(shard, DTensor):
            shard_first = int(shard.storage_offset())
            for holder in self.holders.values():
                own = holder.values()
                if own.untyped_storage().data_ptr() == shard.untyped_storage().data_ptr() and own.is_contiguous():
                    firsts.append((holder, int(own.storage_offset())))
        found = (
            _overlap(place, first, shard_first, shard.numel()) for holder, first in firsts for place in holder.places
        )
        return [place for place in found if place is not None]

    def shards(self) -> list[Holder]:
        return list(self._shards.values())

    def holders_of(self, tensors: Iterable[Tensor]) -> list[Holder]:
        found = (self.holders.get(id(tensor)) or self._shards.get(id(tensor)) for tensor in tensors)
        return [holder for holder in found if holder is not None]

    def tied(self) -> list[list[str]]:
        return [[place.name for place in holder.places] for holder in self.holders.values() if len(holder.places) > 1]

    def parallelism(self) -> tuple[dict[str, int], list[int]]:
        """The degrees that PyTorch's own wrappers show, and the ranks with which this one splits its computation."""
        degrees = {"tp": len(self._split_peers)}
        peers = set(self._split_peers)
        data_axes = 0
        for module in self.paths:
            if isinstance(module, nn.parallel.DistributedDataParallel):
                degrees["ddp"] = module.process_group.size()
            for group in _fsdp_groups(module):
                shards = group.mesh_info.mesh
                degrees["fsdp"], data_axes = shards.size(shards.ndim - 1), shards.ndim
                degrees["ddp"] = shards.size() // degrees["fsdp"]
        for holder in self.holders.values():
            if (spec := spec_of(holder.tensor)) is not None and (mesh := spec.mesh).ndim > data_axes:
                degrees["tp"] = mesh.size(mesh.ndim - 1)
                peers.update(dist.get_process_group_ranks(mesh.get_group(mesh.ndim - 1)))
        return {name: degree for name, degree in degrees.items() if degree > 1}, sorted(peers)
