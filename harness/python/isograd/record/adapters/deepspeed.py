"""DeepSpeed's engine, which clips and steps in one call and keeps master weights and gradients in flat shards."""

import inspect
import math
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import accumulate
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from isograd.pytorch.tensors import local
from isograd.record.adapter import Adapter, Function, Parallelism, Process, parameters_of, patch
from isograd.record.holders import Holder, Part, ShardHolder, join_path
from isograd.record.hooks import Hooks
from isograd.record.models import Models
from isograd.runtime.attach import when_imported
from isograd.trace.steps import Region


def _is_engine(owner: Any) -> bool:
    return isinstance(owner, nn.Module) and hasattr(owner, "_take_model_step")


class GatheringHolder(Holder):
    """Reads and writes whole tensors through DeepSpeed's own calls."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor)
        self._utils, self._zero = sys.modules["deepspeed"].utils, sys.modules["deepspeed"].zero

    def region(self) -> Region:
        return Region.whole(self.tensor.ds_shape) if hasattr(self.tensor, "ds_shape") else super().region()

    def values(self) -> Tensor:
        if self.tensor.requires_grad and (master := self._utils.safe_get_full_fp32_param(self.tensor)) is not None:
            return local(master)
        with self._zero.GatheredParameters([self.tensor]):
            return self.tensor.data.clone()

    def _summed_in_fp32(self) -> Tensor | None:
        """Where bf16 gradients are, every rank has them whole. DeepSpeed's own calls miss that in some releases."""
        summed: Tensor | None = getattr(self.tensor, "_hp_grad", None)
        return None if summed is None else summed.view(self.tensor.shape)

    def gradient(self) -> Tensor | None:
        if (gradient := self._summed_in_fp32()) is None and self.tensor.requires_grad:
            gradient = self._utils.safe_get_full_grad(self.tensor)
        return None if gradient is None else local(gradient)

    def gradient_squares(self) -> float:
        return 0

    def set_values(self, values: Tensor) -> None:
        with self._zero.GatheredParameters([self.tensor], modifier_rank=0):
            self.tensor.data.copy_(values)
        if self.tensor.requires_grad:
            self._utils.safe_set_full_fp32_param(self.tensor, values)

    def set_gradient(self, values: Tensor) -> None:
        if (summed := self._summed_in_fp32()) is not None:
            summed.copy_(values)
        else:
            self._utils.safe_set_full_grad(self.tensor, values)


def _has_masters(engine: Any) -> bool:
    """In fp32 without ZeRO, it steps the script's own optimizer on the model's own gradients."""
    return _is_engine(engine) and engine.optimizer is not engine.basic_optimizer


def _declare_shards(engine: Any, models: Models) -> None:
    """Those of ZeRO-1 and 2. A parameter's fragment is a view of the shard that has it."""
    for shard in parameters_of(engine.optimizer.param_groups):
        starts = []
        for parameter in engine.parameters():
            mapping: Any = getattr(parameter, "_hp_mapping", None)
            fragment = None if mapping is None else mapping.hp_fragment
            if fragment is not None and fragment.untyped_storage().data_ptr() == shard.untyped_storage().data_ptr():
                start = fragment.storage_offset() - shard.storage_offset() - mapping.lp_fragment_address.start
                starts.append((parameter, start))
        if starts:
            models.declare_flat(shard, starts)


def _partition_of(parameter: Any) -> Region:
    """Under ZeRO-3."""
    size, whole = parameter.ds_tensor.ds_numel, Region.whole(parameter.ds_shape)
    begin = min(size * dist.get_rank(parameter.ds_process_group), whole.end)
    return whole._replace(begin=begin, end=min(begin + size, whole.end))


def _declare_partitions(optimizer: Any, models: Models) -> None:
    """ZeRO-3's, each of which joins a part of every parameter in its group."""
    for shard, group in zip(optimizer.fp32_partitioned_groups_flat, optimizer.fp16_groups, strict=True):
        places = accumulate((parameter.ds_tensor.ds_numel for parameter in group), initial=0)
        models.declare_flat(shard, [(p, at - _partition_of(p).begin) for p, at in zip(group, places, strict=False)])


def _partitioned(module: nn.Module) -> Iterator[tuple[str, Any]]:
    return ((leaf, parameter) for leaf, parameter in module._parameters.items() if hasattr(parameter, "ds_tensor"))


class DeepSpeed(Adapter):
    """`verify` gathers whole tensors around the engine's step. `audit` may not, and follows the shards inside it."""

    def prepare(self, process: Process) -> None:
        if process.give_up is None:
            return

        def cut(real: Function, *arguments: Any, **options: Any) -> None:
            given = inspect.signature(real).bind(*arguments, **options).arguments
            topology = given.get("topology")
            if process.ranks % (topology.world_size() if topology else given.get("num_stages") or 1):
                given |= {"num_stages": 1, "topology": None}
            real(**given)

        def size_batches(real: Function, config: Any) -> None:
            # Replay joins the ranks' micro-batches, so the total is the one of the three that gives way.
            if config.train_micro_batch_size_per_gpu and config.gradient_accumulation_steps:
                config.train_batch_size = None
            real(config)

        when_imported("deepspeed.runtime.pipe.module", lambda module: patch(module.PipelineModule, "__init__", cut))
        when_imported(
            "deepspeed.runtime.config",
            lambda module: patch(module.DeepSpeedConfig, "_set_batch_related_parameters", size_batches),
        )

    def install(self, hooks: Hooks) -> None:
        self._hooks, self._gathers = hooks, hooks.recorder.models.may_communicate

        def start(real: Function, engine: Any, *arguments: Any, **options: Any) -> None:
            real(engine, *arguments, **options)
            with hooks.recorder.guarded():
                if engine.optimizer is not None and _has_masters(engine):
                    self._follow(engine)

        def follow(module: Any) -> None:
            hooks.follow_clipping(module)
            patch(module.DeepSpeedEngine, "__init__", start)

        hooks.when_imported("deepspeed.runtime.engine", follow)

    def _follow(self, engine: Any) -> None:
        patch(engine, "_take_model_step", partial(self._step, engine))
        optimizer, models = engine.optimizer, self._hooks.recorder.models
        if self._gathers:
            return
        if hasattr(optimizer, "fp32_partitioned_groups_flat"):
            _declare_partitions(optimizer, models)
        else:
            _declare_shards(engine, models)
        if hasattr(optimizer, "partition_count") and hasattr(optimizer, "unscale_and_clip_grads"):
            patch(optimizer, "unscale_and_clip_grads", partial(self._clip_shard, optimizer))

    def _clip_shard(self, optimizer: Any, real: Function, *arguments: Any, **options: Any) -> Any:
        clipping: AbstractContextManager[Any] = nullcontext()
        with self._hooks.recorder.guarded():
            if isinstance(which := arguments[0], int):
                shards = [optimizer.fp32_partitioned_groups_flat[which]]
            else:
                shards = [shard for shard in optimizer.single_partition_of_fp32_groups if shard.grad is which[0]]
            if optimizer.clip_grad > 0:
                # One product both unscales and clips.
                clipping = self._hooks.clipping(shards, optimizer.clip_grad, by_norm=optimizer.loss_scale == 1)
        with clipping:
            return real(*arguments, **options)

    def _step(self, engine: Any, real: Function, *arguments: Any, **options: Any) -> None:
        hooks, parameters, is_scaled = self._hooks, list(engine.parameters()), engine.fp16_enabled()

        def overflow() -> None:
            for holder in hooks.recorder.models.holders_of(parameters):
                if (gradient := holder.gradient()) is not None:
                    holder.set_gradient(torch.full_like(gradient, math.inf))

        # A step that is to overflow must not be given the gradients of the one that was taken.
        if not self._gathers or (is_scaled and hooks.overflows.force(engine, overflow)):
            real(*arguments, **options)
        else:
            with hooks.framework_step([{"params": parameters, "lr": engine.get_lr()}]) as outcome:
                real(*arguments, **options)
                outcome.is_skipped = is_scaled and engine.optimizer.overflow
                if engine.gradient_clipping() > 0 and not outcome.is_skipped:
                    outcome.norm = engine.get_global_grad_norm()
        with hooks.recorder.guarded():
            if is_scaled:
                hooks.overflows.note(engine, parameters, bool(engine.optimizer.overflow))

    def wraps(self, module: nn.Module, child: str) -> bool:
        return child == "module" and _is_engine(module)

    def flattened(self, module: nn.Module, paths: dict[nn.Module, str]) -> list[Holder]:
        holders: list[Holder] = []
        for leaf, parameter in _partitioned(module) if not self._gathers else ():
            holders.append(ShardHolder(parameter, partial(getattr, parameter, "ds_tensor")))
            holders[-1].parts.append(Part(join_path(paths[module], leaf), _partition_of(parameter)))
        return holders

    def sources(self, module: nn.Module, models: Models) -> Iterator[tuple[Tensor, list[Part]]]:
        for _, parameter in _partitioned(module):
            if (holder := models.holders.get(id(parameter))) is not None:
                yield parameter, [Part(name, Region.whole(parameter.ds_shape)) for name in holder.names]

    def holder_type(self, model: nn.Module) -> type[Holder] | None:
        return GatheringHolder if self._gathers and _has_masters(model) else None

    def reduces_every_pass(self, model: nn.Module) -> bool:
        return _is_engine(model)  # ZeRO-2 and 3 do.

    def describe(self, module: nn.Module, parallelism: Parallelism) -> None:
        if _is_engine(engine := cast(Any, module)):
            axis = "fsdp" if engine.zero_optimization_stage() == 3 else "ddp"
            parallelism.degrees |= {axis: engine.dp_world_size, "pp": vars(engine).get("num_stages", 1)}
