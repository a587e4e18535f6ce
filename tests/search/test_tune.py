"""isograd tune, and plan with its report. benchmarks/tune.py shows how well it chooses."""

import json
import signal
import subprocess

import pytest
from driver import BIN, check, findings, isograd, read_report, run
from standin import Gpus

WORKLOAD = ["--model", "mlp-tiny", "--world", 2]
LIMIT = 3_000_000


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    return run(tmp_path_factory.mktemp("tuned"), *WORKLOAD, "--memory", "3MB", "--budget", 12, command="tune")


def test_the_choice_fits_is_judged_and_comes_with_flags(tuned):
    [case] = tuned.cases
    tune = case["tune"]
    assert (tuned.status, check(case, "gradients")["status"]) == (0, "pass")
    assert (case["layout"], case["config"]["batch"]) == (tune["layouts"][0]["layout"], 16)
    assert case["metrics"]["peak_memory_bytes"] <= tune["memory_limit_bytes"] == LIMIT
    listed = isograd("tune", *WORKLOAD, "--memory", "3MB", "--list").stdout.split()
    assert 0 < len(listed) <= tune["listed"]
    assert "ddp=2" in set(isograd("tune", *WORKLOAD, "--list").stdout.split()) - set(listed)
    assert [one["framework"] for one in tune["frameworks"]] == ["torchtitan", "Megatron-LM", "DeepSpeed"]
    assert "--global-batch-size 16" in tuned.output


def predicted(report, layout, *arguments):
    done = isograd("plan", "--model", "mlp-tiny", "--layout", layout, "--calibration", report, "--json", *arguments)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["cases"][0]["predicted_step"]


def test_plan_predicts_a_larger_cluster_and_says_so(tuned):
    small, large = (predicted(tuned.folder, f"ddp={ranks}", "--set", f"batch={8 * ranks}") for ranks in (2, 512))
    assert large["compute_seconds"] == pytest.approx(small["compute_seconds"])
    assert large["exposed_seconds"] > small["exposed_seconds"] > 0
    assert any("No link between hosts was measured" in doubt for doubt in large["doubts"])
    said = isograd("plan", "--layout", "ddp=16", "--calibration", tuned.folder).stdout
    assert "This is a prediction, not a measurement" in said
    other = isograd("plan", "--layout", "ddp=16", "--precision", "bf16", "--calibration", tuned.folder)
    assert (other.returncode, other.stdout, "no timed bf16 case" in other.stderr) == (2, "", True)


def test_a_calibration_needs_links(tmp_path):
    done = run(tmp_path, "--model", "mlp-tiny", "--layout", "single", "--steps", 1)
    assert predicted(done.folder, "single")["step_seconds"] == pytest.approx(
        done.cases[0]["ranks"][0]["compute_seconds"]
    )
    assert "no times of links" in isograd("plan", "--layout", "ddp=2", "--calibration", done.folder).stderr


def test_energy_decides_if_that_is_the_goal(tmp_path):
    gpus = Gpus(tmp_path, 2)
    arguments = [*WORKLOAD, "--layout", "tp=2", "--goal", "energy"]
    done = run(tmp_path / "out", *arguments, "--budget", 30, command="tune", env=gpus.under_ranks(0, 1))
    first, second = done.cases[0]["tune"]["layouts"]
    assert (done.status, first["energy_joules"] <= second["energy_joules"]) == (0, True)
    gpus.set(0, has_energy=None, demand=None)
    blind = run(tmp_path / "blind", *arguments, command="tune", env=gpus.under_ranks(0, 1))
    assert (blind.status, list(findings(blind.cases[0]))) == (3, ["unsupported"])


def test_an_interrupted_tuning_keeps_its_times_and_chooses_nothing(tmp_path):
    command = [BIN / "isograd", "tune", *map(str, WORKLOAD), "--out", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("round 1") for line in process.stderr)
        process.send_signal(signal.SIGTERM)
        process.communicate()
    [case] = read_report(tmp_path)["cases"]
    assert (process.returncode, list(findings(case)), case["tune"]["frameworks"]) == (3, ["interrupted"], [])
    assert case["tune"]["layouts"][0]["step_seconds"] > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--memory", "10kB"], "the least that was found needs about"),
        (["--memory", "lots"], "--memory"),
        (["--layout", "tp=4"], 'no layout of 2 ranks with "tp=4"'),
        (["--layout", "spp=on"], "did you mean"),
        (["--set", "inject=leak"], "neither resume_from nor inject"),
    ],
)
def test_bad_input_is_refused(tmp_path, arguments, message):
    done = isograd("tune", *WORKLOAD, *arguments, cwd=tmp_path)
    assert (done.returncode, message in done.stderr, list(tmp_path.iterdir())) == (2, True, []), done.stderr
