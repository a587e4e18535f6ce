"""Switches off dropout where its masks cannot be replayed, and on request BatchNorm. Notes any other noise."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isograd.trace.files import Json
from isograd.trace.findings import Code


def generator_states(device: torch.device) -> list[Tensor]:
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]


class Noise:
    def __init__(self, accepted: list[str], keeps_dropout: bool = False) -> None:
        self.freezes_batchnorm = Code.BATCHNORM.value in accepted
        self._watched: tuple[torch.device, list[Tensor]] | None = None
        self.dropout = False
        self.batchnorms: dict[str, None] = {}
        self._keeps_dropout = keeps_dropout
        if keeps_dropout:
            return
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
        def attention(*arguments: Any, **options: Any) -> Tensor:
            # Its fifth parameter is dropout_p.
            self._note(options.pop("dropout_p", arguments[4] if len(arguments) > 4 else 0) > 0)
            arguments = (*arguments[:4], 0.0, *arguments[5:]) if len(arguments) > 4 else arguments
            if torch.compiler.is_compiling():
                return real(*arguments, **options)
            # Tensor subclasses know the function by comparing it with this attribute.
            setattr(F, "scaled_dot_product_attention", real)  # noqa: B010
            try:
                return real(*arguments, **options)
            finally:
                setattr(F, "scaled_dot_product_attention", attention)  # noqa: B010

        return attention

    def switch_off(self, paths: dict[nn.Module, str]) -> None:
        """Call it before each call of a model, since a script may call train() at any time."""
        for module, path in paths.items():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                self._note_batchnorm(module, path)
            elif self._keeps_dropout:
                continue
            elif isinstance(module, nn.modules.dropout._DropoutNd):
                self._note(module.training and module.p > 0)
            elif isinstance(module, nn.RNNBase) and module.dropout > 0:
                self._note(module.training)
                module.dropout = 0.0
            elif type(module).__name__.endswith(("DropPath", "StochasticDepth")):
                self._note(module.training)
                module.training = False

    def _note_batchnorm(self, module: nn.modules.batchnorm._BatchNorm, path: str) -> None:
        if not module.training and module.running_mean is not None:
            return
        if self.freezes_batchnorm or not isinstance(module, nn.SyncBatchNorm):
            self.batchnorms[path] = None
        if self.freezes_batchnorm:
            module.training = False
            if module.running_mean is None and module.weight is not None:
                module.running_mean = torch.zeros_like(module.weight.data)
                module.running_var = torch.ones_like(module.weight.data)

    def watch_generators(self, device: torch.device | None) -> None:
        """None ends the watch."""
        self._watched = None if device is None else (device, generator_states(device))

    def watch_on(self) -> None:
        """From here on, if it is watching."""
        self.watch_generators(None if self._watched is None else self._watched[0])

    @property
    def is_watching(self) -> bool:
        return self._watched is not None

    def has_drawn(self) -> bool:
        return self._watched is not None and not all(
            map(torch.equal, self._watched[1], generator_states(self._watched[0]))
        )

    def json(self) -> Json:
        return {"batchnorms": list(self.batchnorms), "dropout": self.dropout}
