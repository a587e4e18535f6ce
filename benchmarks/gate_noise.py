"""How often `compare --gate` stops unchanged runs, and whether it stops one that lost 30% of every core.

    gate_noise.py FOLDER run smoke

Runs that FOLDER already has are used again. Taking the cores needs the right to real-time priority, which root has.
"""

import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

NIGHTS = 11
STOLEN = 0.3
PERIOD = 0.002


def steal(core: int) -> None:
    """All cores stall at the same moments, so ranks that wait for each other lose no more than one alone."""
    os.sched_setaffinity(0, {core})
    while True:
        time.sleep(PERIOD - time.monotonic() % PERIOD)
        while time.monotonic() % PERIOD < STOLEN * PERIOD:
            pass


@contextmanager
def slowed() -> Iterator[None]:
    thieves = [multiprocessing.Process(target=steal, args=(core,), daemon=True) for core in os.sched_getaffinity(0)]
    try:
        for thief in thieves:
            thief.start()
            os.sched_setscheduler(thief.pid or 0, os.SCHED_FIFO, os.sched_param(1))
        yield
    finally:
        for thief in thieves:
            if thief.is_alive():
                thief.terminate()


def run(out: Path, arguments: list[str]) -> Path:
    if not (out / "report.json").exists():
        subprocess.run(["isograd", *arguments, "--out", out], check=True, capture_output=True)
    return out


def cut(night: Path) -> Path:
    """The same noise with an exact slowdown, since stalls cost a little more than their own time."""
    report = json.loads((night / "report.json").read_text())
    for case in report["cases"]:
        case["metrics"]["tokens_per_second"] *= 1 - STOLEN
    path = night.with_name(f"{night.name}-cut.json")
    path.write_text(json.dumps(report))
    return path


def compare(runs: list[Path]) -> Any:
    return json.loads(subprocess.check_output(["isograd", "compare", "--format", "json", *runs]))


def row(name: str, comparisons: list[Any]) -> None:
    stopped = sum(comparison["gate_status"] != 0 for comparison in comparisons)
    speeds = [comparison["speed"] or comparison["cases"][0]["speed"] for comparison in comparisons]
    changes = [speed["ratio"] - 1 for speed in speeds]
    margin = statistics.median(speed["margin"] for speed in speeds)
    print(f"| {name} | {stopped} of {len(comparisons)} | {min(changes):+.0%} to {max(changes):+.0%} | {margin:.0%} |")


def main() -> None:
    folder, arguments = Path(sys.argv[1]), sys.argv[2:]
    nights = [run(folder / str(night), arguments) for night in range(NIGHTS)]
    with slowed():
        slow = run(folder / "slow", arguments)
    print("| Last run | Stopped | Overall change | Median margin |\n|---|--:|--:|--:|")
    row("Unchanged, against all before it", [compare(nights[: last + 1]) for last in range(1, NIGHTS)])
    row("Unchanged, against the one before", [compare(list(pair)) for pair in pairwise(nights)])
    row("Stalled, against each unchanged one", [compare([night, slow]) for night in nights])
    row("Cut, against all before it", [compare([*nights[:last], cut(nights[last])]) for last in range(1, NIGHTS)])
    row("Cut, against the one before", [compare([before, cut(last)]) for before, last in pairwise(nights)])


if __name__ == "__main__":
    main()
