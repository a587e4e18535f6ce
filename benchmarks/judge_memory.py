"""The judge's peak resident memory beside `plan`'s prediction. An argument is a row, such as "llama-1b steps=1"."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BRIEF = "steps=1 timed_steps=0"
ROWS = [
    # The prediction's constants were set on these two.
    f"llama-small layers=2 seq_len=256 {BRIEF}",
    f"gpt2-124m layers=1 vocab=20000 {BRIEF}",
    # It was not fitted to these: wide layers, long rows, and a large vocabulary.
    f"llama-1b layers=1 vocab=4000 batch=2 seq_len=32 optimizer=sgd {BRIEF}",
    f"llama-small layers=1 batch=2 seq_len=2048 {BRIEF}",
    f"gpt2-tiny layers=2 hidden=192 heads=12 ffn=768 batch=2 seq_len=3000 {BRIEF}",
    f"mlp-tiny layers=2 hidden=256 ffn=1024 vocab=60000 batch=8 seq_len=64 {BRIEF}",
]


def measure(row: str) -> tuple[int, int, float]:
    """The predicted and the measured bytes, and the seconds that the run takes."""
    model, *keys = row.split()
    case = [f"--model={model}", "--layout=fsdp=2", *(f"--set={key}" for key in keys)]
    [plan] = json.loads(subprocess.check_output(["isograd", "plan", "--json", *case]))["cases"]
    with tempfile.TemporaryDirectory() as out:
        start = time.monotonic()
        run = subprocess.Popen(["isograd", "run", *case, "--device=cpu", f"--out={out}"], stdout=subprocess.DEVNULL)
        peak = 0
        while run.poll() is None:
            peak = max(peak, judge_peak(run.pid))
            time.sleep(0.05)
        if run.returncode != 0:
            raise RuntimeError(f"{row} did not pass: {Path(out, 'report.md').read_text()}")
        return plan["judge"]["cpu"]["host_bytes"], peak, time.monotonic() - start


def judge_peak(parent: int) -> int:
    """The kernel's high-water mark of that process's judge, so far."""
    try:
        for child in Path(f"/proc/{parent}/task/{parent}/children").read_text().split():
            status = dict(line.split(":", 1) for line in Path(f"/proc/{child}/status").read_text().splitlines())
            if status["Name"].strip() == "isograd-judge":
                return int(status.get("VmHWM", "0").split()[0]) * 1024
    except (FileNotFoundError, ProcessLookupError):
        pass
    return 0


def main() -> None:
    print("| Case | Predicted | Measured | Ratio | The whole run |\n|---|--:|--:|--:|--:|")
    for row in sys.argv[1:] or ROWS:
        predicted, peak, seconds = measure(row)
        figures = f"{predicted / 1e6:.0f} MB | {peak / 1e6:.0f} MB | {predicted / peak:.2f} | {seconds:.0f} s"
        print(f"| `{row.removesuffix(BRIEF).strip()}` | {figures} |", flush=True)


if __name__ == "__main__":
    main()
