"""Megatron-Core: tensor-parallel layers, stages that count their layers from 0, and optimizers with master weights."""

import inspect
import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from isograd.record.adapter import Adapter, Function, Parallelism, Process, Split, is_from, patch
from isograd.record.hooks import Hooks, Outcome
from isograd.runtime.attach import when_imported

_CORE = "megatron.core"
# As initialize_model_parallel and ModelParallelConfig name them, with their values in one process.
_SIZES = {
    "tensor_model_parallel_size": 1,
    "pipeline_model_parallel_size": 1,
    "virtual_pipeline_model_parallel_size": None,
    "context_parallel_size": 1,
    "expert_model_parallel_size": 1,
    "expert_tensor_parallel_size": None,
}
_SETTINGS = {
    "sequence_parallel": False,
    "num_layers_in_first_pipeline_stage": None,
    "num_layers_in_last_pipeline_stage": None,
    "pipeline_model_parallel_layout": None,
}


def _use_cpu_generator(random: Any) -> None:
    def tensor_type(tensor: Tensor, *arguments: Any, **options: Any) -> Any:
        answer = torch._C.TensorBase.type(tensor, *arguments, **options)
        is_asked = isinstance(answer, str) and sys._getframe(1).f_globals.get("__name__", "").startswith(_CORE)
        return answer.replace("torch.", "torch.cuda.") if is_asked else answer

    random._get_cuda_rng_state = lambda *_, **__: torch.get_rng_state()
    random._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)
    # Its optimizers tell a parameter's dtype by that name.
    setattr(Tensor, "type", tensor_type)  # noqa: B010


def _on_host(_: Function, counts: Any, as_numpy: bool = False, **__: Any) -> Any:
    """Megatron converts only what comes from a GPU."""
    return counts.numpy() if as_numpy and isinstance(counts, Tensor) else counts


def _parts_of(optimizer: Any) -> list[Any]:
    chained = getattr(optimizer, "chained_optimizers", None)
    if chained is None:
        return [] if getattr(optimizer, "is_stub_optimizer", False) else [optimizer]
    return [part for link in chained for part in _parts_of(link)]


def _shards_of(optimizer: Any) -> Iterator[tuple[Tensor, Tensor, int]]:
    """What it updates in a parameter's place, that parameter, and the element at which it starts there."""
    is_sharded = hasattr(optimizer, "model_float16_groups")
    kinds = [("float16", "fp32_from_float16")]
    if is_sharded:
        kinds = [("model_float16", "shard_fp32_from_float16"), ("model_fp32", "shard_fp32")]
    for kind in kinds:
        parameters, shards = (chain.from_iterable(getattr(optimizer, f"{name}_groups", ())) for name in kind)
        for parameter, shard in zip(parameters, shards, strict=True):
            if shard is not None:
                yield (
                    shard,
                    parameter,
                    optimizer._get_model_param_range_map(parameter)["param"].start if is_sharded else 0,
                )


class _Steps:
    """Follows an optimizer's step(), which unscales, clips and updates. A chain of optimizers counts as one."""

    def __init__(self, hooks: Hooks) -> None:
        self._hooks, self._clipping, self._outcome = hooks, ExitStack(), Outcome()
        self._outermost: Any = None

    def follow(self, optimizers: Any) -> None:
        methods = {"step": self._step, "prepare_grads": self._prepare, "get_grad_norm": self._norm}
        methods["step_with_ready_grads"] = self._update
        for name in ("MegatronOptimizer", "MixedPrecisionOptimizer", "FP32Optimizer", "ChainedOptimizer"):
            for method in methods.keys() & vars(kind := getattr(optimizers, name)):
                patch(kind, method, methods[method])

    def _step(self, real: Function, optimizer: Any, *arguments: Any, **options: Any) -> Any:
        if self._outermost is not None:
            return real(optimizer, *arguments, **options)
        self._outermost = optimizer
        try:
            with self._clipping:
                return real(optimizer, *arguments, **options)
        finally:
            self._outermost = None

    def _overflow(self) -> None:
        for parameter in self._hooks.recorder.models.parameters():
            if (gradient := getattr(parameter, "main_grad", parameter.grad)) is not None:
                gradient.fill_(math.inf)

    def _prepare(self, real: Function, optimizer: Any, *arguments: Any, **options: Any) -> Any:
        hooks, tensors, is_scaled, limit = self._hooks, [], False, 0.0
        with hooks.recorder.guarded():
            for part in _parts_of(optimizer) if optimizer is self._outermost else ():
                tensors += part.get_parameters()
                is_scaled, limit = getattr(part, "grad_scaler", None) is not None, part.config.clip_grad
        if is_scaled:
            hooks.overflows.force(optimizer, self._overflow)
        has_overflowed = real(optimizer, *arguments, **options)
        if is_scaled:
            hooks.overflows.note(optimizer, tensors, has_overflowed)
        if limit > 0 and not has_overflowed:
            self._outcome = self._clipping.enter_context(hooks.clipping(tensors, limit))
        return has_overflowed

    def _norm(self, real: Function, *arguments: Any, **options: Any) -> Any:
        self._outcome.norm = real(*arguments, **options)
        return self._outcome.norm

    def _update(self, real: Function, *arguments: Any, **options: Any) -> Any:
        self._clipping.close()
        return real(*arguments, **options)


class Megatron(Adapter):
    gpu_only = (_CORE,)
    own_backward = f"{_CORE}.pipeline_parallel.schedules", "custom_backward"

    def stand_in(self, process: Process) -> None:
        when_imported(f"{_CORE}.tensor_parallel.random", _use_cpu_generator)
        when_imported(
            f"{_CORE}.transformer.moe.token_dispatcher", lambda m: patch(m, "maybe_move_tensor_to_cpu", _on_host)
        )

    def prepare(self, process: Process) -> None:
        if process.give_up is None:
            return

        def fits(sizes: dict[str, Any]) -> bool:
            ranks = math.prod(
                sizes.get(f"{axis}_parallel_size", 1) for axis in ("tensor_model", "pipeline_model", "context")
            )
            return not (process.ranks % ranks or process.ranks % sizes.get("expert_model_parallel_size", 1))

        def initialize(real: Function, *arguments: Any, **options: Any) -> None:
            given = dict(inspect.signature(real).bind(*arguments, **options).arguments)
            real(**(given if fits(given) else given | _SIZES))

        def configure(real: Function, config: Any) -> None:
            if not fits(vars(config)):
                vars(config).update({key: own for key, own in (_SIZES | _SETTINGS).items() if key in vars(config)})
            real(config)

        when_imported(f"{_CORE}.parallel_state", lambda state: patch(state, "initialize_model_parallel", initialize))
        when_imported(
            f"{_CORE}.model_parallel_config",
            lambda module: patch(module.ModelParallelConfig, "__post_init__", configure),
        )

    def install(self, hooks: Hooks) -> None:
        models = hooks.recorder.models

        def make_masters(real: Function, optimizer: Any, *arguments: Any, **options: Any) -> None:
            real(optimizer, *arguments, **options)
            with hooks.recorder.guarded():
                for shard, parameter, start in _shards_of(optimizer):
                    models.declare_flat(shard, [(parameter, -start)])

        def follow(module: str, kind: str) -> None:
            hooks.when_imported(
                f"{_CORE}.{module}", lambda found: patch(getattr(found, kind), "__init__", make_masters)
            )

        follow("optimizer.optimizer", "Float16OptimizerWithFloat16Params")
        follow("optimizer.distrib_optimizer", "DistributedOptimizer")
        hooks.when_imported(f"{_CORE}.optimizer.optimizer", _Steps(hooks).follow)

    def children(self, module: nn.Module) -> list[tuple[str, nn.Module]] | None:
        if "local_experts" in module._modules and is_from(owner := cast(Any, module), _CORE):
            experts = enumerate(owner.local_experts, owner.ep_group.rank() * len(owner.local_experts))
            return [(f"local_experts.{number}", expert) for number, expert in experts]
        layers: list[Any] = list(module) if isinstance(module, nn.ModuleList) else []
        if not all(hasattr(layer, "layer_number") and is_from(layer, _CORE) for layer in layers):
            return None
        return [(str(layer.layer_number - 1), layer) for layer in layers]

    def parameter_name(self, parameter: Tensor, name: str) -> str | None:
        if getattr(parameter, "shared_embedding", False) and name.endswith("output_layer.weight"):
            return name.removesuffix("output_layer.weight") + "embedding.word_embeddings.weight"
        return None

    def is_later_stage(self, module: nn.Module) -> bool:
        while "pre_process" not in vars(module) and (inner := module._modules.get("module")) is not None:
            module = inner
        return vars(module).get("pre_process") is False and is_from(module, _CORE)

    def splits(self, module: nn.Module) -> Iterator[Split]:
        state: Any = sys.modules.get(f"{_CORE}.parallel_state")
        for parameter in module._parameters.values() if state is not None else ():
            if parameter is not None and (facts := vars(parameter)).get("tensor_model_parallel"):
                group = getattr(module, "tp_group", None) or state.get_tensor_model_parallel_group()
                yield Split(parameter, facts["partition_dim"], group, is_even=True, blocks=facts["partition_stride"])

    def gathers_late(self, module: nn.Module) -> bool:
        return is_from(module, _CORE) and getattr(vars(module).get("ddp_config"), "overlap_param_gather", False)

    def describe(self, module: nn.Module, parallelism: Parallelism) -> None:
        if "ddp_config" in vars(module) and is_from(module, _CORE):
            config: Any = module.config
            pp, cp = config.pipeline_model_parallel_size, config.context_parallel_size
            copies = dist.get_world_size() // (pp * cp * config.tensor_model_parallel_size)
            parallelism.degrees |= {"ddp": copies, "pp": pp, "cp": cp, "ep": config.expert_model_parallel_size}
