"""isograd triage, with planted faults on this host. tests/clusters has real links."""

import signal
import subprocess

import pytest
from driver import BIN, check, isograd, read_report, run

QUICK = ["--model", "mlp-tiny", "--set", "layers=1"]


def triage(folder, world, faults=None, *arguments):
    injected = ["--inject", faults] if faults else []
    done = run(folder, "--world", world, *QUICK, *injected, *arguments, command="triage")
    [case] = done.cases
    return done, case, {found["code"]: found["ranks"] for found in case["findings"] if not found["warning"]}


def test_a_healthy_host_passes_and_every_pair_is_tried(tmp_path):
    done, case, found = triage(tmp_path, 3)
    assert (done.status, found, case["triage"]["exclude"]) == (0, {}, [])
    assert len({device["digest"] for device in case["triage"]["devices"]}) == 1
    assert [(link["from"], link["to"]) for link in case["triage"]["links"]] == [(0, 1), (0, 2), (1, 2)]
    assert check(case, "gradients")["status"] == "pass"
    assert check(case, "speed")["status"] == "not_run" or not case["oversubscribed"]


def test_several_faults_at_once_are_each_named(tmp_path):
    done, case, found = triage(tmp_path, 6, "bit-flip@1,slow-rank@2,corrupt-transfer@0-3,cut-link@4-5", "--timeout", 2)
    assert found == {"corrupt-device": [1], "slow-device": [2], "corrupt-link": [0, 3], "dead-link": [4, 5]}
    assert done.status == 1
    assert f"--exclude={case['ranks'][0]['host']}" in done.output
    assert "The oracle finds" in case["findings"][0]["message"]


def test_devices_that_hang_or_die_leave_the_others_a_verdict(tmp_path):
    _, case, _ = triage(tmp_path, 3, "rank-hangs@0,rank-dies@2", "--timeout", 2)
    assert [(found["code"], found["ranks"]) for found in case["findings"]] == [("dead-device", [r]) for r in (0, 2)]
    assert [device["health"] for device in case["triage"]["devices"]] == ["dead", "sound", "dead"]


def test_of_two_devices_the_oracle_names_the_wrong_one(tmp_path):
    assert triage(tmp_path, 2, "bit-flip@0")[2] == {"corrupt-device": [0]}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_triage_keeps_what_it_has_found(tmp_path, number):
    command = [BIN / "isograd", "triage", "--world=3", *QUICK, "--inject=bit-flip,cut-link@0-1", "--out", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("round 1") for line in process.stderr)
        process.send_signal(number)
    [case] = read_report(tmp_path)["cases"]
    assert [found["code"] for found in case["findings"]] == ["corrupt-device", "interrupted"]
    assert len(case["triage"]["exclude"]) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--inject", "sum-not-mean"], "is no fault of a device or a link"),
        (["--inject", "bit-flip@1-2"], "names no place"),
        (["--inject", "slow-link@0-2"], "the ranks are 0 to 1"),
        (["--inject", "bit-flip,slow-rank"], "gives rank 1 two faults"),
        (["--set", "layout=ddp=2"], "on each device alone"),
    ],
)
def test_bad_input_is_refused(tmp_path, arguments, message):
    done = isograd("triage", "--world", 2, *arguments, cwd=tmp_path)
    assert (done.returncode, message in done.stderr, list(tmp_path.iterdir())) == (2, True, []), done.stderr
