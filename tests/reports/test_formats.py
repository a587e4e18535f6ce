import csv
import json
import os
import subprocess
import time
from xml.etree import ElementTree

import pytest
from driver import BIN, isograd, read_report, run, write_suite
from saved import MARKUP, RELEASED, holds, report, save, set_outcome

FORMATS = {"html": "html", "md": "markdown", "xml": "junit"}


def printed(*arguments):
    done = isograd(*arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


def outcomes(xml):
    root = ElementTree.fromstring(xml)
    found = {case.get("name"): [child.tag for child in case] for case in root.iter("testcase")}
    for node in (root, root.find("testsuite")):
        assert int(node.get("tests")) == len(found)
        for count, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
            assert int(node.get(count)) == len(root.findall(f".//{tag}"))
    return found


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("marked")
    suite = write_suite(folder, [{"model": "mlp-tiny", "layout": "ddp=2", "inject": "sum-not-mean", "name": MARKUP}])
    return run(folder / "out", suite)


def test_a_run_writes_what_report_rebuilds(marked, tmp_path):
    printed("report", marked.folder, "--out", tmp_path)
    for extension, name in FORMATS.items():
        written = (marked.folder / f"report.{extension}").read_text()
        assert written == printed("report", marked.folder / "report.json", "--format", name)
        assert written == (tmp_path / f"report.{extension}").read_text()
    assert read_report(tmp_path) == marked.report


def test_markup_in_a_name_stays_text(marked, tmp_path):
    name = marked.cases[0]["id"]
    assert name.endswith(MARKUP)
    assert outcomes((marked.folder / "report.xml").read_text()) == {name: ["failure"]}
    assert "<img" not in (marked.folder / "report.html").read_text()
    assert next(csv.DictReader(printed("report", marked.folder, "--format", "csv").splitlines()))["id"] == name
    again = subprocess.run(
        ["sh", "-c", marked.cases[0]["reproduce"] + " --list"], cwd=tmp_path, capture_output=True, text=True
    )
    assert (again.stdout, list(tmp_path.iterdir())) == (name + "\n", [])


def test_a_comparison_keeps_names_as_text_and_is_rebuilt_from_its_json(tmp_path):
    before, after = report(2), report(1)
    before["cases"][1]["id"] = MARKUP
    out = tmp_path / "out"
    terminal = printed("compare", save(tmp_path / "a", before), save(tmp_path / "b", after), "--out", out)
    assert outcomes((out / "comparison.xml").read_text())[MARKUP] == ["failure"]
    rows = list(csv.DictReader((out / "comparison.csv").read_text().splitlines()))
    assert [(row["id"], row["run"], row["findings"]) for row in rows[2:]] == [
        ("'" + MARKUP, "A", ""),
        ("'" + MARKUP, "B", "vanished"),
    ]
    assert printed("report", out) == terminal
    for extension, name in FORMATS.items():
        assert (
            printed("report", out / "comparison.json", "--format", name)
            == (out / f"comparison.{extension}").read_text()
        )


def test_junit_shows_a_pass_only_for_a_pass(tmp_path):
    content = report(6)
    states = [
        ("fail", "x"),
        ("error", "hang"),
        ("unsupported", "x", "unsupported"),
        ("fail", "x", "fail"),
        ("pass", "", "fail"),
    ]
    for case, state in zip(content["cases"][1:], states, strict=True):
        set_outcome(case, *state)
    content["cases"][2]["findings"][0]["details"] = "\x1b[31m\x00\uffff\nlast line"
    found = outcomes(printed("report", save(tmp_path, content, 9, "interrupted by SIGTERM"), "--format", "junit"))
    assert list(found.values()) == [[], ["failure"], ["error"], ["skipped"], ["skipped"], ["failure"], ["error"]]


def test_a_released_report_opens_whole():
    assert holds(json.loads(printed("report", RELEASED, "--format", "json")), json.loads(RELEASED.read_text()))


def test_nothing_is_replaced_unasked(marked, tmp_path):
    (tmp_path / "report.md").write_text("mine")
    for command in (["report", marked.folder], ["run"]):
        done = isograd(*command, "--out", tmp_path)
        assert (done.returncode, "--overwrite" in done.stderr) == (2, True)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("report.md", "mine")]


def test_two_runs_cannot_share_a_folder(tmp_path):
    command = [BIN / "isograd", "run", "--layout", "single", "--set", "timed_steps=100000", "--out", tmp_path]
    with subprocess.Popen(command, env=os.environ) as first:
        try:
            while not (tmp_path / "report.json").exists() and first.poll() is None:
                time.sleep(0.05)
            second = isograd("run", "--out", tmp_path, "--overwrite")
        finally:
            first.terminate()
    assert (second.returncode, "another run is writing" in second.stderr) == (2, True)
    assert outcomes((tmp_path / "report.xml").read_text()) == {"all cases ran": ["error"]}
