"""Switches off what makes a sample's gradient depend on its rank by design: dropout, and on request BatchNorm."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Noise:
    def __init__(self, freezes_batchnorm: bool) -> None:
        self.freezes_batchnorm = freezes_batchnorm
        self.dropout = False
        self.batchnorms: dict[str, None] = {}
        for name in ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"):
            setattr(F, name, self._without_dropout(getattr(F, name), "alpha" not in name))
        setattr(torch, "dropout", self._without_dropout(torch.dropout, True))  # noqa: B010
        setattr(F, "scaled_dot_product_attention", self._without_attention_dropout(F.scaled_dot_product_attention))  # noqa: B010

    def _note(self, active: Any) -> None:
        if not torch.compiler.is_compiling() and active:
            self.dropout = True

    def _without_dropout(self, real: Callable[..., Tensor], usually_training: bool) -> Callable[..., Tensor]:
        def dropout(
            input: Tensor, p: float = 0.5, training: bool = usually_training, inplace: bool = False, train: bool = True
        ) -> Tensor:
            self._note(p > 0 and training and train)
            return input

        return functools.update_wrapper(dropout, real, assigned=("__name__", "__doc__"))

    def _without_attention_dropout(self, real: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def attention(
            query: Tensor,
            key: Tensor,
            value: Tensor,
            attn_mask: Any = None,
            dropout_p: float = 0,
            *more: Any,
            **options: Any,
        ) -> Tensor:
            self._note(dropout_p > 0)
            if torch.compiler.is_compiling():
                return real(query, key, value, attn_mask, 0.0, *more, **options)
            # Tensor subclasses know the function by comparing it with this attribute.
            setattr(F, "scaled_dot_product_attention", real)  # noqa: B010
            try:
                return real(query, key, value, attn_mask, 0.0, *more, **options)
            finally:
                setattr(F, "scaled_dot_product_attention", attention)  # noqa: B010

        return attention

    def quieten(self, paths: dict[nn.Module, str]) -> None:
        """Before each call of a model, since a script may call train() at any time."""
        for module, path in paths.items():
            if isinstance(module, nn.modules.dropout._DropoutNd):
                self._note(module.training and module.p > 0)
            elif isinstance(module, nn.RNNBase) and module.dropout > 0:
                self._note(module.training)
                module.dropout = 0.0
            elif type(module).__name__.endswith(("DropPath", "StochasticDepth")):
                self._note(module.training)
                module.training = False
            elif isinstance(module, nn.modules.batchnorm._BatchNorm):
                self._quieten_batchnorm(module, path)

    def _quieten_batchnorm(self, module: nn.modules.batchnorm._BatchNorm, path: str) -> None:
        if not module.training and module.running_mean is not None:
            return
        if self.freezes_batchnorm or not isinstance(module, nn.SyncBatchNorm):
            self.batchnorms[path] = None
        if self.freezes_batchnorm:
            module.training = False
            if module.running_mean is None and module.weight is not None:
                module.running_mean = torch.zeros_like(module.weight.data)
                module.running_var = torch.ones_like(module.weight.data)
