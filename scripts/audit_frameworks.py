"""Audits a framework's examples, for `scripts/frameworks --audit`. Further arguments are words that a job must have.

`audit` never stands in for a GPU, so on a machine with none the job itself is given `verify`'s stand-ins.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ALL = "pass finite replicas reduction clipping update data"
TITAN = "with_torchtitan.py --parallelism."
# Each job is a number of processes, an example and its arguments. With it, its finding, or checks that must pass.
JOBS = {
    "deepspeed": {
        "2 with_deepspeed.py --stage 0": ALL,
        "2 with_deepspeed.py --stage 2": ALL,
        "2 with_deepspeed.py --stage 3": "pass finite reduction clipping update data",
        "4 with_deepspeed_pipeline.py": ALL,
        "4 with_deepspeed_pipeline.py --precision fp16": "pass finite replicas reduction data",
        "4 with_deepspeed_pipeline.py --mistake": "clip-norm",
    },
    "fairscale": {
        "2 with_fairscale_pipe.py": ALL,
        "2 with_fairscale_pipe.py --wrapper sharded": ALL,
        "2 fsdp_wrapping.py --library fairscale": "pass finite reduction clipping update data",
        "2 with_fairscale_pipe.py --mistake": "partial-batch",
        "2 with_fairscale_pipe.py --wrapper sharded --checkpoint except_last": "gradient-mismatch",
    },
    "megatron": {
        "4 with_megatron.py --tp 2 --distributed-optimizer --overlap --precision bf16": ALL,
        "4 with_megatron.py --pp 2 --chunks 2": ALL,
        "4 with_megatron.py --pp 2 --tp 2 --precision fp16": "pass finite replicas reduction clipping update",
        "2 with_megatron.py --pp 2 --mistake untied": "replicas-differ",
        "2 with_megatron.py --tp 2 --distributed-optimizer --mistake norm-of-one": "clip-norm",
    },
    "torchtitan": {
        f"4 {TITAN}tensor_parallel_degree 2": ALL,
        f"4 {TITAN}pipeline_parallel_degree 2": "pass finite reduction clipping update data",
        f"4 {TITAN}data_parallel_replicate_degree 2": ALL,
        f"2 {TITAN}pipeline_parallel_degree 2 --mistake": "clip-norm",
    },
}


def audit(command: str, out: Path) -> str:
    """The status or first finding, and the checks that ran."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(ROOT / "benchmarks/public/alongside.py", Path(folder) / "sitecustomize.py")
        variables = os.environ | {"PYTHONPATH": f"{folder}:{ROOT / 'harness/python'}", "PYTHONDONTWRITEBYTECODE": "1"}
        words = [f"{os.environ['ISOGRAD_BIN']}/isograd", "audit", "--overhead=90%", "--overwrite", f"--out={out}", "--"]
        out.parent.mkdir(parents=True, exist_ok=True)
        with out.with_suffix(".log").open("w") as log:
            words += shlex.split(command.replace("{examples}", shlex.quote(str(ROOT / "examples"))))
            subprocess.run(words, cwd=folder, env=variables, stdout=log, stderr=log, check=False)
    [case] = json.loads((out / "report.json").read_text())["cases"]
    if case["status"] != "pass":
        return str(case["findings"][0]["code"])
    return " ".join(["pass", *(check["name"] for check in case["checks"] if check["status"] == "pass")])


def main(name: str, *only: str) -> int:
    runs, misses = Path(os.environ.get("ISOGRAD_RUNS", "runs/frameworks")).resolve(), 0
    for number, (job, wanted) in enumerate(JOBS.get(name, {}).items()):
        if all(word in job for word in only):
            got = audit(
                f"torchrun --nproc-per-node {job.replace(' ', ' {examples}/', 1)}", runs / f"{name}-audit-{number}"
            )
            misses += (is_miss := not set(wanted.split()) <= set(got.split()))
            print(f"{job}\n    {got}{f', NOT {wanted}' * is_miss}", flush=True)
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
