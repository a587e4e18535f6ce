"""PyTorch's process-wide settings, as reference/precision.cpp makes them for the native engine."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch


def configure_kernels() -> None:
    """NVIDIA's containers set TORCH_ALLOW_TF32_CUBLAS_OVERRIDE, which turns TF32 on until it is turned off."""
    # cuBLAS reads this when it starts, and repeats itself only with it.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    # This sets both `allow_tf32` and `fp32_precision`. Inductor's read of the first raises if they disagree.
    torch.set_float32_matmul_precision("highest")
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    # Recent GPUs prefer it, but not in deterministic mode, so the timed pass would use a kernel that was not judged.
    torch.backends.cuda.enable_cudnn_sdp(False)


def _product(
    real: Any, slow: list[torch.dtype], keys: torch.DispatchKeySet, *factors: torch.Tensor, **options: Any
) -> Any:
    keys &= torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    if not all(factor.is_cpu and factor.dtype in slow for factor in factors):
        return real.redispatch(keys, *factors, **options)
    return real.redispatch(keys, *(factor.float() for factor in factors), **options).to(factors[0].dtype)


@contextmanager
def narrow_products_through_fp32() -> Iterator[None]:
    """Where oneDNN lacks the type, PyTorch's own loop takes many times longer. It too sums in fp32 and rounds once."""
    library = torch.library.Library("aten", "IMPL")
    fast = {
        torch.bfloat16: torch.ops.mkldnn._is_mkldnn_bf16_supported(),
        torch.float16: torch.ops.mkldnn._is_mkldnn_fp16_supported(),
    }
    slow = [dtype for dtype in fast if not fast[dtype]]
    for name in ("mm", "addmm") if slow else ():
        library.impl(
            name, partial(_product, getattr(torch.ops.aten, name).default, slow), "BackendSelect", with_keyset=True
        )
    try:
        yield
    finally:
        library._destroy()
