"""Which steps are checked. Ranks cannot talk, so each derives that from the step's number and its own costs."""

import hashlib

_FIRST_STEPS = 3
# A loss scaler may skip many steps before it takes the first.
_MOST_FIRST_TRIES = 32
# A shorter step counts as this long, or hundreds would pass between two checks.
_SHORTEST_STEP = 0.1
_DEEPEST = 20


def level_of(step: int) -> int:
    """In each run of 2^L steps, one has a level of L or more. It is at no fixed place, so no rhythm of a job hides."""
    for level in range(_DEEPEST):
        if hashlib.blake2b(b"%d/%d" % (level, step >> (level + 1))).digest()[0] & 1 != step >> level & 1:
            return level
    return _DEEPEST


class Schedule:
    def __init__(self, overhead: float) -> None:
        self._overhead, self._taken = overhead, 0
        self._costs: list[float] = []
        self.level = 0  # It checks the steps of this level or more, so ranks that differ in it still meet.
        self._events: dict[str, int] = {}  # The step that each kind has last had checked.

    def wants(self, step: int) -> bool:
        is_first = self._taken < _FIRST_STEPS and step < _MOST_FIRST_TRIES
        return is_first or step in self._events.values() or level_of(step) >= self.level

    def after(self, event: str, step: int) -> None:
        """Asks for this step, unless such events come so often that the budget would not cover them."""
        if event not in self._events or step - self._events[event] >= 4 << self.level:
            self._events[event] = step

    def note_check(self, seconds: float, is_taken: bool) -> None:
        self._taken += is_taken
        # The first includes the search for the models.
        self._costs = [*self._costs[-2:], seconds]

    def fit(self, step_seconds: float, steady_seconds: float) -> None:
        """`steady_seconds` is what any step costs. Half of the budget is for events and the judge."""
        budget = self._overhead * max(step_seconds, _SHORTEST_STEP)
        budget = max(budget / 2 - steady_seconds, budget / 4)
        cost = min(self._costs, default=0)
        self.level = next((level for level in range(_DEEPEST) if cost <= budget * 2**level), _DEEPEST)
