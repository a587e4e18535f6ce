"""`isograd verify -- COMMAND`, on a script that is written for GPUs and leaves files behind."""

import shlex
import shutil
import sys

import pytest
from driver import ROOT, findings, run, torchrun

pytestmark = pytest.mark.skipif(shutil.which("nvidia-smi") is not None, reason="the script would take real GPUs")
FILES = {"out/notes.txt": "mine", "out/old.txt": "old", "out/ckpt.pt": "a week of training"}


def verify(folder, *command):
    work = folder / "work"
    (work / "out").mkdir(parents=True)
    shutil.copy(ROOT / "tests/verify/scripts/for_gpus.py", work / "train.py")
    for name, text in FILES.items():
        (work / name).write_text(text)
    before = {path: path.is_file() and path.read_bytes() for path in work.rglob("*")}
    result = run(folder / "report", "--", *command, command="verify", cwd=work, env={"GLOO_SOCKET_IFNAME": "lo"})
    print(result.output)
    assert {path: path.is_file() and path.read_bytes() for path in work.rglob("*")} == before
    return result.status, findings(result.cases[0]), result.cases[0]


def test_a_shell_line_with_torchrun(tmp_path):
    status, found, case = verify(tmp_path, "sh", "-c", f"{shlex.join(torchrun())} --nproc-per-node 2 train.py")
    assert (status, list(found), case["world_size"], case["layout"]) == (0, ["ran-on-cpu"], 2, "ddp=2")


@pytest.mark.parametrize(
    ("option", "status", "code", "words"),
    [("--mistake", 1, "gradient-scale", "once too often"), ("--raises", 3, "crash", "the loss is haunted")],
)
def test_a_script_that_starts_its_own_processes(tmp_path, option, status, code, words):
    ended, found, case = verify(tmp_path, sys.executable, "train.py", "--spawn", option)
    assert (ended, case["findings"][0]["code"]) == (status, code)
    assert words in found[code]["message"] + found[code]["details"]


def test_a_command_that_starts_no_ranks(tmp_path):
    status, found, _ = verify(tmp_path, "true")
    assert (status, "has started a process group" in found["launch-failed"]["message"]) == (3, True)
