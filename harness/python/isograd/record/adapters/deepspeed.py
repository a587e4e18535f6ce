"""DeepSpeed's engine, which clips and steps in one call and keeps master weights and gradients in flat shards."""

import sys
from typing import Any

from torch import Tensor, nn

from isograd.pytorch.tensors import local
from isograd.record.adapter import Adapter, Function, patch
from isograd.record.holders import Holder
from isograd.record.hooks import Hooks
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

    def gradient(self) -> Tensor | None:
        gradient = self._utils.safe_get_full_grad(self.tensor) if self.tensor.requires_grad else None
        return None if gradient is None else local(gradient)

    def gradient_squares(self) -> float:
        return 0

    def set_values(self, values: Tensor) -> None:
        with self._zero.GatheredParameters([self.tensor], modifier_rank=0):
            self.tensor.data.copy_(values)
        if self.tensor.requires_grad:
            self._utils.safe_set_full_fp32_param(self.tensor, values)

    def set_gradient(self, values: Tensor) -> None:
        self._utils.safe_set_full_grad(self.tensor, values)


class DeepSpeed(Adapter):
    communicates = True

    def attach(self, hooks: Hooks, owner: Any) -> None:
        def step(real: Function, *arguments: Any, **options: Any) -> None:
            with hooks.framework_step([{"params": list(owner.parameters()), "lr": owner.get_lr()}]):
                real(*arguments, **options)

        if _is_engine(owner):
            patch(owner, "_take_model_step", step)

    def wraps(self, module: nn.Module, child: str) -> bool:
        return child == "module" and _is_engine(module)

    def holder_type(self, model: nn.Module) -> type[Holder] | None:
        return GatheringHolder if _is_engine(model) else None

    def reduces_every_pass(self, model: nn.Module) -> bool:
        return _is_engine(model)  # ZeRO-2 and 3 do.
