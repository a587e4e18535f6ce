"""The rules of docs/architecture.md: what each folder includes, and what is said in one place only."""

import graphlib
import re
import subprocess

import pytest
from driver import BIN, ROOT

TORCH = {"ATen", "c10", "torch"}


def harness(*names):
    return {f"harness/{name}" for name in names}


ALLOWED = {
    "harness/support": set(),
    "harness/plan": set(),
    "harness/spec": harness("plan"),
    "harness/protocol": set(),
    "reports/model": set(),
    "reports/compare": {"reports/model"},
    "reports/formats": {"reports/model", "reports/compare", *harness("spec")},
    "reference": harness("plan", "spec") | TORCH,
    "harness/comm": {"mpi.h", "nccl.h", "cuda_runtime_api.h", *TORCH},
    "harness/kernels": {"reference", "cuda_runtime_api.h", *TORCH},
    "harness/parallel": {"reference", *harness("plan", "comm", "kernels"), *TORCH},
    "harness/faults": harness("parallel") | TORCH,
    "harness/trace": TORCH,
    "harness/telemetry": {"reports/model"},
    "harness/bench": {"reports/model", *harness("plan", "spec", "protocol", "telemetry", "trace")},
    "harness/measure": TORCH,
    "harness/judge": {"reference", "reports/model", *harness("bench", "plan", "protocol", "spec", "trace"), *TORCH},
    "harness/worker": {"reference", "reports/model", "harness/kernels", *TORCH}
    | harness("plan", "spec", "protocol", "comm", "parallel", "faults", "trace", "measure"),
    "harness/cluster": {"reports/model", *harness("plan", "spec", "protocol", "telemetry")},
    "harness/launch": {"reports/model", *harness("cluster", "protocol", "telemetry")},
    "harness/search": {"reports/model", *harness("plan", "spec")},
    "harness/workflow": {"reports/model", "reports/formats"}
    | harness("spec", "cluster", "launch", "judge", "bench", "protocol", "search", "telemetry"),
    "harness/python": set(),
    "harness/cli": {
        "reports/model",
        "reports/compare",
        "reports/formats",
        *harness("plan", "spec", "cluster", "launch", "judge", "bench", "workflow"),
    },
}
WATCHED = {*ALLOWED, *TORCH, "mpi.h", "nccl.h", "cuda_runtime_api.h", "tests"}


SOURCES = {
    str(path.relative_to(ROOT)): path.read_text()
    for folder in ("harness", "reference", "reports")
    for path in (ROOT / folder).rglob("*.?pp")
}


def includes(text):
    return re.findall(r'^#include ["<](.+)[">]', text, re.MULTILINE)


def files_with(pattern):
    """Outside comments."""
    return {name for name, text in SOURCES.items() if re.search(pattern, re.sub(r"(?m)(^| )//.*", "", text))}


def uses(path):
    headers = includes(path.read_text())
    return {name for name in WATCHED for header in headers if header == name or header.startswith(f"{name}/")}


def test_every_folder_has_a_rule():
    assert {f"harness/{path.name}" for path in (ROOT / "harness").iterdir() if path.is_dir()} <= set(ALLOWED)


@pytest.mark.parametrize("folder", ALLOWED)
def test_includes_keep_to_the_rule(folder):
    paths = [*(ROOT / folder).rglob("*.?pp"), *(ROOT / folder).rglob("*.cu"), *(ROOT / folder).rglob("*.py")]
    assert paths
    for path in paths:
        assert uses(path) <= ALLOWED[folder] | {folder, "harness/support"}, path


def test_no_folders_or_headers_include_each_other_in_a_circle():
    for graph in (ALLOWED, {name: includes(text) for name, text in SOURCES.items()}):
        assert set(graphlib.TopologicalSorter(graph).static_order()) >= set(graph)


def test_only_the_engine_table_names_an_engine():
    names = re.findall(r'\.name = "(\w+)"', SOURCES["harness/spec/engines.cpp"])
    assert len(names) > 1
    # A library's version may be kept under the same name.
    quoted = rf'(?<!versions\.at\()"({"|".join(names)})"|({"|".join(names)}) engine|--engine ({"|".join(names)})'
    assert files_with(quoted) == {"harness/spec/engines.cpp"}


def test_only_the_plan_lists_the_axes():
    one = r"(Axis::\w+|layout_?\.(pp|tp|replicate|shard)\b)"
    lists = files_with(rf'{one}(, | \* )(\w+\.)?{one}|"(pp|tp|dp_replicate|dp_shard)"')
    assert "harness/plan/axes.cpp" in lists
    # hsdp=RxS is one key for two degrees.
    assert {name for name in lists if not name.startswith("harness/plan/")} == {"harness/spec/layout_string.cpp"}


def test_only_the_catalogue_spells_a_findings_code():
    codes = set(re.findall(r'FINDING\(\w+, "(.+?)"', (ROOT / "reports/model/findings.def").read_text()))
    of_python = re.findall(r'[A-Z] = "(.+)"', (ROOT / "harness/python/isograd/trace/findings.py").read_text())
    assert set() < set(of_python) < codes
    # These are also plain words: a status, and a table's cell.
    spelled = f'"({"|".join(codes - {"unsupported", "slower"})})"'
    # Two faults have the names of their findings.
    assert files_with(f'(?!"clip-before-unscale"|"slow-link"){spelled}') == set()
    assert [path.name for path in (ROOT / "reports").rglob("*.js") if re.search(spelled, path.read_text())] == []


def test_no_code_looks_into_a_findings_text():
    assert files_with(r"\b(message|details|what\(\))\)?\.(find|starts_with|ends_with)") == set()


def test_the_judge_has_the_reference_model_in_one_folder_and_knows_no_fault():
    paths = list((ROOT / "harness/judge").rglob("*.?pp"))
    assert {path.parent.name for path in paths if "reference" in uses(path)} == {"model"}
    assert [path.name for path in paths if re.search(r"inject|fault_catalog", path.read_text())] == []


@pytest.mark.parametrize(("program", "absent"), [("isograd", ["libtorch", "libmpi"]), ("isograd-judge", ["libmpi"])])
def test_programs_link_only_what_they_need(program, absent):
    needed = subprocess.check_output(["ldd", BIN / program], text=True)
    assert [library for library in absent if library in needed] == []
