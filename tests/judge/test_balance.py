"""`balance` on GPUs, whose times are written into a CPU run's trace here."""

import json
import shutil
import subprocess

import pytest
from driver import BIN, run_cases


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    case = {"model": "mlp-tiny", "layout": "ddp=2", "steps": 1, "gate_balance": True}
    result = run_cases(tmp_path_factory.mktemp("trace"), [case], "--keep-traces", "--device", "cpu")
    return result.folder / result.cases[0]["folder"]


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


# Each rank's milliseconds: on its GPU and on its host outside communication, and of the GPU after the host was done.
@pytest.mark.parametrize(
    ("ranks", "shared", "blamed"),
    [
        pytest.param([(3, 19, 0.1), (20, 20, 0.1)], False, None, id="a host that is 5% slower"),
        pytest.param([(3, 19, 0.1), (60, 60, 0.1)], False, "its CPU", id="a slow host"),
        pytest.param([(100, 280, 20), (300, 280, 20)], False, "its device", id="a slow GPU behind full queues"),
        pytest.param([(10, 5, 0.1), (30, 5, 0.3)], False, "its device", id="a slow GPU that its host waits for"),
        pytest.param([(10, 5, 2), (30, 5, 2)], True, None, id="turns on one GPU"),
    ],
)
def test_a_straggler_on_gpus(original, tmp_path, ranks, shared, blamed):
    trace = shutil.copytree(original, tmp_path / "trace")
    edit(trace / "trace.json", lambda header: header.update(shares_devices=shared, shares_cores=False))
    step = max(device for device, _, _ in ranks) + 1
    for rank, (device, host, queued) in enumerate(ranks):
        times = {"step": step, "wait": step - device, "cpu": host, "queued": queued}
        timing = {f"{name}_seconds": value / 1e3 for name, value in times.items()}
        edit(trace / f"timed/rank-{rank}.json", lambda own, new=timing: [m.update(timing=new) for m in own["steps"]])
    verdict = json.loads(subprocess.run([BIN / "isograd-judge", trace], capture_output=True, text=True).stdout)
    findings = [(finding["code"], finding["ranks"]) for finding in verdict["findings"]]
    assert findings == ([("straggler", [1])] if blamed else [])
    assert blamed is None or f"check {blamed}" in verdict["findings"][0]["message"]
