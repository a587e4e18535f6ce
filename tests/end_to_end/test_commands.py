"""The command line: bad input, plan, doctor, and what a run does to its folder."""

import json
import os
import subprocess

import pytest
from driver import NO_ROOM, isograd, read_report, run, run_cases, write_suite

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (
            ["--layout", "tp=3"],
            'layout "tp=3": llama-tiny has 8 attention heads, which 3 does not divide; use tp=2 or tp=4',
        ),
        (["--layout", "ddp=2", "--world", "3"], "multiply to 2, but the world size is 3"),
        (["--layout", "fsdb=2"], 'did you mean "fsdp"'),
        (["--model", "llama-tinny"], 'did you mean "llama-tiny"'),
        (["--set", "bach=3"], 'did you mean "batch"'),
        (["--set", "batch"], "takes KEY=VALUE"),
        (["--steps", "0"], "use a whole number from 1"),
        (["--layout", "tp=2", "--inject", "same-batch"], "needs a data-parallel degree over 1"),
        (["smok"], 'did you mean "smoke"'),
        (["broken.json"], 'suite "broken.json": line 2'),
        (["--shard", "3/2"], "I from 1 to N"),
        (["--frobnicate"], "--frobnicate"),
        (["--device", "cuda"], "--device cuda needs a GPU"),
        (["--backend", "nccl"], "--backend nccl needs a GPU"),
        (["--out", "broken.json/out"], "cannot be written"),
    ],
)
def test_bad_input_exits_2_and_starts_nothing(tmp_path, arguments, words):
    (tmp_path / "broken.json").write_text('{"cases": [\n{"layout": }]}')
    done = isograd("run", *arguments, cwd=tmp_path, env=NO_GPU)
    assert done.returncode == 2
    assert words in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["broken.json"]


def test_selecting_nothing_is_no_pass(tmp_path):
    done = isograd("run", "smoke", "--filter", "nothing", cwd=tmp_path)
    assert done.returncode == 3
    assert "no case is selected" in done.stderr


def test_every_filter_must_match_and_exclusions_add_up():
    def listed(*globs):
        return isograd("run", "smoke", "--list", *(f"--filter={glob}" for glob in globs))

    done = listed("*.ddp2", "*.fdsp4")
    assert (done.returncode, '"*.fdsp4" names no case' in done.stderr) == (2, True)
    assert listed("!(*fp64*)", "!(*bf16*)").stdout == listed("*.fp32.*").stdout != ""
    assert listed("*.ddp2", "!(*fp64*)").stdout == listed("*.@(fp32|bf16).ddp2").stdout != ""
    done = listed("!(*fp46*)")
    assert (done.stdout, "leaves none out" in done.stderr) == (listed().stdout, True)


def test_a_description_and_a_reason_may_have_several_lines(tmp_path):
    expect = {"status": "unsupported", "reason": "Too\nlarge."}
    suite = write_suite(tmp_path, [{"expect": expect}], description="One.\r\n\tTwo.\n")
    result = run(tmp_path / "out", suite, env=NO_ROOM)
    assert ("\nOne.\nTwo.\n" in result.output, result.cases[0]["expected_reason"]) == (True, "Too large.")


def test_a_broken_python_is_not_the_unsupported_that_was_declared(tmp_path):
    expect = {"status": "unsupported", "reason": "The engine has no such schedule."}
    cases = [
        {"engine": "pytorch", "seed": seed, "expect": expect | keys}
        for seed, keys in enumerate([{}, {"finding": "no-python"}])
    ]
    result = run_cases(tmp_path, cases, "--python", "/bin/false")
    assert (result.status, [case["as_expected"] for case in result.cases]) == (3, [False, True])


def test_a_run_beside_other_work_is_marked(tmp_path):
    core = {min(os.sched_getaffinity(0))}

    def pin():
        os.sched_setaffinity(0, core)

    with subprocess.Popen(["sh", "-c", "while :; do :; done"], preexec_fn=pin) as other:
        try:
            result = run(tmp_path, "--layout", "single", "--set", "timed_steps=100", "--device", "cpu", preexec_fn=pin)
        finally:
            other.kill()
    assert (result.status, "The machine was loaded" in result.output) == (0, True)


def test_list_shows_the_filtered_ids():
    done = isograd("run", "smoke", "--filter", "*.fp64.*dp2-tp2", "--list")
    assert done.stdout.split() == [f"native.llama-tiny.fp64.{x}" for x in ("ddp2-tp2", "fsdp2-tp2", "pp2-fsdp2-tp2")]


def test_what_cannot_fit_is_unsupported_and_no_pass_unless_declared(tmp_path):
    huge = {"model": "llama-8b", "layers": 1024, "layout": "fsdp=2"}
    result = run_cases(tmp_path, [huge])
    assert (result.status, result.cases[0]["status"]) == (3, "unsupported")
    assert "of memory" in result.cases[0]["findings"][0]["message"]
    declared = huge | {"expect": {"status": "unsupported", "reason": "too large"}}
    assert run_cases(tmp_path, [declared], "--overwrite").status == 0


def test_a_report_is_not_overwritten_unasked(tmp_path):
    first = run(tmp_path, "--layout", "single", "--steps", "1")
    done = isograd("run", "--layout", "single", "--out", tmp_path)
    assert done.returncode == 2
    assert "--overwrite" in done.stderr
    assert read_report(tmp_path) == first.report


def test_a_hostile_name_stays_text(tmp_path):
    name = '../../x\'; touch injected; "$(touch injected)" <b>'
    hostile = {"model": "mlp-tiny", "name": name, "inject": "leak", "freeze": ["embed.*", "[h]ead.*"]}
    [case] = run_cases(tmp_path, [hostile], cwd=tmp_path).cases
    assert (tmp_path / "out" / case["folder"]).resolve().parent == tmp_path / "out/cases"
    listed = subprocess.run(["sh", "-c", case["reproduce"] + " --list"], cwd=tmp_path, capture_output=True, text=True)
    assert listed.stdout == f"{case['id']}\n"
    assert not (tmp_path / "injected").exists()


def test_plan_draws_the_grid_and_the_schedule():
    lines = [
        line.split()
        for line in isograd("plan", "--layout", "pp=2,ddp=2,zero=1,order=dp-pp,microbatches=2").stdout.splitlines()
    ]
    assert ["stage", "1", "1", "3"] in lines
    assert ["pp", "[0,1]", "[2,3]"] in lines
    assert ["stage", "0", "F0", "F1", ".", ".", "B0---", ".", "B1---"] in lines


def test_plan_predicts_for_every_rank_of_a_large_layout():
    [plan] = json.loads(isograd("plan", "--model", "llama-8b", "--layout", "hsdp=128x8,tp=8,pp=2", "--json").stdout)[
        "cases"
    ]
    assert sorted(rank for row in plan["predictions"] for rank in row["ranks"]) == list(range(16384))
    held = sum(row["parameter_bytes"] * len(row["ranks"]) for row in plan["predictions"])
    assert held == pytest.approx(128 * 4 * plan["parameters"], rel=1e-3)


def test_doctor_tries_the_launcher():
    assert isograd("doctor").returncode == 0
    done = isograd("doctor", env={"ISOGRAD_MPIEXEC": "/no/such/mpiexec"})
    assert done.returncode == 3
    assert "ISOGRAD_MPIEXEC" in done.stdout
