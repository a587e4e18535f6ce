"""The installed tree and the archive. scripts/test-install also builds them afresh, and through pip."""

import os
import subprocess
import tarfile
from pathlib import Path

from driver import BIN, isograd, read_report

CMAKE = Path(os.environ["ISOGRAD_CMAKE"])


def test_the_archive_runs_wherever_it_is_unpacked(tmp_path):
    config = BIN.parent / "CPackConfig.cmake"
    subprocess.run([CMAKE.with_name("cpack"), "--config", config, "-B", tmp_path], check=True)
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as archive:
        archive.extractall(tmp_path / "a place", filter="data")
    (home,) = (tmp_path / "a place").iterdir()
    for program in (home / "lib/isograd/bin").iterdir():
        assert str(BIN.parent) not in subprocess.check_output(["ldd", program], text=True)
    arguments = ["--model", "mlp-tiny", "--layout", "ddp=2", "--engine", "native,pytorch", "--out", tmp_path / "out"]
    subprocess.run([home / "bin/isograd", "run", *arguments], check=True)
    assert all(case["metrics"]["peak_memory_bytes"] > 0 for case in read_report(tmp_path / "out")["cases"])


def test_selftest_needs_a_gpu_and_says_what_a_rehearsal_cannot_run(tmp_path):
    refused = isograd("selftest", "--out", tmp_path, env={"CUDA_VISIBLE_DEVICES": ""})
    assert (refused.returncode, "selftest needs a GPU" in refused.stderr) == (3, True)
    done = isograd("selftest", "nccl-alone", "smoke", "verify", "--skip", "smoke", "--device", "cpu", "--out", tmp_path)
    assert done.returncode == 0, done.stdout
    assert [line.split()[:2] for line in done.stdout.splitlines()[2:4]] == [
        ["nccl-alone", "unsupported"],
        ["verify", "pass"],
    ]
    failed = isograd(
        "selftest", "collectives", "--device", "cpu", "--out", tmp_path / "b", env={"ISOGRAD_MPIEXEC": "false"}
    )
    assert (failed.returncode, "FAIL" in failed.stdout) == (1, True)
