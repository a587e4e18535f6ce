"""safetensors files, with nothing but PyTorch: a user's interpreter need have neither that package nor NumPy."""

import ctypes
import json
import mmap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "I64": torch.int64,
    "BOOL": torch.bool,
}


def memory_of(tensor: Tensor) -> memoryview:
    """The tensor's own bytes if it is contiguous and on the host, and else a copy's."""
    host = tensor.detach().cpu().contiguous()
    if host.nbytes == 0:
        return memoryview(b"")
    memory: Any = (ctypes.c_char * host.nbytes).from_address(host.data_ptr())
    memory.owner = host
    return memoryview(memory).cast("B")


def raw_bytes(tensor: Tensor) -> bytes:
    return bytes(memory_of(tensor))


def save(path: Path, tensors: dict[str, Tensor], on_progress: Callable[[], None]) -> None:
    names = {dtype: name for name, dtype in _DTYPES.items()}
    header, offset = {}, 0
    # The widest first, so that every tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].element_size())
    for name, tensor in ordered:
        header[name] = {
            "dtype": names[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": [offset, offset + tensor.nbytes],
        }
        offset += tensor.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, tensor in ordered:
            file.write(memory_of(tensor))
            on_progress()


def load(path: Path) -> dict[str, Tensor]:
    """The tensors are views of the mapped file, so only what is used is read."""
    with path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    start = 8 + int.from_bytes(memory[:8], "little")
    tensors = {}
    for name, entry in json.loads(memory[8:start]).items():
        begin, end = entry["data_offsets"]
        dtype = _DTYPES[entry["dtype"]]
        count = (end - begin) // dtype.itemsize
        tensors[name] = torch.frombuffer(memory, dtype=dtype, count=count, offset=start + begin).view(entry["shape"])
    return tensors
