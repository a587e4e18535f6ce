"""`isograd bench`: what it reports, and never how fast that is."""

import json
import signal
import subprocess

import pytest
from driver import BIN, check, isograd, read_report, run, write_suite

QUICK = ["--steps", 1, "--seconds", 0.1]


@pytest.fixture(scope="module")
def benched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bench")
    cases = [{"layout": "single"}, {"layout": "pp=2"}, {"layout": "pp=2", "engine": "pytorch"}]
    options = [*QUICK, "--margin", 1, "--limit", "--timeline", "--collectives", "--peak-tflops", 0.5]
    result = run(folder / "out", write_suite(folder, cases, defaults={"model": "mlp-tiny"}), *options, command="bench")
    assert (result.status, len(result.cases)) == (0, 3), result.output
    return result


def test_figures_follow_from_the_rounds(benched):
    for case in benched.cases:
        metrics, bench = case["metrics"], case["bench"]
        step = metrics["step_seconds"]
        assert len(step["round_medians"]) == bench["rounds"] >= 3
        assert step["interval"][0] < step["median"] < step["interval"][1]
        assert metrics["tokens_per_second"] == pytest.approx(512 / step["median"])
        assert metrics["share_of_limit"] > 0
        mfu = metrics["tokens_per_second"] * bench["flops_per_token"] / (0.5e12 * case["world_size"])
        assert metrics["mfu"] == (None if case["oversubscribed"] else pytest.approx(mfu))
        assert check(case, "gradients")["status"] == "pass"
        assert case["reproduce"].endswith("--limit --timeline --collectives --peak-tflops 0.5")
    assert not benched.cases[0]["oversubscribed"]
    assert benched.cases[1]["bench"]["rounds"] == benched.cases[2]["bench"]["rounds"]


def test_each_ranks_wait_is_split_and_stands_beside_the_plan(benched):
    for rank in benched.cases[1]["ranks"]:
        assert rank["bubble_seconds"] > 0
        assert rank["bubble_seconds"] + rank["exposed_seconds"] == pytest.approx(rank["wait_seconds"])
        assert 0.1 < rank["planned"]["bubble_share"] < 0.4
    assert (
        sum(rank["planned"]["flops"] for rank in benched.cases[1]["ranks"])
        == 512 * benched.cases[1]["bench"]["flops_per_token"]
    )
    assert [rank["bytes_sent"] > 0 for rank in benched.cases[2]["ranks"]] == [True, True]


def test_timelines_have_every_rank_and_their_slices_nest(benched):
    for case in benched.cases:
        events = [
            e
            for e in json.loads((benched.folder / case["bench"]["timeline"]).read_text())["traceEvents"]
            if e["ph"] == "X"
        ]
        assert len({event["pid"] for event in events if event["name"].startswith("forward")}) == case["world_size"]
        for a in events:
            for b in (b for b in events if (b["pid"], b["tid"]) == (a["pid"], a["tid"])):
                assert not a["ts"] < b["ts"] < a["ts"] + a["dur"] < b["ts"] + b["dur"]


def test_collectives_run_along_each_axis_with_nccl_tests_bus_bandwidth(benched, tmp_path):
    three = run(tmp_path, "--model", "mlp-tiny", "--layout", "ddp=3", *QUICK, "--collectives", command="bench")
    assert three.status == 0, three.output
    for case, axis, ranks in [(benched.cases[1], "pp", 2), (three.cases[0], "dp_replicate", 3)]:
        factors = {
            "all_reduce": 2 * (ranks - 1) / ranks,
            "all_gather": (ranks - 1) / ranks,
            "reduce_scatter": (ranks - 1) / ranks,
            "all_to_all": (ranks - 1) / ranks,
            "send": 1,
        }
        rows = case["bench"]["collectives"]
        assert {(row["axis"], row["ranks"], row["operation"]) for row in rows} == {
            (axis, ranks, name) for name in factors
        }
        for row in rows:
            assert row["bus_bytes_per_second"] == pytest.approx(
                row["bytes"] / row["seconds"] * factors[row["operation"]]
            )
        assert check(case, "collectives")["status"] == "pass"
    assert three.cases[0]["bench"]["peak_source"] == "measured"


def test_a_failed_gate_gives_no_speed_and_a_corrupted_collective_fails(tmp_path):
    result = run(
        tmp_path,
        "--model",
        "mlp-tiny",
        "--layout",
        "ddp=2",
        "--inject",
        "bit-flip",
        *QUICK,
        "--collectives",
        command="bench",
    )
    [case] = result.cases
    assert (result.status, case["metrics"]["tokens_per_second"]) == (1, None)
    assert [(finding["code"], finding["warning"]) for finding in case["findings"]][:2] == [
        ("collective-corrupt", False),
        ("replicas-differ", False),
    ]
    assert [row["wrong_ranks"] for row in case["bench"]["collectives"] if row["wrong_ranks"]] == [[1]]
    assert (tmp_path / case["folder"] / "trace.json").exists()


def test_power_options_need_a_sweep_and_gpus(tmp_path):
    assert "requires --power-limits" in isograd("bench", "--power-goal", "energy").stderr
    assert "needs ranks on GPUs" in isograd("bench", "--device", "cpu", "--power-limits", "300", cwd=tmp_path).stderr


def test_an_interrupted_bench_keeps_the_rounds_that_it_has(tmp_path):
    options = ["--model", "mlp-tiny", "--layout", "ddp=2", "--seconds", "2", "--margin", "0.000001", "--out", tmp_path]
    with subprocess.Popen([BIN / "isograd", "bench", *options], stderr=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("round 3") for line in process.stderr)
        process.send_signal(signal.SIGINT)
        process.communicate(timeout=60)
    (case,) = read_report(tmp_path)["cases"]
    assert (process.returncode, case["status"], case["findings"][0]["code"]) == (3, "error", "interrupted")
    assert (case["bench"]["rounds"] >= 2, case["bench"]["settled"]) == (True, False)
    assert case["metrics"]["tokens_per_second"] > 0


def test_a_bench_that_is_stopped_in_its_gate_keeps_the_case_that_failed_there(tmp_path):
    cases = [{"inject": "sum-not-mean"}, {"timed_steps": 100000, "model": "llama-tiny"}]
    suite = write_suite(tmp_path, cases, defaults={"model": "mlp-tiny", "layout": "ddp=2", "steps": 1})
    with subprocess.Popen(
        [BIN / "isograd", "bench", suite, "--out", tmp_path / "out"], stderr=subprocess.PIPE
    ) as process:
        assert any(line.endswith(b"FAIL\n") for line in process.stderr)
        process.terminate()
        process.communicate(timeout=60)
    report = read_report(tmp_path / "out")
    assert (process.returncode, report["summary"]["stopped"]) == (1, "interrupted by SIGTERM")
    (case,) = report["cases"]
    assert case["findings"][0]["code"] == "gradient-scale"
    assert (tmp_path / "out" / case["folder"] / "trace.json").exists()
