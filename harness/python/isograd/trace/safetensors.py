"""safetensors files. A user's interpreter need have neither that package nor NumPy."""

import json
import math
import mmap
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path

_ITEM_BYTES = {"F64": 8, "F32": 4, "BF16": 2, "F16": 2, "I64": 8, "BOOL": 1}


@dataclass(frozen=True)
class Array:
    """A tensor of any framework. `blocks` yields its bytes on demand, so a device's tensor is never copied whole."""

    dtype: str
    shape: tuple[int, ...]
    blocks: Callable[[], Iterable[memoryview]]

    @property
    def item_bytes(self) -> int:
        return _ITEM_BYTES[self.dtype]

    def crc32(self) -> int:
        return reduce(lambda digest, block: zlib.crc32(block, digest), self.blocks(), 0)


def save(path: Path, arrays: dict[str, Array], on_progress: Callable[[], None]) -> None:
    header, end = {}, 0
    # The widest come first, so that every array is aligned.
    for name, array in sorted(arrays.items(), key=lambda item: -item[1].item_bytes):
        begin, end = end, end + math.prod(array.shape) * array.item_bytes
        header[name] = {"dtype": array.dtype, "shape": array.shape, "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in header:
            file.writelines(arrays[name].blocks())
            on_progress()


def load(path: Path) -> dict[str, Array]:
    """Each array has one block, which is a view of the mapped file. So only what is used is read."""
    with path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    start = 8 + int.from_bytes(memory[:8], "little")
    data = memoryview(memory)[start:]
    return {
        name: Array(entry["dtype"], tuple(entry["shape"]), partial(iter, [data[slice(*entry["data_offsets"])]]))
        for name, entry in json.loads(memory[8:start]).items()
    }
