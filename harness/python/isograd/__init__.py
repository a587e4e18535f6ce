"""What a script can tell `verify` and `audit` that PyTorch's hooks cannot see. Anywhere else these calls do nothing.

docs/verify.md has an example of each.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.distributed import ProcessGroup

    from isograd.record.listener import Listener

__all__ = ["flat", "gradients", "name", "samples", "split", "step"]

_recorder: Listener | None = None


def name(part: nn.Module | Tensor, path: str) -> None:
    """`part` is what the one-process model calls `path`, such as "layers.2" or "head.weight"."""
    if _recorder is not None:
        _recorder.models.declare_name(part, path)


def split(parameter: Tensor, dim: int, group: ProcessGroup | None = None) -> None:
    """The ranks of `group` hold consecutive parts of this parameter along `dim`. All of them must call this."""
    if _recorder is not None:
        from isograd.record.adapter import Split

        with _recorder.own_work():
            _recorder.models.declare_split(Split(parameter, dim, group))


def flat(shard: Tensor, parameters: Iterable[Tensor], start: int) -> None:
    """The optimizer updates `shard`: a copy of these parameters, flattened and joined, from element `start` on."""
    if _recorder is not None:
        listed = list(parameters)
        starts = accumulate((parameter.numel() for parameter in listed), initial=-start)
        _recorder.models.declare_flat(shard, zip(listed, starts, strict=False))


def samples(*tensors: Tensor) -> None:
    """This rank is about to train on these samples, one for each index of the first dim."""
    if _recorder is not None:
        _recorder.declare_samples(tensors)


def gradients() -> None:
    """The gradients are now reduced, and the script is about to clip them by hand."""
    if _recorder is not None:
        _recorder.before_clipping(None)


@contextmanager
def step(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Around an update of these parameters that no torch.optim optimizer makes."""
    if _recorder is not None:
        _recorder.before_step([{"params": list(parameters)}], None)
    yield
    if _recorder is not None:
        _recorder.after_step()
