"""What each size of nudge does to `isograd verify` on sound bf16 scripts, as a Markdown table.

A cell is the largest share of a gradient tolerance used, where 1 is a false alarm, and then the yardstick as a share of
the whole gradient, where 6.25% gives no verdict.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

SCRIPTS = Path(__file__).resolve().parent.parent / "tests/verify/scripts"
RUNS = {
    "ReLU and pooling, DDP": "--model conv --autocast",
    "Transformer, FSDP2 with bf16 weights": "--wrap fsdp --mixed",
    "Transformer, TP and SP": "--wrap none --tp 2 --sp --autocast",
    "Transformer with ReLU, TP": "--model relu --wrap none --tp 2 --autocast",
}
# No option sets a tolerance, so the one-process run gets a script that changes the nudge and then goes on.
BASELINE = """
import runpy, sys
from isograd.record import reference
reference.NUDGES["bf16"] = reference.NUDGES["fp32"] = 2.0 ** -{bits}
sys.path.insert(0, {folder!r})
runpy.run_path("wrapped.py", run_name="__main__")
"""


def measure(arguments: str, bits: int, steps: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        baseline = Path(folder) / "baseline.py"
        baseline.write_text(BASELINE.format(bits=bits, folder=str(SCRIPTS)))
        options = ["-n", "2", "--steps", str(steps), "--baseline-script", str(baseline), "--out", folder]
        subprocess.run(
            ["isograd", "verify", *options, "wrapped.py", *arguments.split()], cwd=SCRIPTS, capture_output=True
        )
        [case] = json.loads((Path(folder) / "report.json").read_text())["cases"]
    if case["status"] in ("error", "unsupported"):
        return str(case["findings"][0]["code"])
    used = {check["name"]: check["tolerance_used"] for check in case["checks"]}
    return f"{used['gradients']:.2f}, {used['baseline'] / 16:.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bits", type=int, nargs="+", default=[19, 15, 12, 8], help="a nudge is 2 to the minus this")
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()
    print("| Script | " + " | ".join(f"2^-{bits}" for bits in options.bits) + " |\n|---|" + "---|" * len(options.bits))
    for name, arguments in RUNS.items():
        print(
            f"| {name} | " + " | ".join(measure(arguments, bits, options.steps) for bits in options.bits) + " |",
            flush=True,
        )


if __name__ == "__main__":
    main()
