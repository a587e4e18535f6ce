"""torch.compile. No hook runs inside compiled code, so a compiled function that gets tensors counts as a model."""

import functools
import warnings
from typing import Any

import torch
from torch import nn

from isograd.record.adapter import Adapter, Function, patch
from isograd.record.hooks import Hooks
from isograd.record.passes import tensors_in


class Compile(Adapter):
    wrapped_attribute = "_orig_mod"

    def install(self, hooks: Hooks) -> None:
        self._hooks = hooks
        # PyTorch warns of the recorder's hooks with a plain UserWarning, which only its text sets apart.
        warnings.filterwarnings("ignore", message=".*global hooks on modules.*")
        patch(torch, "compile", self._compile)

    def _compile(self, real: Function, model: Any = None, **settings: Any) -> Any:
        if model is None:
            return functools.partial(self._compile, real, **settings)
        self._hooks.keeps_modules = True
        self._hooks.enter_modules()
        compiled = real(model, **settings)
        if isinstance(compiled, nn.Module | type):
            return compiled
        owner = getattr(model, "__self__", None)
        run = functools.partial(self._run, compiled, owner if isinstance(owner, nn.Module) else None)
        run_eagerly = torch.compiler.disable(run, recursive=False)

        @functools.wraps(compiled)
        def call(*arguments: Any, **options: Any) -> Any:
            return (compiled if torch.compiler.is_compiling() else run_eagerly)(*arguments, **options)

        return call

    def _run(self, compiled: Function, module: nn.Module | None, /, *arguments: Any, **options: Any) -> Any:
        given = []
        with self._hooks.recorder.guarded():
            given = [tensor for _, tensor in tensors_in((arguments, options))]
        # A compiled loss or optimizer kernel is no model: it gets what a model or backward has made.
        is_model = given and torch.is_grad_enabled() and (module is not None or not given[0].requires_grad)
        if self._hooks.depth > 0 or not is_model:
            return compiled(*arguments, **options)
        arguments = self._hooks.before_forward(module, arguments, options)
        result = None
        try:
            return (result := compiled(*arguments, **options))
        finally:
            self._hooks.after_forward(module, arguments, result)
