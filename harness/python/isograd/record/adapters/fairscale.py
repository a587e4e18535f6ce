"""FairScale: OSS, Pipe, which spreads a process over several devices, and its FSDP. The DDP adapter covers the rest."""

import math
import os
from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from isograd.record.adapter import Adapter, Function, Parallelism, Process, is_from, parameters_of, patch
from isograd.record.holders import Holder, Part, ShardHolder, join_path
from isograd.record.hooks import Hooks
from isograd.runtime.attach import when_imported
from isograd.trace.steps import Region

_PIPE, _FSDP = "fairscale.nn.pipe.pipe", "fairscale.nn.data_parallel.fully_sharded_data_parallel"


def _contents(wrapper: Any, tensor: Any, paths: dict[nn.Module, str]) -> Iterator[Part]:
    """Of one of an FSDP unit's tensors, when that is gathered."""
    if not hasattr(tensor, "_param_infos"):
        owners = (
            (module, leaf) for module in wrapper.modules() for leaf, p in module._parameters.items() if p is tensor
        )
        yield from (Part(join_path(paths[module], leaf), Region.whole(tensor._orig_size)) for module, leaf in owners)
        return
    starts = accumulate(tensor._param_numels, initial=0)
    for (_, owner, leaf), shape, start in zip(tensor._param_infos, tensor._param_shapes, starts, strict=False):
        ties = [tie[2:4] for tie in tensor._shared_param_infos if tie[4:] == (owner, leaf)]
        for module, name in [(owner, leaf), *ties]:
            yield Part(join_path(paths[module], name), Region.whole(shape), start)


def _shard_of(tensor: Tensor) -> Tensor:
    return getattr(tensor, "_fp32_shard", tensor)


class FairScale(Adapter):
    wrapped_attribute = "_fpw_module"
    gpu_only = (_FSDP,)

    def stand_in(self, process: Process) -> None:
        def place(real: Function, pipe: Any, module: Any, balance: Any = None, **options: Any) -> None:
            devices = options.get("devices")
            if balance is not None and (devices is None or not all(str(device) == "cpu" for device in devices)):
                process.on_gpu_use()
                options["devices"] = ["cpu"] * len(balance := list(balance))
            real(pipe, module, balance, **options)

        when_imported(_PIPE, lambda module: patch(module.Pipe, "__init__", place))
        # Gloo has only the collectives on lists of tensors.
        when_imported("fairscale.internal", lambda _: os.environ.update(ENABLE_NCCL_BASE_COLLECTIVES="0"))

    def prepare(self, process: Process) -> None:
        def on_one_device(real: Function, pipe: Any, module: Any, balance: Any = None, **options: Any) -> None:
            real(pipe, module, [len(module)], **(options | {"chunks": 1, "checkpoint": "never"}))

        if process.give_up is not None and process.ranks == 1:
            when_imported(_PIPE, lambda module: patch(module.Pipe, "__init__", on_one_device))

    def install(self, hooks: Hooks) -> None:
        hooks.when_imported(_FSDP, lambda module: hooks.follow_clipping(module.FullyShardedDataParallel))

    def attach(self, hooks: Hooks, owner: Any) -> None:
        if hasattr(owner, "clip_grad_norm") and isinstance(inner := getattr(owner, "optim", None), Optimizer):
            patch(owner, "clip_grad_norm", partial(hooks.clip, parameters_of(inner.param_groups)))

    def children(self, module: nn.Module) -> list[tuple[str, nn.Module]] | None:
        if not is_from(module, _PIPE):
            return None
        return [child for partition in module._modules["partitions"].children() for child in partition.named_children()]  # type: ignore[union-attr]

    def flattened(self, module: Any, paths: dict[nn.Module, str]) -> list[Holder]:
        holders: list[Holder] = []
        for tensor in module.params if is_from(module, _FSDP) else ():
            holders.append(holder := ShardHolder(tensor, partial(_shard_of, tensor)))
            size = math.ceil(tensor._orig_size.numel() / module.world_size)
            for name, region, start in _contents(module, tensor, paths):
                begin, end = (min(max(size * rank - start, 0), region.end) for rank in (module.rank, module.rank + 1))
                place = start + begin - size * module.rank if begin < end else 0
                holder.parts.append(Part(name, region._replace(begin=begin, end=end), place))
        return holders

    def sources(self, module: Any, models: Any) -> Iterator[tuple[Tensor, list[Part]]]:
        for tensor in module.params if is_from(module, _FSDP) else ():
            yield tensor, list(_contents(module, tensor, models.paths))

    def replaces(self, parameter: Tensor) -> bool:
        return hasattr(parameter, "_is_sharded") and hasattr(parameter, "_orig_size")

    def describe(self, module: Any, parallelism: Parallelism) -> None:
        if is_from(module, _PIPE):
            parallelism.degrees["pp"] = len(module.partitions)
        elif is_from(module, _FSDP):
            parallelism.degrees["fsdp"] = module.world_size
        elif is_from(module, "fairscale.nn.data_parallel.sharded_ddp"):
            parallelism.degrees["ddp"] = torch.distributed.get_world_size(module._process_group)

    def before_overwrite(self, module: Any) -> None:
        if is_from(module, _FSDP) and module.has_full_params:
            module._free_full_params()
