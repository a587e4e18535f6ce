"""Sets `isograd tune` against timing every layout that it lists. The arguments are tune's, such as --model."""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any


def isograd(*arguments: object) -> str:
    return subprocess.run(["isograd", *map(str, arguments)], stdout=subprocess.PIPE, text=True, check=True).stdout


def report_of(out: Path, *arguments: object) -> Any:
    isograd(*arguments, "--out", out)
    return json.loads((out / "report.json").read_text())


def main() -> None:
    options = sys.argv[1:]
    hosts = options[options.index("--hosts") :][:2] if "--hosts" in options else []
    with tempfile.TemporaryDirectory(dir=".") as name:
        folder = Path(name)
        tuned = report_of(folder / "tuned", "tune", *options)
        choice = tuned["cases"][0]
        layouts = isograd("tune", *options, "--list").split()
        suite = folder / "all.json"
        # The shortest gate, so that nearly all of this time goes to timing.
        keys = choice["config"] | {"steps": 1, "timed_steps": 1}
        suite.write_text(json.dumps({"cases": [keys | {"layout": layout} for layout in layouts]}))
        every = report_of(folder / "all", "bench", suite, "--seconds", 4, *hosts)
        gate = json.loads((folder / "all/gate/report.json").read_text())["summary"]["seconds"]
        planned = json.loads(isograd("plan", suite, "--calibration", folder / "tuned", "--json"))["cases"]
    steps = {case["layout"]: case["metrics"]["step_seconds"]["median"] for case in every["cases"]}
    predicted = {case["config"]["layout"]: case["predicted_step"]["step_seconds"] for case in planned}
    for layout in sorted(steps, key=steps.__getitem__):
        print(f"{layout:64} {1e3 * steps[layout]:6.1f} ms, predicted {1e3 * predicted[layout]:6.1f}")
    errors = [abs(predicted[layout] / steps[layout] - 1) for layout in steps]
    own, whole = tuned["summary"]["seconds"], every["summary"]["seconds"]
    print(f"{choice['layout']} takes {steps[choice['layout']] / min(steps.values()):.3f} times the best's time")
    print(f"tune took {own:.0f} s: {own / whole:.2f} of all {len(steps)}, or {own / (whole - gate):.2f} without gates")
    print(f"the prediction's error is {statistics.median(errors):.0%} at the median, and {max(errors):.0%} at most")


if __name__ == "__main__":
    main()
