"""Reports the steps that a loss scaler skips, and has a reference run skip those of the parallel run."""

import itertools
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from isograd.record.listener import Listener


class Overflows:
    def __init__(self, recorder: Listener) -> None:
        self._recorder, self._count = recorder, itertools.count()
        self._numbers: WeakKeyDictionary[Any, int] = WeakKeyDictionary()

    def number(self, optimizer: Any) -> int:
        if optimizer not in self._numbers:
            self._numbers[optimizer] = next(self._count)
        return self._numbers[optimizer]

    def force(self, optimizer: Any, overflow: Callable[[], None]) -> bool:
        """Calls `overflow` if the parallel run had one. It is real, so that the scale and the script react to it."""
        recorder = self._recorder
        if recorder.finished or recorder.skips is None or not recorder.skips.is_forced(self.number(optimizer)):
            return False
        recorder.skips.check_forced(recorder.norm_after_backward(), recorder.facts.precisions)
        with recorder.own_work():
            overflow()
        return True

    def note(self, optimizer: Any, tensors: list[Tensor], is_skipped: bool, can_shrink: bool = False) -> None:
        """With `can_shrink`, a reference run that overflows by itself is repeated at a lower scale."""
        recorder = self._recorder
        if recorder.finished:
            return
        with recorder.guarded():
            if recorder.skips is not None:
                with recorder.own_work():
                    recorder.skips.note(self.number(optimizer), is_skipped, can_shrink)
            if is_skipped:
                recorder.skipped(tensors)
