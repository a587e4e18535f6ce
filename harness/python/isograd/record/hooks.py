"""Reports a script's model calls, backward passes, clipping and optimizer steps to the recorder."""

import math
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from isograd.pytorch.collectives import not_compiled
from isograd.record.adapter import Function, in_backward, parameters_of, patch, patch_backward
from isograd.record.listener import Listener
from isograd.record.overflows import Overflows
from isograd.record.passes import Pass, tensors_in
from isograd.runtime.attach import when_imported
from isograd.trace.files import Json


@dataclass
class Outcome:
    """What only the end of a framework's clipping or update shows."""

    norm: Any = None
    is_skipped: bool = False


class Hooks:
    def __init__(self, recorder: Listener, on_step_past_end: Callable[[], None]) -> None:
        self.recorder, self._on_step_past_end = recorder, on_step_past_end
        self._models, self._adapters = recorder.models, recorder.models.adapters
        self.thread = threading.get_ident()
        self.overflows = Overflows(recorder)
        self._pass: Pass | None = None
        self._in_framework_step = self._is_clipping = False
        self._attached: set[int] = set()
        self._handles: list[RemovableHandle] = []
        self.keeps_modules = False  # Compiled code would be compiled again if the modules' hooks came and went.

    @property
    def depth(self) -> int:
        """Of the module calls in progress."""
        return len(self.recorder.modules)

    def install(self) -> None:
        # A data loader's workers inherit the hooks, and must ignore them.
        os.register_at_fork(after_in_child=lambda: setattr(self, "thread", 0))
        for adapter in self._adapters:
            adapter.install(self)
        self.enter_modules()
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)
        patch_backward(self._adapters, self._backward)
        patch(Optimizer, "__init__", self._optimizer_init)
        patch(Optimizer, "zero_grad", partial(self._zero_grad, lambda owner: parameters_of(owner.param_groups)))
        patch(nn.Module, "zero_grad", partial(self._zero_grad, nn.Module.parameters))
        for name in ("clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_"):
            patch(nn.utils, name, partial(self._clip_parameters, name))
            if hasattr(nn.utils.clip_grad, name):
                setattr(nn.utils.clip_grad, name, getattr(nn.utils, name))

    def when_imported(self, name: str, follow: Callable[[Any], None]) -> None:
        """A release that lacks what `follow` patches must not end an audited job."""

        def guarded(module: Any) -> None:
            with self.recorder.guarded():
                follow(module)

        when_imported(name, guarded)

    def enter_modules(self) -> None:
        def before_forward(module: nn.Module, arguments: Any) -> Any:
            if torch.compiler.is_compiling():
                return None
            # A global hook is not given the keywords before the call, so they come from its caller.
            options = sys._getframe(1).f_locals.get("kwargs", {}) if self.depth == 0 else {}
            return self.before_forward(module, arguments, options)

        def after_forward(module: nn.Module, arguments: Any, options: Any, result: Any = None) -> None:
            if not torch.compiler.is_compiling():
                self.after_forward(module, arguments, result)

        self._handles = self._handles or [
            nn.modules.module.register_module_forward_pre_hook(before_forward),
            nn.modules.module.register_module_forward_hook(after_forward, with_kwargs=True, always_call=True),
        ]

    def leave_modules(self) -> None:
        """So that calls of modules cost what they do without isograd."""
        while self._handles:
            self._handles.pop().remove()
        self.recorder.modules.clear()
        self._pass = None

    def _ignores_forward(self) -> bool:
        return threading.get_ident() != self.thread or any(a.ignores_forward(self.depth) for a in self._adapters)

    @not_compiled
    def before_forward(self, module: nn.Module | None, arguments: Any, options: Any) -> Any:
        """Returns the arguments that the module is to get. It may change `options` itself."""
        if not self.recorder.sees(module):
            return arguments
        with self.recorder.guarded():
            if module is not None:
                self.recorder.module_called(module, arguments)
            if self._ignores_forward():
                return arguments
            if self.depth == 0:
                # A loss or a transform is a module too, but it has no parameters.
                if module is not None and module not in self._models.roots and next(module.parameters(), None) is None:
                    return arguments
                is_later = module is not None and any(adapter.is_later_stage(module) for adapter in self._adapters)
                self._pass = self.recorder.begin_pass(module, arguments, options, is_later)
                arguments = arguments if self._pass is None else self._pass.arguments
                self._attach()
            self.recorder.modules.append(module)
        return arguments

    def _attach(self) -> None:
        for owner in [*self._models.roots, *(reference() for reference in self._models.optimizers)]:
            for adapter in self._adapters if id(owner) not in self._attached else ():
                adapter.attach(self, owner)
            self._attached.add(id(owner))

    @not_compiled
    def after_forward(self, module: nn.Module | None, arguments: Any, result: Any) -> None:
        if self.depth == 0:
            return
        with self.recorder.guarded():
            if self._ignores_forward():
                return
            self.recorder.modules.pop()
            if self._pass is None:
                return
            if (output := next((t for _, t in tensors_in(result) if t.is_floating_point()), None)) is not None:
                self.recorder.module_returned(self._pass, module, arguments, output)
            if self.depth == 0:
                self.recorder.end_pass(self._pass, result)
                self._pass = None

    def _backward(self, real: Function, *arguments: Any, **options: Any) -> Any:
        if in_backward():
            return real(*arguments, **options)
        # What comes with a gradient of its own is no loss, and a pipeline may have freed it.
        is_loss = (arguments[1] if len(arguments) > 1 else options.get("grad_tensors")) is None
        roots = arguments[0] if arguments else options.get("tensors")
        self.recorder.before_backward(self._pass, roots if is_loss else None)
        real(*arguments, **options)
        self.recorder.after_backward()

    def _optimizer_init(self, real: Function, optimizer: Optimizer, /, *arguments: Any, **options: Any) -> None:
        real(optimizer, *arguments, **options)
        alive = [reference for reference in self._models.optimizers if reference() is not None]
        self._models.optimizers = [*alive, weakref.ref(optimizer, lambda _: self.recorder.optimizer_gone())]

    def _zero_grad(self, parameters: Function, real: Function, owner: Any, /, *arguments: Any, **options: Any) -> Any:
        self.recorder.zeroed(partial(parameters, owner))
        return real(owner, *arguments, **options)

    def _clip_parameters(self, name: str, real: Function, parameters: Any, *arguments: Any, **options: Any) -> Any:
        listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        order = options.get("norm_type", arguments[1] if name == "clip_grad_norm_" and len(arguments) > 1 else 2)
        by_norm = name != "clip_grad_value_" and order == 2
        if name == "clip_grads_with_norm_" and not self._is_clipping:
            real = partial(self._with_given_norm, real, self.recorder.norm_to_replace(listed))
        return self._clip(listed, by_norm, partial(real, listed), *arguments, **options)

    def _with_given_norm(
        self,
        real: Function,
        own: float,
        tensors: list[Tensor],
        max_norm: Any,
        total_norm: Any,
        *more: Any,
        **options: Any,
    ) -> Any:
        """A reference run took that norm of its own gradients, and now has the parallel run's."""
        if 0 < own < math.inf:
            total_norm = total_norm * (self.recorder.norm_to_replace(tensors) / own)
        return real(tensors, max_norm, total_norm, *more, **options)

    def follow_clipping(self, owner: Any) -> None:
        """Its clip_grad_norm_ takes what PyTorch's does. A module's clips that module's parameters."""

        def of_module(real: Function, module: nn.Module, /, *arguments: Any, **options: Any) -> Any:
            return self.clip(list(module.parameters()), partial(real, module), *arguments, **options)

        name = "clip_grad_norm_"
        patch(owner, name, of_module if isinstance(owner, type) else partial(self._clip_parameters, name))

    def clip(self, tensors: list[Tensor], real: Function, /, *arguments: Any, **options: Any) -> Any:
        """Calls `real`, which takes the limit and the norm's order, and clips these tensors' gradients."""
        order = options.get("norm_type", arguments[1] if len(arguments) > 1 else 2)
        return self._clip(tensors, order == 2, real, *arguments, **options)

    @not_compiled
    def _clip(self, tensors: list[Tensor], by_norm: bool, real: Function, /, *arguments: Any, **options: Any) -> Any:
        limit = arguments[0] if arguments else options.get("max_norm", options.get("clip_value", math.inf))
        with self.clipping(tensors, limit, by_norm) as outcome:
            outcome.norm = real(*arguments, **options)
        return outcome.norm

    @contextmanager
    def clipping(self, tensors: list[Tensor], limit: Any, by_norm: bool = True) -> Iterator[Outcome]:
        """Around the taking of these gradients' norm, and their scaling by it."""
        outcome = Outcome()
        if self._in_framework_step or self._is_clipping or not self.recorder.is_watching:
            yield outcome
            return
        is_limited = False
        with self.recorder.guarded():
            is_limited = math.isfinite(float(limit))
            self.recorder.before_clipping(tensors, float(limit), by_norm)
        self._is_clipping = True
        try:
            yield outcome
        finally:
            self._is_clipping = False
        # With no limit, the call only measures, and may be meant to measure a part.
        if is_limited:
            self.recorder.after_clipping(outcome.norm)

    @contextmanager
    def framework_step(self, groups: list[Json]) -> Iterator[Outcome]:
        """Around a framework's own update of these groups. Clipping and optimizers inside it are not recorded."""
        if self.recorder.finished:
            self._on_step_past_end()
        self.recorder.before_step(groups, None)
        self._in_framework_step = True
        try:
            yield (outcome := Outcome())
        finally:
            self._in_framework_step = False
        if outcome.norm is not None:
            self.recorder.clipped_in_step(outcome.norm)
        if not outcome.is_skipped:
            self.recorder.after_step()

    @not_compiled
    def _before_step(self, optimizer: Optimizer, arguments: Any, options: Any) -> tuple[Any, Any] | None:
        if self.recorder.finished:
            self._on_step_past_end()
        if self._in_framework_step or self._is_skipped(optimizer) or self._delegates(optimizer):
            return None
        pending = [partial(self.recorder.before_step, optimizer.param_groups, optimizer)]
        if (closure := options.get("closure", arguments[1] if len(arguments) > 1 else None)) is None:
            pending.pop()()
            return None

        def evaluate() -> Any:
            """A closure makes the gradients, so they are recorded after its first call."""
            loss = closure()
            if pending:
                pending.pop()()
            return loss

        if "closure" in options:
            return arguments, options | {"closure": evaluate}
        return (arguments[0], evaluate, *arguments[2:]), options

    @not_compiled
    def _after_step(self, optimizer: Optimizer, arguments: Any, options: Any) -> None:
        if not self._is_skipped(optimizer):
            self.recorder.after_step()

    def _is_skipped(self, optimizer: Optimizer) -> bool:
        with self.recorder.guarded():
            return self.recorder.is_watching and any(adapter.skips(optimizer) for adapter in self._adapters)
        return False

    def _delegates(self, optimizer: Optimizer) -> bool:
        with self.recorder.guarded():
            return any(adapter.delegates(optimizer) for adapter in self._adapters)
        return False
