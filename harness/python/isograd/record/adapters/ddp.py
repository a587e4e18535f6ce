"""DistributedDataParallel and ZeroRedundancyOptimizer, and the wrappers that other libraries model on them."""

from torch import Tensor, nn
from torch.optim import Optimizer

from isograd.record.adapter import Adapter, Parallelism


class Ddp(Adapter):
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
