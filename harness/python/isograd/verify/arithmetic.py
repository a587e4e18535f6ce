"""Precisions that a script's fp32 products use though no tensor's dtype shows them."""

import os
from collections.abc import Iterable
from functools import cache

import torch
import torch.nn.functional as F
from torch import nn


def _gpu_has_tf32() -> bool:
    return os.environ.get("NVIDIA_TF32_OVERRIDE") != "0" and torch.cuda.is_tf32_supported()


@cache
def _cpu_rounds(operation: str, setting: str) -> bool:
    """The setting only permits oneDNN to round, and most CPUs have no use for that. So this tries it."""
    values = torch.full((64, 64), 1 + 2**-12, dtype=torch.float32, device="cpu")
    identity = torch.eye(64, dtype=torch.float32, device="cpu")
    with torch.autocast("cpu", enabled=False):
        if operation == "matmul":
            return not torch.equal(values @ identity, values)
        images = values.view(4, 64, 4, 4)
        return not torch.equal(F.conv2d(images, identity.view(64, 64, 1, 1)), images)


def hidden_precisions(device_type: str, modules: Iterable[nn.Module]) -> set[str]:
    """Reads `fp32_precision`, which the older settings set too. Reading those raises once a script has used it."""
    kinds = {"conv": nn.modules.conv._ConvNd, "rnn": nn.RNNBase}
    used = {"matmul"} | {name for module in modules for name, kind in kinds.items() if isinstance(module, kind)}
    if device_type == "cuda":
        owners = (torch.backends.cuda if name == "matmul" else torch.backends.cudnn for name in sorted(used))
        settings = {getattr(owner, name).fp32_precision for owner, name in zip(owners, sorted(used), strict=True)}
        return {"tf32"} if "tf32" in settings and _gpu_has_tf32() else set()
    allowed = {name: getattr(torch.backends.mkldnn, name).fp32_precision for name in used}
    return {setting for name, setting in allowed.items() if setting in ("bf16", "tf32") and _cpu_rounds(name, setting)}
