"""Reports a script's model calls, backward passes, clipping and optimizer steps to the recorder."""

import functools
import math
import os
import sys
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from isograd.collectives import untraced
from isograd.verify.models import is_deepspeed
from isograd.verify.passes import Pass, tensors_in
from isograd.verify.recorder import Recorder
from isograd.verify.scalers import Scalers, is_skipping

Function = Callable[..., Any]


def _patch(owner: Any, name: str, make: Callable[[Function], Function]) -> None:
    real = getattr(owner, name)
    # torch.compile must not trace the recorder, but may go on with what it calls.
    setattr(owner, name, functools.wraps(real)(torch.compiler.disable(make(real), recursive=False)))


def _in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _infers_shapes() -> bool:
    """torch.distributed.pipelining tries each stage out before the first step."""
    frame: Any = sys._getframe()
    while frame is not None and not (
        "inference" in frame.f_code.co_name and "/pipelining/" in frame.f_code.co_filename
    ):
        frame = frame.f_back
    return frame is not None


class Hooks:
    def __init__(self, recorder: Recorder, on_step_past_end: Callable[[], None]) -> None:
        self.recorder, self.on_step_past_end = recorder, on_step_past_end
        self.main_thread = threading.get_ident()
        self.depth = 0
        self.current: Pass | None = None
        self.in_framework_step = False
        self.clipping = False
        self.adapted: set[int] = set()
        self.scalers = Scalers(recorder)

    def install(self) -> None:
        # A data loader's workers inherit the hooks.
        os.register_at_fork(after_in_child=lambda: setattr(self, "main_thread", 0))
        warnings.filterwarnings("ignore", message=".*global hooks on modules.*")
        enter, leave = untraced(self.enter), untraced(self.leave)

        def before_forward(module: nn.Module, arguments: Any) -> None:
            if not torch.compiler.is_compiling():
                enter(module, arguments)

        def after_forward(module: nn.Module, arguments: Any, options: Any, result: Any = None) -> None:
            if not torch.compiler.is_compiling():
                leave(module, options, result)

        nn.modules.module.register_module_forward_pre_hook(before_forward)
        nn.modules.module.register_module_forward_hook(after_forward, with_kwargs=True, always_call=True)
        register_optimizer_step_pre_hook(untraced(self.before_step))
        register_optimizer_step_post_hook(untraced(self.after_step))
        _patch(torch, "compile", self._compile)
        _patch(torch.autograd, "backward", self._backward)
        _patch(Optimizer, "__init__", self._optimizer_init)
        setattr(torch.amp.GradScaler, "__new__", staticmethod(self._scaler_new))  # noqa: B010
        _patch(
            Optimizer,
            "zero_grad",
            self._zero_grad(lambda owner: [p for group in owner.param_groups for p in group["params"]]),
        )
        _patch(nn.Module, "zero_grad", self._zero_grad(nn.Module.parameters))
        for name in ("clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_"):
            _patch(nn.utils, name, self._clip)
            if hasattr(nn.utils.clip_grad, name):
                setattr(nn.utils.clip_grad, name, getattr(nn.utils, name))

    def _ignores(self) -> bool:
        # Activation checkpointing calls modules again during backward.
        return threading.get_ident() != self.main_thread or _in_backward()

    def enter(self, module: nn.Module | None, arguments: Any) -> None:
        if self._ignores():
            return
        if self.depth == 0:
            # A loss or a transform is a module too.
            bare = (
                module is not None
                and module not in self.recorder.models.tops
                and not any(True for _ in module.parameters())
            )
            if bare or _infers_shapes():
                return
            self.current = self.recorder.begin_pass(module, arguments)
            self._adapt_frameworks()
        self.depth += 1

    def leave(self, module: nn.Module | None, options: Any, result: Any) -> None:
        if self._ignores() or self.depth == 0:
            return
        self.depth -= 1
        if self.current is None:
            return
        output = next((tensor for _, tensor in tensors_in(result) if tensor.is_floating_point()), None)
        if output is not None:
            with self.recorder.own_work():
                self.recorder.note_dtype(output.dtype)
                if torch.is_autocast_enabled(output.device.type):
                    self.recorder.note_dtype(torch.get_autocast_dtype(output.device.type))
                if module is not None:
                    self.current.take_output(module, output)
        if self.depth == 0:
            self.recorder.end_pass(self.current, options, result)
            self.current = None

    def _compile(self, real: Function) -> Function:
        """No hook runs inside compiled code, so a compiled function that is given tensors counts as a model's call."""

        def compile_function(model: Any = None, **settings: Any) -> Any:
            if model is None:
                return functools.partial(compile_function, **settings)
            compiled = real(model, **settings)
            if isinstance(compiled, nn.Module | type):
                return compiled
            owner = getattr(model, "__self__", None)
            module = owner if isinstance(owner, nn.Module) else None

            def run(*arguments: Any, **options: Any) -> Any:
                given = [tensor for _, tensor in tensors_in((arguments, options))]
                # A compiled loss or optimizer kernel gets what a model or backward has made.
                if (
                    self.depth > 0
                    or not given
                    or not torch.is_grad_enabled()
                    or (module is None and given[0].requires_grad)
                ):
                    return compiled(*arguments, **options)
                self.enter(module, arguments)
                result = None
                try:
                    result = compiled(*arguments, **options)
                finally:
                    self.leave(module, options, result)
                return result

            run_eagerly = torch.compiler.disable(run, recursive=False)

            @functools.wraps(compiled)
            def call(*arguments: Any, **options: Any) -> Any:
                return (compiled if torch.compiler.is_compiling() else run_eagerly)(*arguments, **options)

            return call

        return compile_function

    def _backward(self, real: Function) -> Function:
        before, after = untraced(self._before_backward), untraced(self.recorder.after_backward)
        with_headroom = untraced(self.scalers.backward)

        def backward(*arguments: Any, **options: Any) -> None:
            if _in_backward():
                real(*arguments, **options)
                return
            before()
            if self.recorder.skips.headroom > 1:
                with_headroom(real, *arguments, **options)
            else:
                real(*arguments, **options)
            after()

        return backward

    def _before_backward(self) -> None:
        if self.current is not None:
            self.current.used = True
        self.recorder.before_backward()

    def _optimizer_init(self, real: Function) -> Function:
        def init(optimizer: Optimizer, *arguments: Any, **options: Any) -> None:
            real(optimizer, *arguments, **options)
            self.recorder.models.optimizers.append(weakref.ref(optimizer))

        return init

    def _scaler_new(self, kind: type, *_: Any, **__: Any) -> Any:
        """Patches a scaler's own class, since a subclass may replace the methods."""
        if id(kind) not in self.adapted:
            self.adapted.add(id(kind))
            _patch(kind, "unscale_", self.scalers.unscale)
            _patch(kind, "step", self.scalers.step)
        return object.__new__(kind)

    def _zero_grad(self, parameters_of: Function) -> Callable[[Function], Function]:
        def make(real: Function) -> Function:
            @untraced
            def report(owner: Any) -> None:
                self.recorder.zeroed(parameters_of(owner))

            def zero_grad(owner: Any, *arguments: Any, **options: Any) -> Any:
                report(owner)
                return real(owner, *arguments, **options)

            return zero_grad

        return make

    def _clip(self, real: Function) -> Function:
        def clip(parameters: Any, *arguments: Any, **options: Any) -> Any:
            listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
            return self._clipping(listed, functools.partial(real, listed), arguments, options)

        return clip

    @untraced
    def _clipping(self, tensors: list[Tensor], clip: Function, arguments: Any, options: Any) -> Any:
        if self.in_framework_step:
            return clip(*arguments, **options)
        self.recorder.before_clipping(tensors)
        norm = clip(*arguments, **options)
        # With no limit, the call only measures, and may be meant to measure a part.
        if norm is not None and math.isfinite(arguments[0] if arguments else options["max_norm"]):
            self.recorder.after_clipping(norm)
        return norm

    def before_step(self, optimizer: Optimizer, arguments: Any, options: Any) -> tuple[Any, Any] | None:
        if self.recorder.finished:
            self.on_step_past_end()
        if is_skipping(optimizer):
            return None
        # A sharded optimizer hands this rank's part to an inner one.
        if self.in_framework_step or any(
            isinstance(getattr(optimizer, name, None), Optimizer) for name in ("optim", "optimizer")
        ):
            return None
        record = functools.partial(self.recorder.before_step, optimizer.param_groups, optimizer.state)
        closure = options.get("closure", arguments[1] if len(arguments) > 1 else None)
        if closure is None:
            record()
            return None
        pending = [record]

        def evaluate() -> Any:
            loss = closure()
            if pending:
                pending.pop()()
            return loss

        return (
            (arguments, options | {"closure": evaluate})
            if "closure" in options
            else ((arguments[0], evaluate, *arguments[2:]), options)
        )

    def after_step(self, optimizer: Optimizer, arguments: Any, options: Any) -> None:
        if not is_skipping(optimizer):
            self.recorder.after_step()

    def _adapt_frameworks(self) -> None:
        """DeepSpeed and FairScale clip and step in calls of their own."""
        models = self.recorder.models
        for owner in [*models.tops, *(reference() for reference in models.optimizers)]:
            if id(owner) in self.adapted:
                continue
            self.adapted.add(id(owner))
            if isinstance(owner, nn.Module) and is_deepspeed(owner):
                _patch(owner, "_take_model_step", functools.partial(self._deepspeed_step, owner))
            elif hasattr(owner, "clip_grad_norm") and isinstance(inner := getattr(owner, "optim", None), Optimizer):
                own = [parameter for group in inner.param_groups for parameter in group["params"]]
                _patch(owner, "clip_grad_norm", functools.partial(self._sharded_clip, own))

    def _sharded_clip(self, own: list[Tensor], real: Function) -> Function:
        return lambda *arguments, **options: self._clipping(own, real, arguments, options)

    def _deepspeed_step(self, engine: Any, real: Function) -> Function:
        def step(*arguments: Any, **options: Any) -> None:
            if self.recorder.finished:
                self.on_step_past_end()
            self.recorder.before_step([{"params": list(engine.parameters()), "lr": engine.get_lr()}], {})
            self.in_framework_step = True
            try:
                real(*arguments, **options)
            finally:
                self.in_framework_step = False
            self.recorder.after_step()

        return step
