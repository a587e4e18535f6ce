"""The time and memory that `compare` takes for a year of nights, beside the time to read their files.

    history_cost.py REPORT FOLDER

Each night is REPORT, with its date and noise of 5% on its speeds. They fall by a fifth on day 200.
"""

import json
import random
import resource
import subprocess
import sys
import time
from datetime import datetime, timedelta
from pathlib import Path


def write_year(report: Path, folder: Path) -> None:
    """By lines, so that the files are laid out as isograd writes them."""
    lines = report.read_text().splitlines()
    started = json.loads(report.read_text())["started"]
    speeds = {
        index: line.split(": ") for index, line in enumerate(lines) if line.lstrip().startswith('"tokens_per_second": ')
    }
    noise = random.Random(1)
    for day in range(365):
        for index, (key, value) in speeds.items():
            if value[0].isdigit():
                lines[index] = (
                    f"{key}: {float(value[:-1]) * noise.lognormvariate(0, 0.05) * (0.8 if day >= 200 else 1)},"
                )
        date = f"{datetime(2026, 1, 1, 2) + timedelta(days=day):%FT%TZ}"
        (folder / date[:10]).mkdir(parents=True)
        (folder / date[:10] / "report.json").write_text("\n".join(lines).replace(started, date))


def main() -> None:
    report, folder = Path(sys.argv[1]), Path(sys.argv[2])
    nights = folder / "nights"
    if not nights.exists():
        write_year(report, nights)
    start = time.monotonic()
    size = sum(len(path.read_bytes()) for path in nights.rglob("report.json"))
    reading = time.monotonic() - start
    done = subprocess.run(
        ["isograd", "compare", nights, "--gate", "--out", folder, "--overwrite"], capture_output=True, text=True
    )
    comparing = time.monotonic() - start - reading
    memory = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1000
    print(done.stdout.splitlines()[-1])
    print(f"{size / 1e9:.1f} GB: read in {reading:.1f} s, compared in {comparing:.1f} s and {memory:.0f} MB")


if __name__ == "__main__":
    main()
