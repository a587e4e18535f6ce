"""FairScale's OSS, which clips in a method of its own. The DDP adapter covers its wrappers."""

from functools import partial
from typing import Any

from torch.optim import Optimizer

from isograd.record.adapter import Adapter, parameters_of, patch
from isograd.record.hooks import Hooks


class FairScale(Adapter):
    def attach(self, hooks: Hooks, owner: Any) -> None:
        if hasattr(owner, "clip_grad_norm") and isinstance(inner := getattr(owner, "optim", None), Optimizer):
            patch(owner, "clip_grad_norm", partial(hooks.clip, parameters_of(inner.param_groups)))
