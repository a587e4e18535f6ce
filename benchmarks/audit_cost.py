"""What `isograd audit` costs: its share of a job's time, its growth over a long job, and its pace with many ranks."""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

TESTS = Path(__file__).resolve().parent.parent / "tests/audit"
ENV = os.environ | {"OMP_NUM_THREADS": "1"}
# A transformer of 3.2M parameters in 51 tensors. It prints the time of its steps after the fifth.
JOB = """
import sys, time, torch
from torch import nn
torch.distributed.init_process_group("gloo")
torch.manual_seed(torch.distributed.get_rank())
layers = [nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(4)]
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Embedding(256, 256), *layers, nn.Linear(256, 256)))
optimizer = torch.optim.AdamW(model.parameters())
data = torch.utils.data.DataLoader(torch.randint(256, (int(sys.argv[1]) * 7, 128)), 7, shuffle=True)
for step, tokens in enumerate(data):
    started = time.perf_counter() if step <= 5 else started
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.roll(1, 1).flatten()).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
if torch.distributed.get_rank() == 0:
    print((time.perf_counter() - started) / (step - 4))
"""


def launch(script: Path, *arguments: Any) -> list[str]:
    return [sys.executable, "-B", str(TESTS / "fork_ranks.py"), "2", str(script), *map(str, arguments)]


def audit(out: Path, command: list[str]) -> list[str]:
    return ["isograd", "audit", "--overwrite", "--out", str(out), "--", *command]


def case_in(out: Path) -> Any:
    return json.loads((out / "report.json").read_text())["cases"][0]


def overhead(folder: Path, steps: int, rounds: int) -> None:
    (job := folder / "job.py").write_text(JOB)
    ratios, shares = [], []
    for number in range(rounds):
        commands = {"alone": launch(job, steps), "audited": audit(folder / "out", launch(job, steps))}
        order = sorted(commands, reverse=number % 2 == 1)
        seconds = {
            name: float(subprocess.check_output(commands[name], env=ENV, stderr=subprocess.DEVNULL)) for name in order
        }
        figures = case_in(folder / "out")["audit"]
        ratios.append(seconds["audited"] / seconds["alone"])
        shares.append((figures["overhead"], figures["judge_seconds"] / (steps * seconds["audited"])))
        print(
            f"a step of {seconds['alone']:.3f} s, {figures['checked_steps']} checked: ratio {ratios[-1]:.3f}",
            flush=True,
        )
    hooks, judge = map(statistics.mean, zip(*shares, strict=True))
    print(f"hooks {hooks:.2%} of a rank's time; the judge and isograd, with their start, {judge:.2%}")
    if rounds > 1:
        # Each round falls on either side of the true median with even odds.
        confidence = 1 - 2 ** (1 - rounds)
        interval = f"{min(ratios):.3f} to {max(ratios):.3f}"
        print(f"wall-clock ratio {statistics.median(ratios):.3f}, with a {confidence:.0%} interval of {interval}")


def resident_bytes(pid: int) -> int:
    """Without mapped files."""
    _, resident, of_files, *_ = map(int, Path(f"/proc/{pid}/statm").read_text().split())
    return (resident - of_files) * os.sysconf("SC_PAGE_SIZE")


def children_of(pid: int) -> list[int]:
    return list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))


def growth(folder: Path) -> None:
    for steps in (1000, 10_000):
        out, peaks = folder / str(steps), [0, 0]
        command = audit(out, launch(TESTS / "long_job.py", "--bf16", "--steps", steps))
        with subprocess.Popen(command, env=ENV, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            while process.poll() is None:
                # A file or a process may go while it is looked at.
                with contextlib.suppress(OSError, IndexError):
                    own = resident_bytes(process.pid) + resident_bytes(children_of(process.pid)[0])
                    disk = sum(path.stat().st_size for path in out.rglob("*") if path.is_file())
                    peaks = [max(peaks[0], own), max(peaks[1], disk)]
                time.sleep(0.2)
        case = case_in(out)
        rank = max(rank["resting_memory_bytes"] for rank in case["ranks"])
        print(
            f"{steps} steps in bf16: {case['status']}, {len(case['findings'])} findings; isograd and the judge hold "
            f"{peaks[0] / 1e6:.1f} MB, a rank {rank / 1e6:.0f} MB, and the folder {peaks[1] / 1e6:.2f} MB",
            flush=True,
        )


def one_ranks_records(folder: Path) -> dict[str, Any]:
    """A checked step and a pulse of the job above."""
    (job := folder / "job.py").write_text(JOB)
    (records := folder / "records").mkdir()
    (records / "settings").write_text('{"overhead": 0.02, "launchers": {}}')
    attach = TESTS.parent.parent / "harness/python/attach"
    subprocess.run(
        launch(job, 6),
        env=ENV | {"ISOGRAD_AUDIT": str(records), "PYTHONPATH": str(attach)},
        check=True,
        capture_output=True,
    )
    files = (json.loads(path.read_text()) for path in sorted(records.glob("*.json")))
    return {record["kind"]: record for file in files if file["rank"] == 0 for record in file["records"]}


def many_ranks(folder: Path, ranks: int, checks: int = 4, period: int = 32) -> None:
    """The ranks are data-parallel, and each has an equal share of the gradient."""
    known = one_ranks_records(folder)
    check = known["check"]
    gradients = {piece["name"]: piece["given"] for piece in check["pieces"]}
    for piece in check["pieces"]:
        piece["reduced"] = piece["given"]
    for source in check["sources"]:
        source["sums"] = [*gradients[source["name"]][:4], gradients[source["name"]][4] ** 0.5]
    (feed := folder / "feed").mkdir()
    settings = {"overhead": 0.02, "accept": [], "state": str(folder / "state"), "resumes": "", "launchers": {}}
    (feed / "settings").write_text(json.dumps(settings))
    judge: Any = subprocess.Popen(["isograd-judge", "--follow", feed], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    said: list[bytes] = []
    (reader := threading.Thread(target=lambda: said.extend(judge.stdout))).start()
    for number in range(checks):
        for rank in range(ranks):
            own = {"step": number * period, "inputs": [rank], "batch": rank}
            own["pieces"] = [piece | {"count": number * period + 1} for piece in check["pieces"]]
            records = [check | own, known["pulse"] | {"step": (number + 1) * period, "steps": period}]
            records += [{"kind": "end", "step": checks * period}] * (number == checks - 1)
            sender = {"rank": rank, "world_size": ranks, "host": f"host{rank // 8}", "launch": "", "is_restart": False}
            (feed / "draft").write_text(
                json.dumps(sender | {"process": str(rank), "number": number, "records": records})
            )
            (feed / "draft").rename(feed / f"{number}-{rank:05}.json")
    judge.stdin.close()
    usage = os.wait4(judge.pid, 0)[2]
    reader.join()
    result, each = json.loads(said[-1]), (usage.ru_utime + usage.ru_stime) / checks
    ran = [entry["name"] for entry in result["checks"] if entry["status"] != "not_run"]
    print(
        f"{ranks} ranks: {result['status']} ({', '.join(ran)}); the judge takes {each:.2f} s for a checked step, which "
        f"is {each / (period * 0.3):.0%} of the {period} steps of 0.3 s to the next, and {usage.ru_maxrss / 1e3:.0f} MB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["overhead", "growth", "ranks"])
    parser.add_argument("--steps", type=int, default=250, help="of each run for the overhead")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--ranks", type=int, default=1024)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if options.part == "overhead":
            overhead(Path(name), options.steps, options.rounds)
        elif options.part == "growth":
            growth(Path(name))
        else:
            many_ranks(Path(name), options.ranks)


if __name__ == "__main__":
    main()
