"""PyTorch's process-wide settings, as reference/precision.cpp makes them for the native engine."""

import os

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
