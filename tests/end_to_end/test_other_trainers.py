"""`export` and `check`, with a trainer that has only the documented format to go by."""

import json
import shutil
import subprocess
import sys

import pytest
from driver import ROOT, check, isograd, run
from safetensors.numpy import load_file, save_file

CASE = ["--model", "mlp-tiny", "--layout", "ddp=2", "--set", "optimizer=sgd", "--set", "clip_norm=0"]


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("other") / "my trace"
    assert isograd("export", *CASE, "--out", folder).returncode == 0
    subprocess.run([sys.executable, ROOT / "examples/other_trainer.py", folder], check=True)
    return folder


def altered(trace, folder, ranks, change):
    shutil.copytree(trace, folder)
    for rank in ranks:
        path = folder / f"step-1/rank-{rank}.safetensors"
        save_file(
            {key: change(values) if key.startswith("gradient/") else values for key, values in load_file(path).items()},
            path,
        )
    return folder


def contents(*folders):
    return {path: path.is_file() and path.read_bytes() for folder in folders for path in folder.rglob("*")}


def test_each_trace_gets_its_own_verdict_and_none_is_changed(trace, tmp_path):
    doubled = altered(trace, tmp_path / "doubled", [0, 1], lambda values: values * 2)
    # Within rounding, but ranks with other rows can have got their copies only from one reduction.
    apart = altered(trace, tmp_path / "apart", [1], lambda values: values * (1 + 2**-23))
    cut = altered(trace, tmp_path / "cut", [], None)
    (cut / "step-2/rank-1.json").unlink()
    before = contents(trace, doubled, apart, cut)
    result = run(tmp_path / "out", trace, doubled, apart, cut, command="check")
    assert result.status == 1
    assert [[finding["code"] for finding in case["findings"]] for case in result.cases] == [
        [], ["gradient-scale"], ["replicas-differ"], ["incomplete-trace"],
    ]  # fmt: skip
    assert contents(trace, doubled, apart, cut) == before


def test_checks_without_input_are_not_run_and_the_trainer_may_name_itself(trace, tmp_path):
    named = altered(trace, tmp_path / "named", [], None)
    header = json.loads((named / "trace.json").read_text())
    header["case"]["engine"] = "my-trainer"
    (named / "trace.json").write_text(json.dumps(header))
    result = run(tmp_path / "out", named, command="check")
    [case] = result.cases
    assert (result.status, case["engine"]) == (0, "my-trainer")
    assert {check(case, name)["status"] for name in ("grad_norm", "balance", "memory", "traffic")} == {"not_run"}


@pytest.mark.parametrize(
    ("header", "message"),
    [
        (None, "has no trace.json"),
        ("{", "parse error"),
        ('{"format": "isograd-trace", "version": 3, "case": {}}', '"version" of 1 or 2'),
        ('{"format": "isograd-trace", "version": 1, "case": {"modle": "mlp-tiny"}}', 'did you mean "model"'),
    ],
)
def test_a_folder_that_is_no_trace_is_refused(tmp_path, header, message):
    if header:
        (tmp_path / "trace.json").write_text(header)
    done = isograd("check", tmp_path, cwd=tmp_path)
    assert done.returncode == 2
    assert message in done.stderr
    assert not (tmp_path / "runs").exists()


def test_export_takes_one_case_and_replaces_nothing(trace, tmp_path):
    assert "is not an empty folder" in isograd("export", *CASE, "--out", trace).stderr
    assert "export takes one case" in isograd("export", "smoke", "--out", tmp_path).stderr
