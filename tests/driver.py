"""Runs isograd as a user would, and checks every report that it writes."""

import json
import os
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import jsonschema

ROOT = Path(__file__).resolve().parent.parent
BIN = Path(os.environ["ISOGRAD_BIN"])
SCHEMA = jsonschema.Draft202012Validator(json.loads((ROOT / "reports/report.schema.json").read_text()))
# scripts/test installs it.
JAX_PYTHON = os.environ.get("ISOGRAD_JAX_PYTHON")
# With no memory every case is `unsupported` at once, and still has its id, config and hash.
NO_ROOM = {"ISOGRAD_MEMORY_BYTES": "1"}


# isograd takes a CI's own id for that of the run that it is to judge.
for name in ("GITHUB_RUN_ID", "CI_PIPELINE_ID", "SLURM_ARRAY_JOB_ID"):
    os.environ.pop(name, None)


def isograd(*arguments, env=None, **options):
    command = [BIN / "isograd", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=900, env=os.environ | (env or {}), **options)


def read_report(folder):
    report = json.loads((folder / "report.json").read_text())
    SCHEMA.validate(report)
    assert len(report["cases"]) == report["summary"]["finished"]
    # So that no loop over a passing run's cases, or a passing case's ranks, is empty.
    assert report["cases"] or report["summary"]["exit_status"] != 0
    for case in report["cases"]:
        assert case["ranks"] or case["status"] != "pass"
        for figures in [case["metrics"], *case["ranks"]]:
            missing = {key for key, value in figures.items() if value is None} - {"device_uuid"}
            assert missing == set(figures["unmeasured"]), "each null needs a reason"
    return report


@dataclass
class Run:
    status: int
    output: str
    report: dict
    folder: Path

    @property
    def cases(self):
        return self.report["cases"]


def run(folder, *arguments, command="run", **options):
    done = isograd(command, "--out", folder, *arguments, **options)
    assert done.returncode != 2, done.stderr
    report = read_report(folder)
    assert report["summary"]["exit_status"] == done.returncode
    return Run(done.returncode, done.stdout + done.stderr, report, folder)


def torchrun():
    """Its words, with a free port on loopback."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}"]


def write_suite(folder, cases, **keys):
    path = folder / "suite.json"
    path.write_text(json.dumps({"cases": cases, **keys}))
    return path


def run_cases(folder, cases, *arguments, **options):
    return run(folder / "out", write_suite(folder, cases), *arguments, **options)


def check(case, name):
    return next(entry for entry in case["checks"] if entry["name"] == name)


def findings(case):
    """By code, without the warning of a straggler, which a rank rightly gets when other work takes its core."""
    return {f["code"]: f for f in case["findings"] if not (f["code"] == "straggler" and f["warning"])}


def holds_only_reports(folder):
    return {path.name for path in folder.iterdir()} == {"report.json", "report.html", "report.md", "report.xml"}
