"""Ring attention by PyTorch's private functions. Its public context_parallel knows only CUDA's kernels."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_SEQUENCE = 2


def _ring() -> Any:
    from torch.distributed.tensor.experimental._context_parallel import _attention

    return _attention


class _Ring(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, q: Tensor, k: Tensor, v: Tensor, group: dist.ProcessGroup) -> Tensor:
        aten = torch.ops.aten
        kernel = (
            aten._scaled_dot_product_flash_attention_for_cpu if q.is_cpu else aten._scaled_dot_product_flash_attention
        )
        # It would merge the turns in fp32 even where that is the narrower type.
        _ring()._cp_options.convert_to_f32 = q.dtype != torch.float64
        out, log_sums, *rest = _ring()._templated_ring_attention(group, _SEQUENCE, kernel, q, k, v, is_causal=True)
        context.save_for_backward(q, k, v, out, log_sums)
        names = "cum_seq_q", "cum_seq_k", "max_q", "max_k", "philox_seed", "philox_offset"
        context.group, context.options = group, dict(zip(names, rest, strict=False), dropout_p=0.0)
        mixed: Tensor = out
        return mixed

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        aten = torch.ops.aten
        kernel = aten._scaled_dot_product_flash_attention_backward
        if gradient.is_cpu:
            kernel = aten._scaled_dot_product_flash_attention_for_cpu_backward
        gradients = _ring()._templated_ring_attention_backward(
            context.group, _SEQUENCE, kernel, gradient, "grad_out", *context.saved_tensors, True, **context.options
        )
        return *gradients[:3], None


def ring_attention(q: Tensor, k: Tensor, v: Tensor, group: dist.ProcessGroup) -> Tensor:
    """On [rows, heads, positions, head_dim], where a rank has one piece from each end of the rows."""
    mixed: Tensor = _Ring.apply(q, k, v, group)
    return mixed
