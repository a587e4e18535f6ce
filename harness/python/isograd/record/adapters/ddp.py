"""DistributedDataParallel and ZeroRedundancyOptimizer, and the wrappers that other libraries model on them."""

from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from isograd.record.adapter import Adapter, Function, Parallelism, Process, patch


def _name_of(hook: Function) -> str:
    return getattr(hook, "__name__", type(hook).__name__)


class Ddp(Adapter):
    def prepare(self, process: Process) -> None:
        def register(real: Function, wrapper: Any, state: Any, hook: Function) -> None:
            # DDP's own hooks for mixed precision and for optimizers do more than reduce.
            is_needed = any(word in getattr(hook, "__module__", "") for word in ("mixed_precision", "overlap", "zero"))
            if is_needed or "compression" not in process.without:
                real(wrapper, state, hook)
            if not is_needed:
                process.on_compression(_name_of(hook))

        patch(nn.parallel.DistributedDataParallel, "register_comm_hook", register)

    def compression(self, module: nn.Module) -> str | None:
        hooks = module._comm_hooks if isinstance(module, nn.parallel.DistributedDataParallel) else []
        return next((_name_of(hook) for hook, _ in hooks), None)

    def wraps(self, module: nn.Module, child: str) -> bool:
        return child == "module" and sum(other is not None for other in module._modules.values()) == 1

    def hides(self, parameter: Tensor) -> bool:
        # DDP takes a tensor-parallel module's parameters away after its first call.
        return hasattr(parameter, "_st_info")

    def delegates(self, optimizer: Optimizer) -> bool:
        return any(isinstance(getattr(optimizer, name, None), Optimizer) for name in ("optim", "optimizer"))

    def describe(self, module: nn.Module, parallelism: Parallelism) -> None:
        if isinstance(module, nn.parallel.DistributedDataParallel):
            parallelism.degrees["ddp"] = module.process_group.size()
