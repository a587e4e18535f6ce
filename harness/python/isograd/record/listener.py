"""What hooks.py and the adapters report to: the recorder of `verify`, or that of `audit`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from isograd.record.facts import Facts
from isograd.record.models import Models
from isograd.record.passes import Pass
from isograd.record.skips import Skips
from isograd.trace.files import Json


class Listener(ABC):
    finished = False  # It takes no further events.
    skips: Skips | None = None  # Only the runs of `verify` must agree on a loss scaler's.
    is_watching = True  # If not, it only counts steps, and nothing may wait for a GPU.

    def __init__(self, models: Models) -> None:
        self.models, self.facts = models, Facts(models)
        self.modules: list[Any] = []  # Those whose calls are in progress.
        self.optimizer_steps = 0

    def guarded(self) -> AbstractContextManager[None]:
        """Around the hooks' own code, whose errors need not reach the script."""
        return nullcontext()

    @abstractmethod
    def own_work(self) -> AbstractContextManager[None]:
        """Around isograd's own use of PyTorch."""

    @abstractmethod
    def begin_pass(self, called: nn.Module | None, arguments: Any, options: Any, is_later: bool = False) -> Pass | None:
        """An outermost module is called, perhaps as a pipeline's later stage. It may change `options` itself."""

    def sees(self, module: nn.Module | None) -> bool:
        """Whether the hooks are to follow this call at all."""
        return True

    def module_called(self, module: nn.Module, arguments: Any) -> None:  # noqa: B027
        """Any module is, also in backward."""

    @abstractmethod
    def module_returned(self, current: Pass, module: nn.Module | None, arguments: Any, output: Tensor) -> None: ...

    @abstractmethod
    def end_pass(self, current: Pass, result: Any) -> None: ...

    @abstractmethod
    def declare_samples(self, tensors: Iterable[Tensor]) -> None: ...

    @abstractmethod
    def before_backward(self, unfinished: Pass | None, roots: Any) -> None: ...

    @abstractmethod
    def after_backward(self) -> None: ...

    def optimizer_gone(self) -> None:  # noqa: B027
        """The script has let go of one."""

    def zeroed(self, tensors: Callable[[], Iterable[Tensor]]) -> None:  # noqa: B027
        """zero_grad is about to be called for these."""

    @abstractmethod
    def before_clipping(self, tensors: list[Tensor] | None, limit: float = math.inf, by_norm: bool = False) -> None:
        """With `by_norm`, the limit is on the L2 norm of all their gradients together."""

    @abstractmethod
    def after_clipping(self, norm: Tensor | float | None) -> None: ...

    def clipped_in_step(self, norm: Tensor | float) -> None:  # noqa: B027
        """A framework's own update has clipped by this norm."""

    @abstractmethod
    def before_step(self, groups: list[Json], optimizer: Optimizer | None) -> None: ...

    @abstractmethod
    def after_step(self) -> None: ...

    @abstractmethod
    def require_unscaled(self, tensors: list[Tensor], scale: float) -> None:
        """Their gradients still carry this loss scale."""

    def norm_to_replace(self, tensors: list[Tensor]) -> float:
        """Of their gradients, in a run on one process that takes the parallel run's for them. Else 0."""
        return 0

    def norm_after_backward(self) -> float | None:
        return None

    @abstractmethod
    def skipped(self, tensors: list[Tensor]) -> None:
        """A loss scaler has skipped the step of these tensors. Another optimizer may still take its own."""

    @abstractmethod
    def finish(self) -> None:
        """At the script's end, if not before."""


def is_clipped_at_scale(limits: dict[int, float], tensors: list[Tensor], scale: float) -> bool:
    """`limits` are by each tensor's id. One that was multiplied by the loss scale is no mistake."""
    return any(limits.get(id(tensor), math.inf) < scale / 100 for tensor in tensors)
