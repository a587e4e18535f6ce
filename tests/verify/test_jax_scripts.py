"""`isograd verify` on JAX scripts."""

import os
import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from driver import JAX_PYTHON, ROOT, check, holds_only_reports, run

pytestmark = pytest.mark.skipif(JAX_PYTHON is None, reason="scripts/test installs JAX")


def verify(folder, line):
    arguments = [JAX_PYTHON if word == "python" else word for word in shlex.split(line)]
    arguments = arguments if "--" in arguments else ["--python", JAX_PYTHON, *arguments]
    options = {"cwd": ROOT / "tests/verify/scripts", "env": {"JAX_NUM_CPU_DEVICES": "4"}}
    return run(folder, *arguments, command="verify", **options)


@pytest.fixture(scope="module")
def started(request, tmp_path_factory):
    """The selected cases, two at a time."""
    items = [item for item in request.session.items if item.path == request.path]
    lines = [item.callspec.params["line"] for item in items if "result" in item.fixturenames]
    pool = ThreadPoolExecutor(min(2, len(os.sched_getaffinity(0))))
    yield {line: pool.submit(verify, tmp_path_factory.mktemp("case"), line) for line in lines}
    pool.shutdown(cancel_futures=True)


@pytest.fixture
def result(started, line):
    print(started[line].result().output)
    return started[line].result()


@pytest.mark.parametrize(
    ("line", "precision", "notices"),
    [
        ("-- python jax_styles.py pmap --bare --accumulate --frozen", "fp32", []),
        ("--at 4 -- python jax_styles.py fsdp --dtype float64", "fp64", []),
        ("-- python jax_styles.py outside --dtype bfloat16", "bf16", []),
        ("-- python jax_styles.py explicit --scan", "fp32", []),
        ("-- python jax_styles.py tp --steps 2", "fp32", ["fewer-steps"]),
        ("--baseline-args '--batch 96' -- python jax_styles.py shard_map --per-device", "fp32", []),
        ("-n 2 jax_styles.py auto --processes", "fp32", []),
        ("-- python jax_flax.py nnx --dropout 0.1 --every 2", "fp32", []),
    ],
)
def test_a_sound_script_passes(result, line, precision, notices):
    [case] = result.cases
    assert (result.status, case["precision"]) == (0, precision)
    assert [finding["code"] for finding in case["findings"]] == notices
    assert {check(case, name)["status"] for name in ("samples", "gradients", "update", "participation")} == {"pass"}
    assert check(case, "traffic")["status"] == "not_run"
    assert holds_only_reports(result.folder)


@pytest.mark.parametrize(
    ("line", "code", "words"),
    [
        ("-n 2 ../../../examples/with_jax.py --mistake", "replicas-differ", "never reduced"),
        ("-- python jax_styles.py shard_map --mistake no-pmean", "replicas-differ", "never reduced"),
        ("-- python jax_styles.py pmap --mistake bias-left-out", "replicas-differ", "(bias)"),
        ("-- python jax_styles.py outside --mistake psum", "gradient-scale", "4 is the d degree"),
        ("-- python jax_styles.py auto --mistake half-mesh", "idle-ranks", "ranks 2 and 3 of 4"),
        ("-- python jax_styles.py auto --mistake batch-not-split", "repeated-samples", "the same 24 samples"),
        ("-- python jax_styles.py fsdp --mistake local-norm", "update-mismatch", "one device's shards alone"),
        ("-- python jax_styles.py auto --mistake lr-by-devices", "update-mismatch", "moves 4 times as far"),
    ],
)
def test_a_mistake_is_named(result, line, code, words):
    first = result.cases[0]["findings"][0]
    assert (result.status, first["code"]) == (1, code)
    assert words in first["message"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("-- python jax_styles.py pmap --per-device", "4 times the batch size"),
        ("-- python jax_styles.py auto --two", "several optimizers"),
        ("-- env JAX_NUM_CPU_DEVICES=1 python jax_styles.py auto", "trains on one device"),
    ],
)
def test_what_cannot_be_compared_gets_no_verdict(result, line, words):
    first = result.cases[0]["findings"][0]
    assert (result.status, first["code"]) == (3, "not-comparable")
    assert words in first["message"]


def test_a_pytorch_script_that_imports_optax_first_is_still_pytorchs(tmp_path):
    script = tmp_path / "both.py"
    script.write_text("import optax\n" + (ROOT / "examples/ddp.py").read_text())
    shutil.copy(ROOT / "examples/toy.py", tmp_path)
    result = verify(tmp_path / "out", f"-n 2 {shlex.quote(str(script))}")
    assert (result.status, result.cases[0]["layout"]) == (0, "ddp=2"), result.output
