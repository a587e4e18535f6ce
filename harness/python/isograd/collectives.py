"""Sees every collective that PyTorch issues, from Python or from C++, where they all pass: in the dispatcher."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from isograd.launch import Json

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


def untraced(function: _Function) -> _Function:
    """Keeps torch.compile out of one of isograd's own hooks."""
    return cast(_Function, torch.compiler.disable(function))


@dataclass(frozen=True)
class Call:
    operation: str
    group: str
    group_id: str
    ranks: tuple[int, ...]
    bytes: int  # Of the whole array.
    dtype: torch.dtype | None
    peer: int | None  # Of a send or a receive, as a rank of the world.

    @property
    def even(self) -> bool:
        """Whether all members must give the same size."""
        return self.operation not in ("all_to_all", "gather", "scatter", "barrier")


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
    return Call(operation, name, group.group_name, ranks, size, sides[0][0].dtype if sides[0] else None, peer)


class Tap:
    """Reports calls from construction until close(). Nothing but collectives pays for it."""

    def __init__(self, report: Callable[[Call], None]) -> None:
        self._report = report
        self._muted = False
        self._library = torch.library.Library("c10d", "IMPL")
        below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
        for operation, names in _OPERATIONS.items():
            for name in names:
                self._library.impl(name, self._kernel(operation, name, below), "BackendSelect", with_keyset=True)

    def _kernel(self, operation: str, name: str, below: torch.DispatchKeySet) -> Callable[..., Any]:
        real = getattr(torch.ops.c10d, name).default

        def kernel(keys: torch.DispatchKeySet, *arguments: Any, **options: Any) -> Any:
            if not self._muted:
                self._report(_describe(operation, arguments))
            return real.redispatch(keys & below, *arguments, **options)

        return untraced(kernel)

    @contextmanager
    def muted(self) -> Iterator[None]:
        """For isograd's own collectives."""
        was, self._muted = self._muted, True
        try:
            yield
        finally:
            self._muted = was

    def close(self) -> None:
        self._library._destroy()


class Traffic:
    """A manifest's `traffic`."""

    def __init__(self) -> None:
        self._payloads: Counter[str] = Counter()
        self._groups: dict[str, tuple[int, ...]] = {}
        self._sent = 0.0

    def add(self, call: Call) -> None:
        size = len(call.ranks)
        if size == 1 or call.operation == "barrier":
            return
        self._payloads[f"{call.group}/{call.operation}"] += call.bytes
        self._groups.setdefault(call.group, call.ranks)
        # What a ring sends; the library's real algorithm is not visible from here.
        shares = {"all_reduce": 2 * (size - 1) / size, "send": 1, "receive": 0}
        self._sent += call.bytes * shares.get(call.operation, (size - 1) / size)

    def json(self) -> Json:
        return {"payloads": dict(self._payloads), "groups": self._groups, "bytes_sent": self._sent}
