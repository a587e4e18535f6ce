"""The pytorch engine: PyTorch's own parallelism before the same judge and the same supervisor."""

import json
import os
import shutil
import signal
import subprocess
import time

import pytest
from driver import BIN, check, holds_only_reports, isograd, read_report, run, run_cases
from safetensors.numpy import load_file, save_file

TWO_RANKS = [
    {"layout": "ddp=2,accumulate=2", "precision": "fp64"},
    {"layout": "ddp=2,zero=1", "precision": "bf16"},
    {"layout": "fsdp=2", "resume_from": "tp=2"},
    {"layout": "fsdp=2,accumulate=2", "precision": "bf16", "layers": 1},
    {"layout": "tp=2,sp=on", "model": "gpt2-tiny", "dropout": 0.1, "seq_len": 17, "freeze": ["*.mlp.norm.*"]},
    {"layout": "pp=2,schedule=interleaved", "model": "gpt2-tiny", "precision": "fp64"},
    {"layout": "ddp=2", "compiled_autograd": True, "layers": 1},
]
FOUR_RANKS = [{"layout": layout} for layout in ("hsdp=2x2", "ddp=2,tp=2", "fsdp=2,tp=2", "pp=2,ddp=2,zero=1")]


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return run_cases(
        tmp_path_factory.mktemp("sound"), [case | {"engine": "pytorch"} for case in TWO_RANKS + FOUR_RANKS]
    )


@pytest.mark.every_release
def test_layouts_pass_and_leave_only_the_report(sound):
    assert sound.status == 0, sound.output
    assert holds_only_reports(sound.folder)
    assert {"python", "pytorch"} <= sound.report["environment"]["versions"].keys()
    for case in sound.cases:
        assert {
            check(case, name)["status"] for name in ("loss", "gradients", "grad_norm", "update", "curve", "memory")
        } == {"pass"}
        assert case["precision"] != "fp64" or case["metrics"]["gradient_error"] < 1e-12


def test_every_rank_has_the_native_engines_measurements(sound):
    for case in sound.cases:
        assert case["metrics"]["tokens_per_second"] > 0
        for rank in case["ranks"]:
            # Waits for other stages and for replicas look alike.
            mixed = {"bubble_seconds", "exposed_seconds"} if case["layout"].startswith("pp=2,ddp") else set()
            assert set(rank["unmeasured"]) == mixed | {
                "planned",
                "device_memory_bytes",
                "reserved_memory_bytes",
                "power_watts",
                "power_limit_watts",
                "throttled_share",
            }
            assert rank["peak_memory_bytes"] > rank["parameter_bytes"] + rank["optimizer_bytes"] > 0


def test_ddp_moves_each_gradient_once_whatever_the_accumulation(sound):
    assert len(sound.cases[0]["ranks"]) == 2
    for rank in sound.cases[0]["ranks"]:
        assert rank["groups"] == {"world": [0, 1]}
        assert rank["bytes_sent"] == pytest.approx(rank["parameter_bytes"], rel=0.001)


def test_fsdp_scatters_the_gradients_of_each_pass_so_that_no_rank_holds_them_whole(sound):
    # A pass gathers twice in bf16, or in fp32 for the embedding, and scatters once in fp32. Half of each is sent.
    assert len(sound.cases[3]["ranks"]) == 2
    for rank in sound.cases[3]["ranks"]:
        embedding = 260 * 64 * 4 / 2
        assert rank["bytes_sent"] == pytest.approx(2 * (2 * rank["parameter_bytes"] + embedding), rel=0.01)


def test_what_pytorch_cannot_do_is_unsupported_and_the_launch_goes_on(tmp_path):
    cases = [{"layout": "pp=2,microbatches=3"}, {"layout": "ddp=2", "model": "mlp-tiny"}]
    result = run_cases(tmp_path, cases, "--engine", "native,pytorch")
    assert result.status == 3
    assert [(case["engine"], case["status"]) for case in result.cases] == [
        ("native", "pass"), ("pytorch", "unsupported"), ("native", "pass"), ("pytorch", "pass"),
    ]  # fmt: skip
    assert "micro-batches of one size" in result.cases[1]["findings"][0]["message"]


@pytest.mark.every_release
def test_experts_a_ring_a_scaler_and_muon_pass_and_the_rest_says_why_not(tmp_path):
    cases = [
        {"model": "moe-tiny", "layout": "fsdp=2,ep=2,accumulate=2", "precision": "fp64"},
        {"model": "moe-tiny", "layout": "cp=2,ep=2", "precision": "fp16", "steps": 3},
        {"layout": "fsdp=2", "optimizer": "muon", "packing": True},
    ]
    refused = {
        "torchao": {"layout": "ddp=2", "precision": "fp8"},
        "only a ring": {"layout": "cp=2,attention=all-to-all"},
        "takes no mask": {"layout": "cp=2", "packing": True},
        "no style for a mixture": {"model": "moe-tiny", "layout": "tp=2"},
    }
    small = {"engine": "pytorch", "layers": 2, "batch": 4, "seq_len": 8, "steps": 2, "timed_steps": 1}
    result = run_cases(tmp_path, [small | case for case in [*cases, *refused.values()]])
    assert [case["status"] for case in result.cases] == ["pass"] * 3 + ["unsupported"] * 4, result.output
    assert all(why in case["findings"][0]["message"] for why, case in zip(refused, result.cases[3:], strict=True))


def test_without_python_the_native_engine_runs_and_the_other_says_why_not(tmp_path):
    (tmp_path / "bin").mkdir()
    env = {"PATH": str(tmp_path / "bin"), "ISOGRAD_PYTHON": "python3"}
    result = run(tmp_path / "out", "--layout", "ddp=2", "--engine", "native,pytorch", env=env)
    assert [case["status"] for case in result.cases] == ["pass", "unsupported"], result.output
    assert "cannot start python3" in result.cases[1]["findings"][0]["message"]
    done = isograd("verify", "-n", 2, __file__, env=env, cwd=tmp_path)
    assert done.returncode == 3
    assert "verify needs Python with PyTorch" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--engine", "pytorch", "--layout", "ddp=2", "--inject", "leak"], "only in the native engine"),
        (["--layout", "ddp=2", "--set", "compile=true"], "only the pytorch engine has it"),
        (["--layout", "ddp=2", "--engine", "native,torch"], "pytorch"),
    ],
)
def test_keys_of_the_other_engine_are_refused(arguments, message):
    done = isograd("run", *arguments)
    assert done.returncode == 2
    assert message in done.stderr


def test_an_engine_on_the_command_line_drops_what_a_suite_says_of_another():
    listed = isograd("run", "nightly", "--engine", "native", "--list").stdout.split()
    assert listed
    assert [name for name in listed if not name.startswith("native.") or "compile" in name] == []


@pytest.mark.parametrize(("sent", "code"), [(signal.SIGKILL, "crash"), (signal.SIGSTOP, "hang")])
def test_a_rank_that_dies_or_stops_is_named(tmp_path, sent, code):
    command = [BIN / "isograd", "run", "--engine", "pytorch", "--layout", "fsdp=2", "--steps", "5000", "--timeout", "6"]
    with subprocess.Popen(
        [*command, "--out", tmp_path], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        while not list(tmp_path.glob("cases/*/step-1/rank-1.json")):
            assert process.poll() is None
            time.sleep(0.05)
        [record] = tmp_path.glob(".isograd-*/.isograd-*/rank-1.record")
        os.kill(int.from_bytes(record.read_bytes()[4:8], "little"), sent)
        assert process.wait(60) == 3
    [finding] = read_report(tmp_path)["cases"][0]["findings"]
    assert (finding["code"], finding["ranks"]) == (code, [1]), json.dumps(finding)
    assert "on world" in finding["message"] + finding["details"]


@pytest.fixture(scope="module")
def tp_trace(tmp_path_factory):
    result = run_cases(
        tmp_path_factory.mktemp("tp"), [{"engine": "pytorch", "layout": "tp=2", "steps": 1}], "--keep-traces"
    )
    return result.folder / result.cases[0]["folder"]


def alter_copy(trace, step, key, factor):
    """Gives rank 1 values of its own for a tensor that both ranks hold."""
    folder = trace / f"step-{step}"
    files = [load_file(folder / f"rank-{rank}.safetensors") for rank in (0, 1)]
    values = (files[0] | files[1])[key]
    for rank, own in enumerate([values, values * factor]):
        save_file(files[rank] | {key: own}, folder / f"rank-{rank}.safetensors")
        manifest = json.loads((folder / f"rank-{rank}.json").read_text())
        for piece in manifest["pieces"]:
            if f"{piece['kind']}/{piece['name']}" == key:
                piece["crc32"] = None
        (folder / f"rank-{rank}.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    ("gradient", "parameter", "status"),
    [(1 + 2**-23, 1 + 2**-23, 0), (1 + 1e-4, 1, 1), (1, 1 + 2**-23, 1), (1 + 2**-23, 1 + 1e-4, 1)],
)
def test_tp_copies_may_differ_by_rounding_alone(tp_trace, tmp_path, gradient, parameter, status):
    trace = shutil.copytree(tp_trace, tmp_path / "trace")
    alter_copy(trace, 0, "gradient/head.norm.weight", gradient)
    alter_copy(trace, 1, "parameter/head.norm.weight", parameter)
    result = run(tmp_path / "out", trace, command="check")
    assert (result.status, check(result.cases[0], "replicas")["status"]) == (status, ["pass", "fail"][status])
