"""torchtitan's trainer, which takes its layout from a configuration, and has its own function for clipping."""

import math
import os
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.attention import flex_attention as flex
from torch.optim import Optimizer

from isograd.record.adapter import Adapter, Function, Parallelism, Process, patch
from isograd.record.hooks import Hooks
from isograd.runtime.attach import when_imported

_MODEL_AXES = ("tensor_parallel_degree", "pipeline_parallel_degree", "context_parallel_degree")


def _dense_attention(query: Tensor, key: Tensor, value: Tensor, *, block_mask: Any, **options: Any) -> Any:
    """FlexAttention has no backward pass on a CPU."""
    if options["score_mod"] is not None:
        raise NotImplementedError("FlexAttention with a score_mod needs a GPU")
    kept = flex.create_mask(block_mask.mask_mod, len(query), query.shape[1], query.shape[2], key.shape[2], device="cpu")
    key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], 1).float() for part in (key, value))
    scores = (query.float() @ key.mT * (options["scale"] or query.shape[-1] ** -0.5)).masked_fill(~kept, -math.inf)
    sums = scores.logsumexp(-1) if options["return_aux"].lse else None
    return (scores.softmax(-1) @ value).to(query.dtype), flex.AuxOutput(lse=sums)


def _use_cpu(process: Process, utils: Any) -> None:
    def answer(value: Any = None) -> Function:
        return lambda *_, **__: value

    def sum_then_divide(real: Function, module: FSDPModule, factor: float) -> None:
        real(module, factor)
        module.set_force_sum_reduction_for_comms(True)

    def barrier(real: Function, *arguments: Any, device_ids: Any = None, **options: Any) -> Any:
        return real(*arguments, **options)

    def all_to_all(_: Function, outputs: list[Tensor], inputs: list[Tensor], group: Any = None, **__: Any) -> None:
        sizes = [[part.numel() for part in parts] for parts in (outputs, inputs)]
        received = inputs[0].new_empty(sum(sizes[0]))
        dist.all_to_all_single(received, torch.cat([part.flatten() for part in inputs]), sizes[0], sizes[1], group)
        for output, part in zip(outputs, received.split(sizes[0]), strict=True):
            output.copy_(part.view_as(output))

    process.on_gpu_use()
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    answers = dict.fromkeys(("set_device", "synchronize", "empty_cache", "reset_peak_memory_stats"))
    answers |= {"device_count": 1, "current_device": 0, "get_device_name": "CPU", "memory_stats": {}}
    answers["get_device_properties"] = SimpleNamespace(total_memory=memory)
    utils.device_type, utils.get_local_device = "cpu", answer(torch.device("cpu"))
    utils.device_module = SimpleNamespace(**{name: answer(value) for name, value in answers.items()})
    # Gloo has no pre-multiplied sum, and no all-to-all of lists with uneven sizes.
    patch(dist, "all_to_all", all_to_all)
    patch(FSDPModule, "set_gradient_divide_factor", sum_then_divide)
    patch(dist, "barrier", barrier)


def _use_dense_attention(attention: Any) -> None:
    attention.FlexAttention.compiled_flex_attn = staticmethod(_dense_attention)
    attention._compiled_create_block_mask = flex.create_block_mask


def _fit_reference(process: Process, config: Any) -> None:
    """A layout that is too large for the reference run becomes FSDP, with the batches that each rank had."""
    layout, training = config.parallelism, config.training
    model_ranks = math.prod(getattr(layout, axis) for axis in _MODEL_AXES)
    named = model_ranks * layout.data_parallel_replicate_degree * abs(layout.data_parallel_shard_degree)
    if process.ranks % named == 0 and process.ranks >= layout.expert_parallel_degree:
        return
    rows = training.local_batch_size
    if training.global_batch_size > 0:
        rows = training.global_batch_size // (process.judged_ranks // model_ranks)
    if layout.pipeline_parallel_degree > 1:
        training.local_batch_size = layout.pipeline_parallel_microbatch_size
    training.global_batch_size = rows * process.ranks
    for axis in (*_MODEL_AXES, "data_parallel_replicate_degree", "expert_parallel_degree"):
        setattr(layout, axis, 1)
    layout.data_parallel_shard_degree = -1


class Torchtitan(Adapter):
    _dims: Any = None

    def stand_in(self, process: Process) -> None:
        when_imported("torchtitan.tools.utils", partial(_use_cpu, process))
        when_imported("torchtitan.models.common.attention", _use_dense_attention)

    def prepare(self, process: Process) -> None:
        def start(real: Function, trainer: Any, config: Any) -> None:
            _fit_reference(process, config)
            real(trainer, config)

        if process.give_up is not None:
            when_imported("torchtitan.trainer", lambda module: patch(module.Trainer, "__init__", start))

    def install(self, hooks: Hooks) -> None:
        def note_dims(real: Function, *arguments: Any, **options: Any) -> Any:
            self._dims = real(*arguments, **options)
            return self._dims

        def cut(real: Function, trainer: Any, batch: dict[str, Tensor], *arguments: Any) -> Any:
            # Under context parallelism the model gets only pieces of them.
            if trainer.parallel_dims.cp_enabled and getattr(trainer, "pp_has_first_stage", True):
                hooks.recorder.declare_samples([batch["input"]])
            return real(trainer, batch, *arguments)

        def follow(module: Any) -> None:
            patch(module.Trainer, "init_distributed", note_dims)
            # An audit pairs no samples.
            if hooks.recorder.models.may_communicate:
                patch(module.Trainer, "post_dataloading_process", cut)

        hooks.when_imported("torchtitan.distributed.utils", hooks.follow_clipping)
        hooks.when_imported("torchtitan.trainer", follow)

    def delegates(self, optimizer: Optimizer) -> bool:
        return any(kind.__name__ == "OptimizersContainer" for kind in type(optimizer).__mro__)

    def describe(self, module: nn.Module, parallelism: Parallelism) -> None:
        if (dims := self._dims) is not None:
            parallelism.degrees |= {"ddp": dims.dp_replicate, "fsdp": dims.dp_shard, "cp": dims.cp}
            parallelism.degrees |= {"tp": dims.tp, "pp": dims.pp, "ep": dims.ep}
            parallelism.is_complete = True
            for axis in (axis for axis in ("cp", "tp") if getattr(dims, axis) > 1):
                parallelism.peers.update(dist.get_process_group_ranks(dims.get_mesh(axis).get_group()))
