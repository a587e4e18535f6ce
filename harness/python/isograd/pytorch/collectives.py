"""Sees every collective that PyTorch issues, from Python or from C++, where they all pass: in the dispatcher."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from isograd.pytorch.tensors import PRECISIONS
from isograd.trace.steps import Call

_OPERATIONS = {
    "all_reduce": ("allreduce_", "allreduce_coalesced_"),
    "all_gather": ("allgather_", "_allgather_base_", "allgather_coalesced_", "allgather_into_tensor_coalesced_"),
    "reduce_scatter": ("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"),
    "all_to_all": ("alltoall_", "alltoall_base_"),
    "broadcast": ("broadcast_",),
    "reduce": ("reduce_",),
    "gather": ("gather_",),
    "scatter": ("scatter_",),
    "barrier": ("barrier",),
    "send": ("send",),
    "receive": ("recv_",),
}
_Function = TypeVar("_Function", bound=Callable[..., Any])


def not_compiled(function: _Function) -> _Function:
    """Keeps PyTorch's compiler out of one of isograd's own hooks, and out of all that it calls."""
    return cast(_Function, torch.compiler.disable(function))


def pose_as_own_host() -> None:
    """NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts. Call it before NCCL starts."""
    os.environ["NCCL_HOSTID"] = f"{os.uname().nodename}-{os.getpid()}"


def _describe(operation: str, arguments: tuple[Any, ...]) -> Call:
    position = next(i for i, argument in enumerate(arguments) if isinstance(argument, torch.ScriptObject))
    group = dist.ProcessGroup.unbox(arguments[position])
    known = dist.distributed_c10d._world.pg_group_ranks
    ranks = tuple(known.get(group, range(group.size())))
    sides = [tree_leaves(side) for side in arguments[:position]]
    size = max(sum(tensor.numel() * tensor.element_size() for tensor in side) for side in sides)
    # The engine numbers its meshes' axes, as in "mesh_tp#3".
    axis = group.group_desc.removeprefix("mesh_").partition("#")[0]
    name = {"default_pg": "world", "undefined": "a group"}.get(axis, axis)
    peer = ranks[arguments[position + 1]] if operation in ("send", "receive") else None
    precision = PRECISIONS.get(sides[0][0].dtype) if sides[0] else None
    return Call(operation, name, group.group_name, ranks, size, precision, peer)


class CollectiveHook:
    """Reports calls from construction until close(). Other operators run as fast as before."""

    def __init__(self, report: Callable[[Call], None]) -> None:
        self._report, self._muted = report, False
        library = torch.library.Library("c10d", "IMPL")
        self.close: Callable[[], None] = library._destroy
        below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
        for operation, names in _OPERATIONS.items():
            for name in names:
                kernel = partial(self._kernel, operation, getattr(torch.ops.c10d, name).default, below)
                library.impl(name, kernel, "BackendSelect", with_keyset=True)

    @not_compiled
    def _kernel(self, operation: str, real: Any, below: Any, keys: Any, /, *arguments: Any, **options: Any) -> Any:
        if not self._muted:
            self._report(_describe(operation, arguments))
        return real.redispatch(keys & below, *arguments, **options)

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Hides isograd's own collectives."""
        was, self._muted = self._muted, True
        try:
            yield
        finally:
            self._muted = was
