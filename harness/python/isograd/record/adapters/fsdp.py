"""PyTorch's fully_shard."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from isograd.pytorch.tensors import region_of, spec_of
from isograd.record.adapter import Adapter, Parallelism
from isograd.record.holders import Part


def _groups(module: nn.Module) -> list[Any]:
    state: Any = module._get_fsdp_state() if isinstance(module, FSDPModule) else None
    return list(filter(None, getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]))


class Fsdp(Adapter):
    def stand_ins(self, module: nn.Module) -> dict[int, Tensor]:
        # After an evaluation, FSDP leaves gathered copies in the place of the parameters that the optimizer has.
        entries = (entry for group in _groups(module) for entry in group.fsdp_params)
        return {id(getattr(entry, "_unsharded_param", None)): entry.sharded_param for entry in entries}

    def sources(self, module: nn.Module, models: Any) -> Iterator[tuple[Tensor, list[Part]]]:
        for entry in (entry for group in _groups(module) for entry in group.fsdp_params):
            gathered = getattr(entry, "_unsharded_param", None)
            if gathered is not None and (holder := models.holders.get(id(entry.sharded_param))) is not None:
                # With spmd_types, what tensor parallelism has left of it is no DTensor.
                region = region_of(gathered) if spec_of(gathered) else region_of(entry.sharded_param, gathered)
                yield gathered, [Part(name, region) for name in holder.names]

    def describe(self, module: nn.Module, parallelism: Parallelism) -> None:
        for mesh in (group.mesh_info.mesh for group in _groups(module)):
            shards, parallelism.data_axes = mesh.size(mesh.ndim - 1), mesh.ndim
            parallelism.degrees |= {"fsdp": shards, "ddp": mesh.size() // shards}

    def before_overwrite(self, module: nn.Module) -> None:
        if isinstance(module, FSDPModule):
            module.reshard()
