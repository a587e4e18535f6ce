"""Finds 16-bit arithmetic inside an optimizer, such as Muon's."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# Making a 16-bit copy of the weights rounds nothing that the update depends on.
_COPIES = ("copy_", "_to_copy", "_foreach_copy_", "detach", "view", "alias", "empty_like", "zeros_like", "zero_")


class RoundingWatch(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.precision: str | None = None

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        result = function(*arguments, **(options or {}))
        if function.overloadpacket.__name__ not in _COPIES and not function.is_view:
            dtypes = {leaf.dtype for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)}
            if torch.bfloat16 in dtypes or (torch.float16 in dtypes and self.precision is None):
                self.precision = "bf16" if torch.bfloat16 in dtypes else "fp16"
        return result
