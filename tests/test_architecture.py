"""Each folder includes only what docs/architecture.md allows it."""

import re
import subprocess

import pytest
from driver import BIN, ROOT

TORCH = {"ATen", "c10", "torch"}
ALLOWED = {
    "harness/support": set(),
    "harness/plan": set(),
    "harness/protocol": set(),
    "reports": set(),
    "reference": {"harness/plan", *TORCH},
    "harness/comm": {"mpi.h", "nccl.h", "cuda_runtime_api.h", *TORCH},
    "harness/kernels": {"reference", "cuda_runtime_api.h", *TORCH},
    "harness/parallel": {"harness/plan", "harness/comm", "harness/kernels", "reference", *TORCH},
    "harness/faults": {"harness/parallel", *TORCH},
    "harness/trace": TORCH,
    "harness/telemetry": {"reports"},
    "harness/bench": {"reports", *(f"harness/{name}" for name in ("plan", "protocol", "telemetry", "trace"))},
    "harness/measure": TORCH,
    "harness/judge": {"harness/bench", "harness/plan", "harness/trace", "reference", "reports", *TORCH},
    "harness/worker": {"reference", "reports", *TORCH}
    | {f"harness/{name}" for name in ("plan", "protocol", "comm", "parallel", "faults", "trace", "measure")},
    "harness/launch": {"harness/bench", "harness/telemetry", "harness/plan", "harness/protocol", "reports"},
    "harness/python": set(),
    "harness/cli": {"harness/telemetry", "harness/plan", "harness/launch", "reports"},
}
WATCHED = {*ALLOWED, *TORCH, "mpi.h", "nccl.h", "cuda_runtime_api.h", "tests"}


def uses(path):
    headers = re.findall(r'^#include ["<](.+)[">]', path.read_text(), re.MULTILINE)
    return {name for name in WATCHED for header in headers if header == name or header.startswith(f"{name}/")}


def test_every_folder_has_a_rule():
    assert {f"harness/{path.name}" for path in (ROOT / "harness").iterdir() if path.is_dir()} <= set(ALLOWED)


@pytest.mark.parametrize("folder", ALLOWED)
def test_includes_keep_to_the_rule(folder):
    paths = [*(ROOT / folder).rglob("*.?pp"), *(ROOT / folder).rglob("*.cu"), *(ROOT / folder).rglob("*.py")]
    assert paths
    for path in paths:
        assert uses(path) <= ALLOWED[folder] | {folder, "harness/support"}, path


def test_the_judge_has_the_reference_model_in_one_folder_and_knows_no_fault():
    paths = list((ROOT / "harness/judge").rglob("*.?pp"))
    assert {path.parent.name for path in paths if "reference" in uses(path)} == {"model"}
    assert [path.name for path in paths if re.search(r"inject|fault_catalog", path.read_text())] == []


@pytest.mark.parametrize(("program", "absent"), [("isograd", ["libtorch", "libmpi"]), ("isograd-judge", ["libmpi"])])
def test_programs_link_only_what_they_need(program, absent):
    needed = subprocess.check_output(["ldd", BIN / program], text=True)
    assert [library for library in absent if library in needed] == []
