"""The judge's peak resident memory on one workload, as the trace gets more steps and more ranks."""

import os
import subprocess
import tempfile
from pathlib import Path

WORKLOAD = ["--model=llama-small", "--set=batch=8", "--set=seq_len=16", "--set=timed_steps=0", "--device=cpu"]


def peak_bytes(layout: str, steps: int) -> int:
    with tempfile.TemporaryDirectory() as out:
        command = [
            "isograd",
            "run",
            *WORKLOAD,
            f"--layout={layout}",
            f"--steps={steps}",
            "--keep-traces",
            f"--out={out}",
        ]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        [trace] = Path(out, "cases").iterdir()
        judge = subprocess.Popen(["isograd-judge", trace], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(judge.pid, 0)
        if status != 0:
            raise RuntimeError(f"the judge did not pass {layout}")
        return usage.ru_maxrss * 1024


def main() -> None:
    print("| Layout | Steps | Peak memory | Ratio |\n|---|--:|--:|--:|")
    peaks = []
    for layout, steps in [("fsdp=2", 3), ("fsdp=2", 24), ("fsdp=8", 3), ("ddp=8", 3)]:
        peaks.append(peak_bytes(layout, steps))
        print(f"| `{layout}` | {steps} | {peaks[-1] / 1e6:.0f} MB | {peaks[-1] / peaks[0]:.2f} |", flush=True)


if __name__ == "__main__":
    main()
