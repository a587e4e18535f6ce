"""The replay record: what each rank of the parallel run was given, for the one-process runs to take over.

It holds a user's training data, so nothing of it enters a manifest.
"""

import io
import pickle
import sys
import traceback
from collections import defaultdict
from collections.abc import Hashable
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from isograd.runtime.flight import is_users


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # A sample is often a view, which would take its whole data set along.
        if type(value) is Tensor and value.layout == torch.strided and value.untyped_storage().nbytes() > value.nbytes:
            return value.detach().clone().__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return NotImplemented


def pack(value: Any) -> bytes | None:
    """None for what cannot be pickled, which is then not replayed."""
    data = io.BytesIO()
    try:
        _Pickler(data).dump(value)
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError):
        return None
    return data.getvalue()


def call_site() -> str:
    """The lines of the user's own code that lead here, innermost first."""
    stack = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    # Where a script starts its own processes, what lies beyond that is not the same in both runs.
    own = takewhile(lambda frame: frame.f_code.co_name not in ("_bootstrap", "_spawn"), stack)
    frames = (frame for frame in own if is_users(frame.f_code.co_filename))
    return ", ".join(f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" for frame in frames)


class TapeWriter:
    def __init__(self, trace: Path) -> None:
        self._folder = trace / "replay"
        self._folder.mkdir(parents=True, exist_ok=True)
        self.rank: int | None = None  # Nothing is written until it is known.
        self.is_brief = False  # In steps far from the judged ones, only a key's first value is kept.
        self._keys: set[Hashable] = set()

    def add(self, key: Hashable, value: Any, is_needed: bool = False) -> None:
        if self.rank is None:
            return
        value = None if self.is_brief and key in self._keys and not is_needed else value
        self._keys.add(key)
        with (self._folder / f"rank-{self.rank}.pickle").open("ab") as file:
            file.write(pickle.dumps((key, pack(value))))


class Tape:
    """Each key has a list of values on each rank. They stay on disk until they are asked for."""

    def __init__(self, trace: Path, ranks: int) -> None:
        self._paths = [trace / "replay" / f"rank-{rank}.pickle" for rank in range(ranks)]
        self._places: dict[Hashable, dict[int, list[int]]] = defaultdict(dict)
        for rank, path in enumerate(self._paths):
            if path.exists():
                self._index(rank, path)

    def _index(self, rank: int, path: Path) -> None:
        with path.open("rb") as file:
            while True:
                place = file.tell()
                try:
                    key = pickle.load(file)[0]
                except (EOFError, pickle.UnpicklingError):
                    return  # The rank was stopped, perhaps in the middle of a value that no judged step needs.
                self._places[key].setdefault(rank, []).append(place)

    def ranks(self, key: Hashable) -> list[int]:
        return list(self._places.get(key, ()))

    def count(self, key: Hashable, rank: int) -> int:
        return len(self._places.get(key, {}).get(rank, ()))

    def get(self, key: Hashable, rank: int, index: int = 0) -> Any:
        """None if there is no such value."""
        if index >= self.count(key, rank):
            return None
        with self._paths[rank].open("rb") as file:
            file.seek(self._places[key][rank][index])
            data = pickle.load(file)[1]
        return None if data is None else pickle.loads(data)

    def keys(self) -> list[Hashable]:
        return list(self._places)


class Share(NamedTuple):
    """One of so many equal parts of the parallel run's data-parallel ranks."""

    place: int = 0
    parts: int = 1

    def of(self, ranks: list[int]) -> list[int]:
        """None of them, if they cannot be divided so."""
        each, rest = divmod(len(ranks), self.parts)
        return [] if rest else ranks[self.place * each : (self.place + 1) * each]


def share_of(number: int, ranks: list[int], in_turns: bool) -> list[tuple[int, int]]:
    """Which ranks' values, and which of each, make up one process's value with this number."""
    if in_turns and ranks:
        return [(ranks[number % len(ranks)], number // len(ranks))]
    return [(rank, number) for rank in ranks]
