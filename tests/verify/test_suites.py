"""A user's command as a case of `run` and `bench`."""

import json
import shlex
from xml.etree import ElementTree

import pytest
from driver import ROOT, isograd, run, torchrun, write_suite

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}


def test_commands_share_a_suite_with_engines_and_take_a_matrix_shards_and_expectations(tmp_path):
    (tmp_path / "job").symlink_to(ROOT / "tests/verify/scripts")
    job = {"command": f"{shlex.join(torchrun())} --nproc-per-node {{world}} wrapped.py", "folder": "job"}
    known = {"status": "fail", "finding": "gradient-scale", "reason": "It sums."}
    suite = write_suite(
        tmp_path,
        [
            {"layout": "ddp=2"},
            job | {"matrix": {"world": [2, 3], "args": ["--wrap fsdp", ["--wrap", "zero"]]}},
            job | {"world": 2, "name": "sums", "args": "--mistake sum-not-mean", "expect": known},
        ],
        defaults={"model": "gpt2-tiny", "steps": 2},
    )
    ids = isograd("run", suite, "--list").stdout.split()
    assert ids[1::3] == [
        "script.wrapped.command.world2.args---wrap_fsdp",
        "script.wrapped.command.world3.args---wrap+zero",
    ]
    shards = [isograd("run", suite, "--list", "--shard", f"{part}/2").stdout.split() for part in (1, 2)]
    assert sorted(shards[0] + shards[1]) == sorted(ids)
    result = run(tmp_path / "out", suite, "--filter", "!(*world3*)", "--filter", "!(*zero)", env=LOOPBACK)
    assert result.status == 0, result.output
    assert [(case["layout"], case["status"]) for case in result.cases] == [
        ("ddp=2", "pass"),
        ("fsdp=2", "pass"),
        ("ddp=2", "fail"),
    ]
    assert len(ElementTree.parse(result.folder / "report.xml").findall(".//testcase")) == 3
    assert f"-- env -C {tmp_path}/job" in result.cases[1]["reproduce"]


def test_isograd_starts_a_script_and_an_optional_one_may_lack_its_packages_or_yield_to_other_keys(tmp_path):
    job = {"command": "wrapped.py", "world": 2, "folder": str(ROOT / "tests/verify/scripts"), "steps": 1}
    absent = job | {"needs": ["torch", "no-such-package"]}
    cases = [job | {"needs": "torch"}, absent | {"name": "optional", "optional": True}, {"layout": "ddp=2"}]
    result = run(tmp_path / "out", suite := write_suite(tmp_path, cases))
    assert [result.status, *(case["status"] for case in result.cases)] == [0, "pass", "unsupported", "pass"]
    assert "has no no-such-package" in result.cases[1]["findings"][0]["message"]
    assert "verify -n 2" in result.cases[0]["reproduce"]
    write_suite(tmp_path, cases[1:])
    assert isograd("run", suite, "--list", "--seed", 1).stdout.split() == ["native.llama-tiny.fp32.ddp2.seed1"]
    assert isograd("plan", suite).returncode == 0
    assert run(tmp_path / "required", write_suite(tmp_path, [absent])).status == 3


def test_bench_times_a_command_and_compare_takes_its_report(tmp_path):
    command = [*torchrun(), "--nproc-per-node=2", ROOT / "tests/verify/scripts/wrapped.py"]
    result = run(tmp_path / "out", "--seconds", 0.3, "--margin", 1, "--", *command, command="bench", env=LOOPBACK)
    assert result.status == 0, result.output
    [case] = result.cases
    assert case["bench"]["rounds"] >= 3
    assert case["metrics"]["tokens_per_second"] == pytest.approx(16 / case["metrics"]["step_seconds"]["median"])
    slower = json.loads((result.folder / "report.json").read_text())
    slower["started"] = "2099-01-01T00:00:00Z"
    slower["cases"][0]["metrics"]["tokens_per_second"] /= 4
    (tmp_path / "slower.json").write_text(json.dumps(slower))
    compared = isograd("compare", result.folder, tmp_path / "slower.json", "--format", "json")
    assert json.loads(compared.stdout)["cases"][0]["speed"]["ratio"] == pytest.approx(0.25)
    table = isograd("compare", result.folder, tmp_path / "slower.json").stdout
    assert ("samples/s" in table, "tokens" in table) == (True, False)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ({"command": "torchrun t.py", "layout": "ddp=2"}, "only a case with no command has it"),
        ({"layout": "ddp=2", "at": 3}, "only a case with a command has it"),
        ({"command": "torchrun t.py", "world": 2}, "only where it says {world}"),
        ({"command": "torchrun t.py", "needs": "deepspeed"}, "only of a script that it starts"),
        ({"command": "torchrun 't.py"}, "never closes it"),
        ({"command": ""}, "command is empty"),
        ({"command": "torchrun t.py", "folder": "absent"}, "which is no folder"),
        ({"command": "torchrun t.py", "accept": ["batch-norm"]}, "batchnorm"),
    ],
)
def test_bad_keys_start_nothing(tmp_path, case, message):
    done = isograd("run", write_suite(tmp_path, [case]), "--out", tmp_path / "out")
    assert (done.returncode, (tmp_path / "out").exists()) == (2, False)
    assert message in done.stderr
