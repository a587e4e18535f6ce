"""Reports a script's model calls, backward passes, clipping and optimizer steps to the recorder."""

import math
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from isograd.pytorch.collectives import not_compiled
from isograd.record.adapter import Function, in_backward, parameters_of, patch
from isograd.record.passes import Pass, tensors_in
from isograd.record.recorder import Recorder
from isograd.trace.files import Json


class Hooks:
    def __init__(self, recorder: Recorder, on_step_past_end: Callable[[], None]) -> None:
        self.recorder, self._on_step_past_end = recorder, on_step_past_end
        self._models, self._adapters = recorder.models, recorder.models.adapters
        self.thread = threading.get_ident()
        self._pass: Pass | None = None
        self._in_framework_step = self._is_clipping = False
        self._attached: set[int] = set()

    @property
    def depth(self) -> int:
        """Of the module calls in progress."""
        return len(self.recorder.modules)

    def install(self) -> None:
        # A data loader's workers inherit the hooks, and must ignore them.
        os.register_at_fork(after_in_child=lambda: setattr(self, "thread", 0))
        for adapter in self._adapters:
            adapter.install(self)
        if (replay := self.recorder.run.replay) is not None:
            replay.install(self.recorder)

        def before_forward(module: nn.Module, arguments: Any) -> Any:
            if torch.compiler.is_compiling():
                return None
            # A global hook is not given the keywords before the call, so they come from its caller.
            options = sys._getframe(1).f_locals.get("kwargs", {}) if self.depth == 0 else {}
            return self.before_forward(module, arguments, options)

        def after_forward(module: nn.Module, arguments: Any, options: Any, result: Any = None) -> None:
            if not torch.compiler.is_compiling():
                self.after_forward(module, result)

        self._handles = [
            nn.modules.module.register_module_forward_pre_hook(before_forward),
            nn.modules.module.register_module_forward_hook(after_forward, with_kwargs=True, always_call=True),
        ]
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)
        patch(torch.autograd, "backward", self._backward)
        patch(Optimizer, "__init__", self._optimizer_init)
        patch(Optimizer, "zero_grad", partial(self._zero_grad, lambda owner: parameters_of(owner.param_groups)))
        patch(nn.Module, "zero_grad", partial(self._zero_grad, nn.Module.parameters))
        for name in ("clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_"):
            patch(nn.utils, name, self._clip_parameters)
            if hasattr(nn.utils.clip_grad, name):
                setattr(nn.utils.clip_grad, name, getattr(nn.utils, name))

    def leave_modules(self) -> None:
        """Once the recording has ended, so that calls of modules cost what they do without isograd."""
        for handle in self._handles:
            handle.remove()

    def _ignores_forward(self) -> bool:
        return threading.get_ident() != self.thread or any(a.ignores_forward(self.depth) for a in self._adapters)

    @not_compiled
    def before_forward(self, module: nn.Module | None, arguments: Any, options: Any) -> Any:
        """Returns the arguments that the module is to get. It may change `options` itself."""
        if self._ignores_forward():
            return arguments
        if self.depth == 0:
            # A loss or a transform is a module too, but it has no parameters.
            if module is not None and module not in self._models.roots and next(module.parameters(), None) is None:
                return arguments
            self._pass = self.recorder.begin_pass(module, arguments, options)
            arguments = arguments if self._pass is None else self._pass.arguments
            for owner in [*self._models.roots, *(reference() for reference in self._models.optimizers)]:
                for adapter in self._adapters if id(owner) not in self._attached else ():
                    adapter.attach(self, owner)
                self._attached.add(id(owner))
        self.recorder.modules.append(module)
        return arguments

    @not_compiled
    def after_forward(self, module: nn.Module | None, result: Any) -> None:
        if self.depth == 0 or self._ignores_forward():
            return
        self.recorder.modules.pop()
        if self._pass is None:
            return
        if (output := next((t for _, t in tensors_in(result) if t.is_floating_point()), None)) is not None:
            with self.recorder.own_work():
                self.recorder.facts.note_output(output)
                if module is not None:
                    self._pass.take_output(module, output)
        if self.depth == 0:
            self.recorder.end_pass(self._pass, result)
            self._pass = None

    def _backward(self, real: Function, *arguments: Any, **options: Any) -> Any:
        if in_backward():
            return real(*arguments, **options)
        self.recorder.before_backward(self._pass)
        real(*arguments, **options)
        self.recorder.after_backward()

    def _optimizer_init(self, real: Function, optimizer: Optimizer, /, *arguments: Any, **options: Any) -> None:
        real(optimizer, *arguments, **options)
        self._models.optimizers.append(weakref.ref(optimizer))

    def _zero_grad(self, parameters: Function, real: Function, owner: Any, /, *arguments: Any, **options: Any) -> Any:
        self.recorder.zeroed(partial(parameters, owner))
        return real(owner, *arguments, **options)

    def _clip_parameters(self, real: Function, parameters: Any, *arguments: Any, **options: Any) -> Any:
        listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        return self.clip(listed, partial(real, listed), *arguments, **options)

    @not_compiled
    def clip(self, tensors: list[Tensor], real: Function, /, *arguments: Any, **options: Any) -> Any:
        """Calls `real`, which takes the limit first, clips these tensors' gradients and may return their norm."""
        if self._in_framework_step or self._is_clipping:
            return real(*arguments, **options)
        limit = float(arguments[0] if arguments else options.get("max_norm", options.get("clip_value", math.inf)))
        self.recorder.before_clipping(tensors, limit)
        self._is_clipping = True
        try:
            norm = real(*arguments, **options)
        finally:
            self._is_clipping = False
        # With no limit, the call only measures, and may be meant to measure a part.
        if norm is not None and math.isfinite(limit):
            self.recorder.after_clipping(norm)
        return norm

    @contextmanager
    def framework_step(self, groups: list[Json]) -> Iterator[None]:
        """Around a framework's own update of these groups. Clipping and optimizers inside it are not recorded."""
        if self.recorder.finished:
            self._on_step_past_end()
        self.recorder.before_step(groups, None)
        self._in_framework_step = True
        try:
            yield
        finally:
            self._in_framework_step = False
        self.recorder.after_step()

    @not_compiled
    def _before_step(self, optimizer: Optimizer, arguments: Any, options: Any) -> tuple[Any, Any] | None:
        if self.recorder.finished:
            self._on_step_past_end()
        if self._in_framework_step or any(a.skips(optimizer) or a.delegates(optimizer) for a in self._adapters):
            return None
        pending = [partial(self.recorder.before_step, optimizer.param_groups, optimizer.state)]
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
        if not any(adapter.skips(optimizer) for adapter in self._adapters):
            self.recorder.after_step()
