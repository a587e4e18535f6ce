"""What the released commit wrote still opens, and what it named keeps its name."""

import json
import tarfile
from pathlib import Path

import pytest
from driver import NO_ROOM, isograd, run
from safetensors.numpy import load_file
from saved import holds

HERE = Path(__file__).parent
REPORTS = ["report-run.json", "report-bench.json", "report-verify.json"]


def saved(name):
    return json.loads((HERE / name).read_text())


def printed(*arguments):
    done = isograd(*arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    folder = tmp_path_factory.mktemp("traces")
    with tarfile.open(HERE / "traces.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.mark.parametrize("name", [*REPORTS, "comparison.json"])
def test_reports_and_comparisons_open_whole_in_every_format(name, tmp_path):
    assert holds(json.loads(printed("report", HERE / name, "--format", "json", "--out", tmp_path)), saved(name))
    assert {path.suffix for path in tmp_path.iterdir()} == {".json", ".html", ".md", ".xml", ".csv"}


def test_a_gate_on_a_smaller_model_is_still_told():
    assert "llama-tiny with 2 layers of width 64" in " ".join(printed("report", HERE / "report-bench.json").split())


@pytest.mark.parametrize("suite", ["nightly", "faults", "smoke"])
def test_built_in_cases_keep_their_ids_and_workload_hashes(suite, tmp_path):
    now = {f"{case['workload']} {case['id']}" for case in run(tmp_path, suite, env=NO_ROOM).cases}
    assert set((HERE / f"{suite}.txt").read_text().splitlines()) <= now


def test_a_suite_means_the_same_cases(tmp_path):
    def meaning(cases):
        return [(case["id"], case["workload"], case["config"], case["expected"]) for case in cases]

    assert meaning(run(tmp_path, HERE / "suite.json", env=NO_ROOM).cases) == meaning(saved("report-run.json")["cases"])


def test_a_report_is_the_baseline_of_a_new_run(tmp_path):
    run(tmp_path, HERE / "suite.json", "--filter", "native.gpt2*", "--device", "cpu")
    comparison = json.loads(printed("compare", HERE / "report-run.json", tmp_path, "--format", "json"))
    [runs] = [case["runs"] for case in comparison["cases"] if "gpt2" in case["id"]]
    assert [(entry["result"], entry["workload"]) for entry in runs] == [("pass", runs[0]["workload"])] * 2


def test_traces_get_the_same_verdicts(traces, tmp_path):
    def verdict(case):
        codes = [finding["code"] for finding in case["findings"] if not finding["warning"]]
        return case["status"], codes, [(check["name"], check["status"]) for check in case["checks"]]

    old = saved("report-run.json")["cases"] + saved("report-verify.json")["cases"]
    new = run(tmp_path, *(traces / Path(case["folder"]).name for case in old), command="check").cases
    assert [verdict(case) for case in new] == [verdict(case) for case in old]


def test_an_export_has_all_that_it_had(traces, tmp_path):
    old = saved("inputs.json")
    suite = tmp_path / "suite.json"
    suite.write_text(json.dumps({"cases": [old["case"]]}))
    printed("export", suite, "--out", tmp_path / "export")
    assert holds(json.loads((tmp_path / "export/inputs.json").read_text()), old)
    assert json.loads((tmp_path / "export/trace.json").read_text()) == json.loads(
        (traces / "export/trace.json").read_text()
    )
    for name in ("weights.safetensors", "batch-0.safetensors"):
        before, now = (
            {key: (values.shape, values.tobytes()) for key, values in load_file(folder / "export" / name).items()}
            for folder in (traces, tmp_path)
        )
        assert now == before


def test_watch_writes_all_that_it_wrote(tmp_path):
    old = saved("watch.json")
    isograd("watch", "--interval", 0.05, "--out", tmp_path, "--", *old["command"])
    new = json.loads((tmp_path / "watch.json").read_text())
    assert (new["format"], new["version"]) == (old["format"], old["version"])
    assert set(old) <= set(new)
    assert set(old["workers"][0]) <= set(new["workers"][0])
