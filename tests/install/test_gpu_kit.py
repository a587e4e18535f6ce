"""How the kit's `run` goes from step to step, with shell scripts in place of its tools."""

import os
import shutil
import subprocess
import sys
import tarfile

import pytest
from driver import ROOT, isograd

ISOGRAD = """
echo "$CUDA_VISIBLE_DEVICES|$*" >>"$KIT/calls"
case "$*" in
  run*" smoke"*) echo "the smoke suite's last words"; exit 1 ;;
  *"--shard 2/2"*) exec sleep "${NAP:-0}" ;;
esac
"""


class Kit:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        shutil.copy(ROOT / "scripts/gpu-kit-run", folder / "run")
        (folder / "commit").write_text("abc\n")
        self.tool("packages/bin/cmake", "")
        self.tool("packages/bin/ninja", "")
        self.tool("python", f"echo {sys.executable}")
        self.tool("build/bin/isograd", ISOGRAD)
        self.gpus(1)

    def tool(self, path, body):
        (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / path).write_text(f"#!/bin/sh\n{body}\n")
        (self.folder / path).chmod(0o755)

    def gpus(self, count):
        self.tool("build/bin/isograd-worker", "echo '" + "".join(f'{{"uuid":"GPU-{n}"}},' for n in range(count)) + "'")

    def run(self, *arguments, **env):
        env |= {"KIT": str(self.folder), "ISOGRAD_PYTHON": str(self.folder / "python"), "CUDA_VISIBLE_DEVICES": ""}
        return subprocess.run([self.folder / "run", *arguments], capture_output=True, text=True, env=os.environ | env)

    def calls(self):
        return [line.split("|", 1) for line in (self.folder / "calls").read_text().splitlines()]

    def packed(self, name):
        with tarfile.open(self.folder / "isograd-gpu-results.tar.gz") as archive:
            return archive.extractfile(f"results-gpu/{name}").read().decode()

    def outcomes(self):
        lines = self.packed("summary.txt").splitlines()
        return {line[:16].strip(): line[16:].split(" (")[0] for line in lines}


@pytest.fixture
def kit(tmp_path):
    return Kit(tmp_path / "a kit")


def test_it_goes_on_after_a_failure_and_a_time_out_and_packs_both(kit):
    assert kit.run("next").returncode == 0
    assert list(kit.outcomes().values()) == ["pass"] + ["not run"] * 8
    assert kit.run("--seconds", "2", NAP="60").returncode == 1
    assert {step: said for step, said in kit.outcomes().items() if said != "pass"} == {
        "smoke": "FAIL: status 1",
        "faults-2": "FAIL: out of time",
        "nccl": "FAIL: status 1",
    }
    assert "last words" in kit.packed("smoke.log")
    assert [call for _, call in kit.calls()].count("doctor") == 1
    kit.run("faults-2")
    assert kit.outcomes()["faults-2"] == "pass"


def test_a_failed_build_leaves_the_archive_and_is_tried_again(kit):
    kit.tool("packages/bin/ninja", "echo no compiler; exit 1")
    assert kit.run().returncode == 1
    assert (kit.outcomes()["selftest"], kit.packed("build.log")) == ("not run", "no compiler\n")
    kit.tool("packages/bin/ninja", "")
    assert kit.run("selftest").returncode == 0


def test_no_gpu_is_a_failure_and_a_rehearsal_is_no_result(kit):
    kit.gpus(0)
    assert kit.run("--rehearse", "selftest").returncode == 0
    assert kit.run("selftest").returncode == 1
    assert "finds no GPU" in kit.packed("selftest.log")
    assert kit.run("smoek").returncode == 2


@pytest.mark.parametrize(("gpus", "layout"), [(1, "single"), (8, "fsdp8")])
def test_isograd_takes_the_commands_that_a_gpu_would_get(kit, gpus, layout):
    kit.gpus(gpus)
    kit.run("faults-1", "bench-native", "bench-eager", "bench-compiled")
    (visible, faults), *benches = kit.calls()[1:]

    def ids(call):
        before, after = call.split(" --out ")
        return isograd(*before.split(), *after.split("--overwrite")[1].split(), "--list").stdout.split()

    assert (visible, len(ids(faults)) > 20) == ("GPU-0", True)
    engines = [[case.split(".") for case in ids(call)] for _, call in benches]
    assert [(case[0], "compile" in case) for (case,) in engines] == [
        ("native", False),
        ("pytorch", False),
        ("pytorch", True),
    ]
    assert all(case[1:4] == ["llama-1b", "bf16", layout] for (case,) in engines)
