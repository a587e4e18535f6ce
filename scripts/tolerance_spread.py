"""Prints, as a Markdown table, how much of each tolerance the cases of some reports used."""

import argparse
import json
import math
import statistics
from pathlib import Path

CHECKS = ["baseline", "loss", "routing", "fp8", "gradients", "grad_norm", "update", "curve"]
PRECISIONS = ["fp64", "fp32", "bf16", "fp16", "fp8"]


def spread(shares: list[float]) -> str:
    if not shares:
        return "-"
    ranked = sorted(shares)
    figures = statistics.median(ranked), ranked[math.ceil(0.99 * len(ranked)) - 1], ranked[-1]
    return " / ".join(f"{figure:.2f}" for figure in figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", nargs="+", type=Path)
    cases = [case for path in parser.parse_args().reports for case in json.loads(path.read_text())["cases"]]
    groups = {precision: [case for case in cases if case["precision"] == precision] for precision in PRECISIONS}
    print(
        "| Median / 99th percentile / worst | " + " | ".join(f"{p}, {len(groups[p])} cases" for p in PRECISIONS) + " |"
    )
    print("|---" * (1 + len(PRECISIONS)) + "|")
    for name in CHECKS:
        cells = []
        for group in groups.values():
            ran = [
                check
                for case in group
                for check in case["checks"]
                if check["name"] == name and check["status"] != "not_run"
            ]
            cells.append(
                spread([math.inf if check["tolerance_used"] is None else check["tolerance_used"] for check in ran])
            )
        print(f"| `{name}` | " + " | ".join(cells) + " |")


if __name__ == "__main__":
    main()
