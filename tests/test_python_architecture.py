"""Each Python package imports only what docs/architecture.md allows it."""

import ast
import graphlib
import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

SOURCE = Path(__file__).resolve().parent.parent / "harness/python"
TREES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_text())
    for path in (SOURCE / "isograd").rglob("*.py")
}
ADAPTERS = "isograd.record.adapters"
# Beside the standard library and its own modules.
ALLOWED = {
    "isograd": {"torch", "isograd.record"},
    "isograd.trace": set(),
    "isograd.runtime": {"isograd.trace"},
    "isograd.pytorch": {"torch", "isograd.trace"},
    "isograd.jax": {"jax", "jaxlib", "numpy", "isograd.trace", "isograd.runtime"},
    "isograd.engines": {"isograd.trace", "isograd.runtime"},
    "isograd.engines.pytorch": {"torch", "isograd.trace", "isograd.runtime", "isograd.pytorch", "isograd.engines"},
    "isograd.engines.jax": {
        "jax",
        "numpy",
        "optax",
        "isograd.trace",
        "isograd.runtime",
        "isograd.jax",
        "isograd.engines",
    },
    "isograd.reproducer": {"isograd.trace", "isograd.runtime"},
    "isograd.record_jax": {"jax", "numpy", "isograd.trace", "isograd.runtime", "isograd.jax"},
    "isograd.record": {"torch", "isograd", "isograd.trace", "isograd.runtime", "isograd.pytorch", ADAPTERS},
    "isograd.audit": {
        "torch",
        "isograd",
        "isograd.trace",
        "isograd.runtime",
        "isograd.pytorch",
        "isograd.record",
        ADAPTERS,
    },
    ADAPTERS: {"torch", "isograd.trace", "isograd.runtime", "isograd.pytorch", "isograd.record"},
}
FRAMEWORKS = re.compile(
    r"deepspeed|fairscale|megatron|torchtitan|fsdp|ddp|DataParallel|ZeroRedundancy|pipelining|checkpoint|GradScaler|\bamp\b|\bcompile\b"
    r"|_orig_mod|_st_info|ds_shape|found_inf|_take_model_step",
    re.IGNORECASE,
)


def package_of(module):
    if module not in TREES:
        return module.partition(".")[0]
    return module if (SOURCE / module.replace(".", "/")).is_dir() else module.rpartition(".")[0]


def imports(module):
    """All of them: those inside functions and those only for types too."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in TREES else node.module


def strings(module):
    return {
        node.value for node in ast.walk(TREES[module]) if isinstance(node, ast.Constant) and isinstance(node.value, str)
    }


def frameworks_named_in(module):
    """In its code. Comments and sentences may name one."""
    nodes = ast.walk(TREES[module])
    names = {getattr(node, field, None) for node in nodes for field in ("id", "attr", "name", "arg", "module")}
    words = {text for text in strings(module) if " " not in text}
    return {word for word in names | words if word and FRAMEWORKS.search(word)}


def test_every_package_has_a_rule():
    assert set(map(package_of, TREES)) == set(ALLOWED)


@pytest.mark.parametrize("package", ALLOWED)
def test_imports_keep_to_the_rule(package):
    used = {package_of(name) for module in TREES if package_of(module) == package for name in imports(module)}
    assert used - sys.stdlib_module_names <= ALLOWED[package] | {package}


def test_no_imports_form_a_circle():
    graph = {module: set(imports(module)) & TREES.keys() for module in TREES}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("isograd.trace.files") < order.index("isograd.record.process")


def test_the_trace_the_runtime_and_the_public_calls_need_only_the_standard_library():
    modules = [module for module in TREES if package_of(module) in ("isograd", "isograd.trace", "isograd.runtime")]
    program = f"import {', '.join(modules)}, sys; isograd.gradients(); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-B", "-S", "-c", program], cwd=SOURCE, text=True) == "False\n"


def test_the_recorder_names_frameworks_only_in_adapters():
    core = [module for module in TREES if package_of(module) == "isograd.record"]
    assert {module: named for module in core if (named := frameworks_named_in(module))} == {}
    assert "FSDPModule" in frameworks_named_in(f"{ADAPTERS}.fsdp")


def test_each_adapter_is_in_the_list_and_is_reached_only_through_it():
    adapters = {module for module in TREES if package_of(module) == ADAPTERS} - {ADAPTERS}
    assert set(imports(ADAPTERS)) == adapters
    assert {module for module in TREES if adapters & set(imports(module))} == {ADAPTERS}
    [listed] = (node.value.elts for node in TREES[ADAPTERS].body if isinstance(node, ast.Assign))
    assert len({name.id for name in listed}) == len(adapters)


def test_no_finding_is_a_string_outside_the_catalogue(monkeypatch):
    monkeypatch.syspath_prepend(SOURCE)
    own = {code.value for code in importlib.import_module("isograd.trace.findings").Code}
    documented = set(re.findall(r"^\| `([a-z-]+)` \|", (SOURCE / "../../docs/findings.md").read_text(), re.MULTILINE))
    assert own <= documented
    # A case's ending has a JSON key of this name.
    documented.remove("unsupported")
    others = TREES.keys() - {"isograd.trace.findings"}
    assert {module: codes for module in others if (codes := strings(module) & documented)} == {}
