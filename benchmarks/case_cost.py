"""The average cost of a native nightly case, with launch and judging, against one torchrun of its world size."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def seconds(command: list[str]) -> float:
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    start = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=environment)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 8])
    arguments = parser.parse_args()
    cases = json.loads(subprocess.check_output(["isograd", "plan", "nightly", "--json"]))["cases"]
    print("| Ranks | Cases | isograd, a case | torchrun, one case | Ratio |\n|--:|--:|--:|--:|--:|")
    for ranks in arguments.ranks:
        ids = [case["id"] for case in cases if case["world_size"] == ranks and case["id"].startswith("native.")]
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        torchrun += [f"--nproc-per-node={ranks}", str(Path(__file__).with_name("torchrun_case.py"))]
        # The first start also fills the file cache.
        theirs = [seconds(torchrun) for _ in range(2)][1:]
        with tempfile.TemporaryDirectory() as out:
            command = [
                "isograd",
                "run",
                "nightly",
                "--device=cpu",
                f"--out={out}",
                *(f"--filter={name}" for name in ids),
            ]
            ours = seconds(command) / len(ids)
        usual = statistics.mean([*theirs, seconds(torchrun)])
        print(f"| {ranks} | {len(ids)} | {ours:.2f} s | {usual:.1f} s | {ours / usual:.3f} |", flush=True)


if __name__ == "__main__":
    main()
