"""A rank's tensors as the pieces of a trace: which part it holds, and that part's bytes."""

import ctypes
import math
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from isograd.trace.files import Json
from isograd.trace.safetensors import Array
from isograd.trace.steps import Region, Scaled

PRECISIONS = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32", torch.float64: "fp64"}
_NAMES = {torch.float64: "F64", torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}
_NAMES |= {torch.int64: "I64", torch.bool: "BOOL"}
_DTYPES = {name: dtype for dtype, name in _NAMES.items()}


def local(tensor: Tensor) -> Tensor:
    """This rank's own memory of a tensor, outside autograd."""
    if not isinstance(tensor, DTensor):
        return tensor.data
    values = tensor._local_tensor
    return (values.wait() if hasattr(values, "wait") else values).data


def spec_of(tensor: Tensor) -> Any:
    """DistributedDataParallel replaces a DTensor by its local part, and notes on that what it was."""
    return tensor._spec if isinstance(tensor, DTensor) else getattr(tensor, "_st_info", None)


def region_of(tensor: Tensor, gathered: Tensor | None = None) -> Region:
    """Of its own part, or of a plain tensor that FSDP has gathered from that."""
    if (spec := spec_of(tensor)) is None:
        return Region.whole(tensor.shape)
    mesh = spec.mesh
    offset, extent = [0] * tensor.dim(), list(spec.shape)
    cuts = [(axis, placement) for axis, placement in enumerate(spec.placements) if hasattr(placement, "dim")]
    if gathered is not None:
        last = {placement.dim: (axis, placement) for axis, placement in cuts}
        cuts = [cut for dim, cut in last.items() if gathered.shape[dim] != spec.shape[dim]]
    own = local(tensor if gathered is None else gathered)
    # FSDP cuts what tensor parallelism has left, though its axis comes first. It marks such a cut as strided.
    for axis, placement in sorted(cuts, key=lambda cut: hasattr(cut[1], "split_factor")):
        dim = placement.dim
        size = -(-extent[dim] // mesh.size(axis))
        start = min(size * mesh.get_local_rank(axis), extent[dim])
        offset[dim], extent[dim] = offset[dim] + start, min(size, extent[dim] - start)
    if tuple(extent) != own.shape and own.numel() + math.prod(extent) > 0:
        raise ValueError(f"a DTensor with the placements {spec.placements} is not one block on each rank")
    return Region.block(spec.shape, offset, extent)


def reduced_gradient(parameter: Tensor) -> Tensor | None:
    """This rank's part of the gradient. A sum that DTensor has put off is done here, by all ranks together."""
    gradient = parameter.grad
    if isinstance(gradient, DTensor) and isinstance(parameter, DTensor) and gradient.placements != parameter.placements:
        gradient = gradient.redistribute(placements=parameter.placements)
    if gradient is None:
        return None
    return gradient.to_dense() if gradient.is_sparse else local(gradient)


def whole(tensor: Tensor) -> Tensor:
    """All ranks that share a DTensor must call this."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def memory_of(tensor: Tensor) -> memoryview:
    """The tensor's own bytes if it is contiguous and on the host, and else a copy's."""
    host = tensor.detach().cpu().contiguous()
    if host.nbytes == 0:
        return memoryview(b"")
    memory: Any = (ctypes.c_char * host.nbytes).from_address(host.data_ptr())
    memory.owner = host
    return memoryview(memory).cast("B")


def to_array(tensor: Tensor) -> Array:
    return Array(_NAMES[tensor.dtype], tensor.shape, lambda: map(memory_of, tensor.reshape(-1).split(1 << 24)))


def to_tensor(loaded: Array) -> Tensor:
    [memory] = loaded.blocks()
    return torch.frombuffer(memory, dtype=_DTYPES[loaded.dtype]).view(loaded.shape)


def scale(gradient: Tensor, scaled: Scaled) -> Tensor:
    product = gradient * scaled.factor
    return product if scaled.limit is None else product.clamp_(-scaled.limit, scaled.limit)


def assemble(pieces: dict[Region, Array | tuple[Array, Scaled]], shape: tuple[int, ...]) -> Tensor | None:
    """None unless there are pieces, and all belong to a tensor of that shape. It may be a view of a mapped file."""
    if {region.shape for region in pieces} != {shape}:
        return None
    result = None
    for region, piece in pieces.items():
        values = to_tensor(piece) if isinstance(piece, Array) else scale(to_tensor(piece[0]), piece[1])
        if len(pieces) == 1 and values.numel() == math.prod(shape):
            return values.view(shape)
        result = torch.zeros(shape, dtype=values.dtype, device="cpu") if result is None else result
        flat = result[region.slices].reshape(-1)
        flat[region.begin : region.end] = values.reshape(-1)
        result[region.slices] = flat.view(region.extent)
    return result


def device_keys(device: torch.device) -> Json:
    uuid = f"GPU-{torch.cuda.get_device_properties(device).uuid}" if device.type == "cuda" else None
    return {"device": str(device), "device_uuid": uuid}
