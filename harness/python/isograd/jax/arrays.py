"""Between NumPy's arrays and a trace's."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from isograd.trace.files import Json
from isograd.trace.safetensors import Array

Host = np.ndarray[Any, Any]

_DTYPES: dict[str, Any] = {"F64": "float64", "F32": "float32", "BF16": jnp.bfloat16, "F16": "float16"}
_DTYPES |= {"I64": "int64", "BOOL": "bool"}
_NAMES = {np.dtype(dtype): name for name, dtype in _DTYPES.items()}


def memory_of(values: Host) -> memoryview:
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).data


def to_array(values: Host) -> Array:
    return Array(_NAMES[values.dtype], values.shape, lambda: [memory_of(values)])


def to_numpy(loaded: Array) -> Host:
    [memory] = loaded.blocks()
    return np.frombuffer(memory, _DTYPES[loaded.dtype]).reshape(loaded.shape)


def device_keys(device: Any) -> Json:
    return {"device": "cpu" if device.platform == "cpu" else f"cuda:{device.local_hardware_id}"}
