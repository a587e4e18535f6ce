"""How long `isograd shrink` takes from 8 or 16 ranks, and what it ends with. Arguments choose cases by name."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

PLANTED = {
    "sum-not-mean": "--layout pp=2,hsdp=2x2,tp=2,sp=on --precision bf16",
    "tied-unsynced": "--model gpt2-tiny --layout pp=2,hsdp=2x2,tp=2,schedule=interleaved,recompute=on",
    "norm-grads-local": "--model llama-small --layout pp=2,fsdp=2,tp=2,sp=on",
    "recompute-new-mask": "--layout pp=2,ddp=2,cp=2,tp=2,recompute=on --set dropout=0.1",
    "clip-counts-replicas": "--layout hsdp=2x2,cp=2,tp=2,accumulate=2 --set optimizer=muon",
    "stale-gather": "--model gpt2-tiny --layout pp=2,ddp=4,zero=2,tp=2 --steps 5",
    "experts-not-averaged": "--model moe-tiny --layout pp=2,fsdp=2,cp=2,tp=2,ep=4",
    "documents-merged": "--layout pp=2,fsdp=2,cp=2 --set packing=on --precision fp16",
    "resume-loses-step": "--layout pp=2,fsdp=2,tp=2 --set resume_from=hsdp=2x2,tp=2",
    "send-before-receive": "--layout pp=4,ddp=2,recompute=on",
}
CASES = {fault: f"{options} --inject {fault}" for fault, options in PLANTED.items()} | {
    "zero-bubble-gpt2": "--engine pytorch --model gpt2-tiny --layout pp=2,ddp=4,schedule=zero-bubble --precision bf16",
    "zero-bubble-llama": "--engine pytorch --layout pp=4,ddp=2,zero=1,schedule=zero-bubble,recompute=on",
    "leak-llama": "--engine pytorch --layout fsdp=2,tp=4,recompute=on --set dropout=0.2",
    "leak-gpt2": "--engine pytorch --model gpt2-tiny --layout pp=2,fsdp=2,tp=2,recompute=on --set dropout=0.1",
}


def main() -> None:
    for name in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as folder:
            night, small = Path(folder, "night"), Path(folder, "small")
            subprocess.run(
                ["isograd", "run", *CASES[name].split(), "--timeout=30", "--out", night], capture_output=True
            )
            done = subprocess.run(["isograd", "shrink", night, "--out", small], capture_output=True, text=True)
            if not (small / "report.json").exists():
                print(name, done.stderr)
                continue
            report = json.loads((small / "report.json").read_text())
        [case] = report["cases"]
        found = case["shrink"]
        print(
            f"{name}: {case['findings'][0]['code']}, from {found['from_world_size']} ranks to {case['world_size']} in "
            f"{report['summary']['seconds']:.0f} s and {found['trials']} trials, minimal: {found['is_minimal']}\n"
            f"  {' '.join(ingredient['name'] for ingredient in found['needed'])}\n  {found['script_note']}".rstrip(),
            flush=True,
        )


if __name__ == "__main__":
    main()
