"""FullyShardedDataParallel, the older FSDP, which joins each unit's parameters into one flat tensor and cuts that."""

from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FlatParameter, FullyShardedDataParallel

from isograd.record.adapter import Adapter, Parallelism
from isograd.record.holders import Holder, Part, ShardHolder, join_path
from isograd.record.hooks import Hooks
from isograd.trace.steps import Region


def _handle(module: nn.Module) -> Any:
    return module._handle if isinstance(module, FullyShardedDataParallel) else None


class FlatFsdp(Adapter):
    wrapped_attribute = "_fsdp_wrapped_module"

    def install(self, hooks: Hooks) -> None:
        hooks.follow_clipping(FullyShardedDataParallel)

    def flattened(self, module: nn.Module, paths: dict[nn.Module, str]) -> list[Holder]:
        if (handle := _handle(module)) is None:
            return []
        flat, holders = handle.flat_param, []
        shard = partial(getattr, flat, "_local_shard", flat)
        whole = ShardHolder(flat, shard)
        for index, ((leaf, owner, _), shape) in enumerate(zip(flat._param_infos, flat._shapes, strict=True)):
            is_here, start, size, begin, _ = flat._shard_param_infos[index]
            start, size, begin = (start, size, begin) if is_here else (0, 0, 0)
            region = Region.whole(shape)._replace(begin=begin, end=begin + size)
            ties = [tie[:2] for tie in flat._shared_param_infos if (tie[3], tie[4]) == (leaf, owner)]
            holder = (
                whole if flat._params is None else ShardHolder(flat._params[index], shard, slice(start, start + size))
            )
            for name, place in [(leaf, owner), *ties]:
                holder.parts.append(Part(join_path(paths[place], name), region, start if holder is whole else 0))
            holders.append(holder)
        return list(dict.fromkeys(holders))

    def sources(self, module: nn.Module, models: Any) -> Iterator[tuple[Tensor, list[Part]]]:
        if (handle := _handle(module)) is None:
            return
        flat = handle.flat_param
        places = zip(accumulate(flat._numels_with_padding, initial=0), flat._is_padding_mask, strict=False)
        starts = (start for start, is_padding in places if not is_padding)
        entries = zip(flat._param_infos, flat._shapes, starts, strict=True)
        yield flat, [Part(join_path(models.paths[info[1]], info[0]), Region.whole(s), at) for info, s, at in entries]

    def replaces(self, parameter: Tensor) -> bool:
        return isinstance(parameter, FlatParameter)

    def describe(self, module: nn.Module, parallelism: Parallelism) -> None:
        if (handle := _handle(module)) is not None:
            replicas = getattr(module, "_inter_node_pg", None)
            parallelism.degrees["fsdp" if handle.uses_sharded_strategy else "ddp"] = handle.world_size
            parallelism.degrees |= {"ddp": replicas.size()} if replicas is not None else {}

    def before_overwrite(self, module: nn.Module) -> None:
        if (
            (handle := _handle(module)) is not None
            and handle.uses_sharded_strategy
            and not handle.is_sharded(handle.flat_param)
        ):
            handle.reshard(True)
