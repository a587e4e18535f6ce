"""Which optimizer steps a loss scaler skips. The ranks must agree, and the one-process run is made to follow them.

Whether fp16 overflows depends on how the batch is divided, so a sound one-process run might skip other steps.
"""

from collections.abc import Callable
from itertools import zip_longest
from pathlib import Path
from typing import NoReturn

from isograd.trace.files import Json, read_json, write_json
from isograd.trace.findings import Code

# By then the default scaler has come down from 2^16 to 2^-48.
MOST_SKIPS_IN_A_ROW = 64

# For each optimizer in the order of first use, whether each of its steps was skipped.
Decisions = list[list[bool]]
Stop = Callable[[Json], NoReturn]


def _ranks(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:8]))}{', …' * (len(ranks) > 8)}"


def _disagreement(call: int, choices: dict[int, bool | None]) -> Json:
    skipped, stepped = ([rank for rank, choice in choices.items() if choice is side] for side in (True, False))
    message = (
        f"at call {call + 1} of the loss scaler, {_ranks(skipped)} skipped the optimizer's step and "
        f"{_ranks(stepped)} took it, so their weights and loss scales have come apart. Each rank probably looks "
        "for overflow in its own gradients alone. Reduce that flag over all ranks, as ShardedGradScaler does."
    )
    return Code.SKIPS_DIFFER.finding("fail", message, skipped)


class Skips:
    """The skips of a rank of the parallel run. Ranks compare through files, since a collective could hide a hang."""

    headroom = 1

    def __init__(self, trace: Path, rank: int, stop: Stop) -> None:
        self._folder, self.rank, self._stop = trace / "skips", rank, stop
        self._own: Decisions = []

    @property
    def count(self) -> int:
        return sum(map(sum, self._own))

    def _of(self, optimizer: int) -> list[bool]:
        self._own += [[] for _ in range(len(self._own), optimizer + 1)]
        return self._own[optimizer]

    def _agreed(self) -> Decisions:
        """All that any rank has decided so far. Stops the run if two have decided differently."""
        files = self._folder.glob("rank-*.json")
        ranks = {int(path.stem.removeprefix("rank-")): read_json(path) for path in files}
        agreed: Decisions = []
        for histories in zip_longest(*ranks.values(), fillvalue=[]):
            agreed.append(max(histories, key=len))
            for call, choices in enumerate(zip_longest(*histories)):
                if True in choices and False in choices:
                    self._stop(_disagreement(call, dict(sorted(zip(ranks, choices, strict=True)))))
        return agreed

    def is_forced(self, optimizer: int) -> bool:
        """Whether this optimizer's next step must be skipped."""
        return False

    def check_forced(self, gradient_norm: float | None, precisions: set[str | None]) -> None:
        """Stops the run if no overflow can explain the forced skip. The norm includes the loss scale."""

    def note(self, optimizer: int, skipped: bool, can_shrink: bool) -> None:
        history = self._of(optimizer)
        history.append(skipped)
        write_json(self._folder / f"rank-{self.rank}.json", self._own)
        self._agreed()
        if history[-MOST_SKIPS_IN_A_ROW:] == [True] * MOST_SKIPS_IN_A_ROW:
            message = (
                f"the loss scaler skipped {MOST_SKIPS_IN_A_ROW} optimizer steps in a row, so there is nothing to "
                "judge. The gradients are NaN or infinite at every loss scale; look for that in the loss."
            )
            self._stop(Code.NO_STEP.finding("error", message))

    def require_a_step(self) -> None:
        for history in (history for history in self._own if history and all(history)):
            which = "an optimizer's" if len(self._own) > 1 else "the optimizer's"
            message = (
                f"the loss scaler skipped every one of {which} steps, {len(history)} in all, so its gradients "
                "cannot be judged. Start from a lower loss scale, or let the script and --steps go further."
            )
            self._stop(Code.NO_STEP.finding("error", message))


class ForcedSkips(Skips):
    """The skips of a one-process run. Its backward passes run at 1 / `headroom` of the script's loss scale."""

    def __init__(self, trace: Path, headroom: int, precision: str, stop: Stop) -> None:
        super().__init__(trace, 0, stop)
        self.headroom, self._precision, self._parallel = headroom, precision, self._agreed()

    def is_forced(self, optimizer: int) -> bool:
        theirs = self._parallel[optimizer] if optimizer < len(self._parallel) else []
        call = len(self._of(optimizer))
        return call < len(theirs) and theirs[call]

    def check_forced(self, gradient_norm: float | None, precisions: set[str | None]) -> None:
        # Without fp16, nothing overflows under about 1e38, so a skip would hide a NaN that only the ranks make.
        if "fp16" in {self._precision, *precisions} or gradient_norm is None or not gradient_norm < 1e30:
            return
        message = (
            "the parallel run's gradients were NaN or infinite where one process's are finite, and the loss scaler "
            "skipped that step. The script uses no fp16, so it was not the loss scale that overflowed."
        )
        self._stop(Code.NON_FINITE.finding("fail", message))

    def note(self, optimizer: int, skipped: bool, can_shrink: bool) -> None:
        forced = self.is_forced(optimizer)
        self._of(optimizer).append(skipped)
        if skipped and not forced:
            even = f", even at 1/{self.headroom} of its loss scale" * can_shrink
            message = (
                f"one process gets NaN or infinity in a step that the parallel run took{even}, so there is nothing "
                "to compare with." + " Start from a lower loss scale." * (not can_shrink)
            )
            self._stop(Code.NON_FINITE.finding("error", message) | {"overflowed": can_shrink})
