"""`isograd verify` as a command: its options, its trace, and what it leaves behind."""

import json
import shlex
import shutil
import signal
import subprocess
import sys
import time
import zlib
from pathlib import Path

import pytest
from driver import BIN, ROOT, holds_only_reports, isograd, read_report, run
from safetensors.numpy import load_file, save_file

SCRIPT = ROOT / "examples/ddp.py"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([SCRIPT], "-n must give the number of processes"),
        (["-n", 1, SCRIPT], "not in range"),
        (["-n", 2, "absent.py"], '"absent.py" is not a file'),
        (["-n", 2, "--baseline-script", "absent.py", SCRIPT], '"absent.py" is not a file'),
        (["-n", 2, "--baseline-args", "--name 'open", SCRIPT], "never closes it"),
        (["-n", 2, "--baseline-python", "absent", SCRIPT], '"absent", which is no program'),
        (["-n", 2, "--baseline-ranks", 3, SCRIPT], "use 2 at most"),
        (["-n", 2, "--accept", "gradient-scale", SCRIPT], "batchnorm"),
    ],
)
def test_bad_usage_starts_nothing(tmp_path, arguments, message):
    done = isograd("verify", *arguments, cwd=tmp_path)
    assert done.returncode == 2
    assert message in done.stderr
    assert list(tmp_path.iterdir()) == []


def test_no_secret_reaches_what_is_written(tmp_path):
    (tmp_path / "train.py").write_text("import os, sys\nsys.exit(f'{sys.argv} {os.environ[\"MY_SECRET\"]}')")
    launcher = "env HUB_TOKEN=DUMMY-1 mpiexec --oversubscribe --bind-to none"
    arguments = ["-n", 2, "--launcher", launcher, "train.py", "--api-key", "DUMMY-2", "--password=DUMMY"]
    result = run(tmp_path / "out", *arguments, command="verify", cwd=tmp_path, env={"MY_SECRET": "DUMMY-3"})
    assert "'$API_KEY', '--password=$PASSWORD'] $MY_SECRET" in result.cases[0]["findings"][0]["details"]
    assert [path.name for path in result.folder.rglob("*") if path.is_file() and b"DUMMY" in path.read_bytes()] == []
    assert "DUMMY" not in result.output


@pytest.fixture(scope="module")
def kept(tmp_path_factory):
    """A script that cannot start on one process, run as a module, with awkward arguments."""
    folder = tmp_path_factory.mktemp("kept")
    body = f"sys.path.append({str(SCRIPT.parent)!r})\nprint(sys.argv[1:])\nimport ddp\nddp.main()\n"
    (folder / "only_two.py").write_text(f"import os, sys\nassert os.environ['WORLD_SIZE'] == '2'\n{body}")
    (folder / "one.py").write_text(f"import sys\n{body}")
    options = ["-n", 2, "--keep-traces", "--python", sys.executable, "--baseline-script", "one.py"]
    options += ["--baseline-args", "--batch 8 lr=2 --name 'a b'", "-m", "only_two"]
    result = run(
        folder / "out",
        *options,
        "--batch=4",
        "--out",
        "$(x)",
        "lr=1",
        "--name",
        "c",
        "last",
        command="verify",
        cwd=folder,
    )
    assert result.status == 0, result.output
    return result, result.folder / result.cases[0]["folder"]


def test_the_script_gets_its_arguments_and_the_baseline_its_own(kept):
    result, trace = kept
    own = ["--batch=4", "--out", "$(x)", "lr=1", "--name", "c", "last"]
    assert str(own) in (trace / "rank-1.log").read_text()
    assert (
        str(["--out", "$(x)", "last", "--batch", "8", "lr=2", "--name", "a b"])
        in (trace / "one-process/rank-0.log").read_text()
    )
    assert shlex.split(result.cases[0]["reproduce"])[-len(own) :] == own


def scale(kind, step, factor):
    def change(trace):
        digests = {}
        for path in trace.glob(f"step-{step}/*.safetensors"):
            tensors = {key: v * factor if key.startswith(kind) else v for key, v in load_file(path).items()}
            digests |= {key: zlib.crc32(values.tobytes()) for key, values in tensors.items()}
            save_file(tensors, path)
        for path in trace.glob(f"step-{step}/rank-*.json"):
            manifest = json.loads(path.read_text())
            for piece in (piece for piece in manifest["pieces"] if piece.get("crc32")):
                if "scaled" not in piece:
                    piece["crc32"] = digests[f"{piece['kind']}/{piece['name']}"]
                elif piece["kind"] == kind:
                    piece["scaled"]["factor"] *= factor
            path.write_text(json.dumps(manifest))

    return change


def drop_a_copy(trace):
    manifests = {path: json.loads(path.read_text()) for path in trace.glob("step-1/rank-*.json")}
    pieces = ((path, piece) for path, manifest in manifests.items() for piece in manifest["pieces"])
    path, piece = next((path, piece) for path, piece in pieces if piece["kind"] == "gradient" and piece.get("crc32"))
    manifests[path]["pieces"].remove(piece)
    path.write_text(json.dumps(manifests[path]))


@pytest.mark.parametrize(
    ("change", "codes"),
    [
        (scale("gradient", 0, 1), []),
        (scale("gradient", 1, 1.0001), ["gradient-scale"]),
        (scale("gradient", 2, float("nan")), ["non-finite"]),
        (scale("applied", 1, 1.0001), ["clip-norm"]),
        (scale("parameter", 3, 1.00001), ["update-mismatch"]),
        (drop_a_copy, ["incomplete-trace"]),
        (lambda trace: shutil.rmtree(trace / "one-process/nudged-up/step-2"), ["incomplete-trace"]),
    ],
)
def test_a_kept_trace_can_be_checked_again_and_small_errors_fail_it(kept, tmp_path, change, codes):
    trace = Path(shutil.copytree(kept[1], tmp_path / "trace"))
    change(trace)
    result = run(tmp_path / "out", trace, command="check")
    assert [finding["code"] for finding in result.cases[0]["findings"] if not finding["warning"]] == codes


def test_the_trace_has_four_times_the_trained_parameters_a_step_and_the_frozen_ones_once(tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch\ntorch.distributed.init_process_group('gloo')\ntorch.manual_seed(torch.distributed.get_rank())\n"
        "frozen, trained = torch.nn.Embedding(4096, 512).requires_grad_(False), torch.nn.Linear(512, 512, bias=False)\n"
        "model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(frozen, trained))\n"
        "optimizer = torch.optim.AdamW(trained.parameters())\n"
        "for _ in range(9):\n    optimizer.zero_grad()\n"
        "    model(torch.randint(4096, (8,))).square().mean().backward()\n"
        "    torch.nn.utils.clip_grad_norm_(trained.parameters(), 0.01)\n    optimizer.step()\n"
    )
    result = run(tmp_path / "out", "-n", 2, "--keep-traces", "train.py", command="verify", cwd=tmp_path)
    assert result.status == 0, result.output
    size = sum(path.stat().st_size for path in (result.folder / "cases").rglob("*") if path.is_file())
    assert 3 * 3 * 2**20 < size - 2**23 < 3 * 4 * 2**20


def test_the_report_has_the_speed_and_memory_of_steps_that_were_not_recorded(kept):
    [case] = kept[0].cases
    metrics = case["metrics"]
    assert metrics["tokens_per_second"] == pytest.approx(
        metrics["samples_per_step"] / metrics["step_seconds"]["median"]
    )
    assert (metrics["samples_per_step"], metrics["step_seconds"]["samples"]) == (8, 3)
    assert all(rank["peak_memory_bytes"] > 1e8 and 0 <= rank["wait_share"] < 1 for rank in case["ranks"])


def test_a_reference_in_another_environment_shows_what_that_changes(tmp_path):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nPYTHONPATH={tmp_path}/old exec {shlex.quote(sys.executable)} "$@"\n')
    python.chmod(0o755)
    (tmp_path / "train.py").write_text(
        f"import os, sys, torch\nsys.path.append({str(SCRIPT.parent)!r})\nimport ddp\n"
        "if os.environ.get('PYTHONPATH', '').endswith('old'):\n"
        "    real = torch.nn.utils.clip_grad_norm_\n"
        "    torch.nn.utils.clip_grad_norm_ = lambda parameters, limit: real(parameters, limit / 100)\n"
        "ddp.main()\n"
    )
    result = run(tmp_path / "out", "-n", 2, "--baseline-python", python, "train.py", command="verify", cwd=tmp_path)
    assert (result.status, result.cases[0]["findings"][0]["code"]) == (1, "clip-norm")


def test_an_interruption_leaves_a_report_and_no_process(tmp_path):
    (tmp_path / "waits.py").write_text("import os, time\nopen(f'{os.getpid()}.pid', 'w').close()\ntime.sleep(1000)\n")
    with subprocess.Popen([BIN / "isograd", "verify", "-n", "2", "--out", "out", "waits.py"], cwd=tmp_path) as process:
        while len(list(tmp_path.glob("*.pid"))) < 2:
            assert process.poll() is None
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 3
    assert read_report(tmp_path / "out")["summary"]["stopped"] == "interrupted by SIGINT"
    assert [path for path in tmp_path.glob("*.pid") if Path("/proc", path.stem).exists()] == []
    assert holds_only_reports(tmp_path / "out")


def test_a_trace_that_will_not_fit_is_not_begun(tmp_path):
    arguments = ["-n", 2, "--steps", 10000, "--out", "out", "big.py"]
    (tmp_path / "big.py").write_text(
        "import torch\nmodel = torch.nn.Linear(4096, 4096)\noptimizer = torch.optim.SGD(model.parameters())\n"
        "for _ in range(2):\n    model(torch.ones(2, 4096)).sum().backward()\n    optimizer.step()\n"
    )
    done = isograd("verify", *arguments, cwd=tmp_path)
    assert (done.returncode, read_report(tmp_path / "out")["summary"]["stopped"]) == (3, "the disk is full")
    # The parameters and two runs' gradients, at each step.
    assert "its trace needs 2.01 TB" in done.stderr
