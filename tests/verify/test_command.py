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
                piece["crc32"] = digests[f"{piece['kind']}/{piece['name']}"]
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
    # Parameters and gradients, at each step of four runs.
    assert "its trace needs 5.37 TB" in done.stderr
