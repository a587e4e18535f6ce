"""Every check can fail: each has an altered fp32 trace that it is the first to reject."""

import functools
import json
import shutil
import subprocess
import zlib

import numpy as np
import pytest
from driver import BIN, check, findings, run, run_cases
from safetensors.numpy import load_file, save_file

MATRIX = "layers.1.mlp.up.weight"
NORM = "layers.2.attn.norm.weight"
RANKS = range(4)


class Trace:
    """A trace of hsdp=2x2. Ranks 0 and 1 hold the shards, and ranks 2 and 3 their copies."""

    def __init__(self, folder):
        self.folder = folder

    def edit(self, path, change):
        content = json.loads((self.folder / path).read_text())
        change(content)
        (self.folder / path).write_text(json.dumps(content))

    def manifests(self, steps, ranks, change):
        for step in steps:
            for rank in ranks:
                self.edit(f"step-{step}/rank-{rank}.json", change)

    def timed(self, ranks, change):
        for rank in ranks:
            self.edit(f"timed/rank-{rank}.json", lambda content: [change(step) for step in content["steps"]])

    def values(self, step, key, change, ranks=(0, 1), copies=True):
        """Changes the matching pieces in place, and with `copies` keeps their copies equal to them."""
        changed = {}
        for rank in [*ranks, *(rank + 2 for rank in ranks if copies)]:
            path = self.folder / f"step-{step}/rank-{rank}.safetensors"
            tensors = load_file(path) if path.exists() else {}
            for name in [name for name in tensors if name.startswith(key)]:
                change(tensors[name])
                changed[rank % 2, name] = zlib.crc32(tensors[name].tobytes())
            save_file(tensors, path)

            def redigest(manifest):
                for piece in manifest["pieces"]:
                    if piece["crc32"] is not None:
                        place = manifest["rank"] % 2, f"{piece['kind']}/{piece['name']}"
                        piece["crc32"] = changed.get(place, piece["crc32"])

            self.manifests([step], [rank], redigest)
        assert changed

    def drop(self, step, ranks, name):
        def change(manifest):
            manifest["pieces"] = [piece for piece in manifest["pieces"] if piece["name"] != name]

        self.manifests([step], ranks, change)

    def judge(self):
        done = subprocess.run([BIN / "isograd-judge", self.folder], capture_output=True, text=True)
        verdict = json.loads(done.stdout)
        assert done.returncode == {"pass": 0, "fail": 1, "error": 3, "unsupported": 3}[verdict["status"]]
        return verdict


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    case = {"layout": "hsdp=2x2", "precision": "fp32", "seq_len": 8, "gate_balance": True}
    result = run_cases(tmp_path_factory.mktemp("trace"), [case], "--keep-traces", "--device", "cpu")
    trace = Trace(result.folder / result.cases[0]["folder"])
    # So that a noisy machine cannot make a straggler.
    trace.timed(
        RANKS, lambda step: step.update(timing={"step_seconds": 0.02, "wait_seconds": 0.01, "cpu_seconds": 0.01})
    )
    return trace.folder


@pytest.fixture
def trace(original, tmp_path):
    return Trace(shutil.copytree(original, tmp_path / "trace"))


def times(factor):
    return lambda values: np.multiply(values, factor, out=values)


def element(change):
    return lambda values: values.put(5, change(values[5]))


def next_float(value):
    return np.nextafter(value, np.float32(np.inf))


def scale(*path, by):
    def change(content):
        for key in path[:-1]:
            content = content[key]
        content[path[-1]] *= by

    return change


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


def grow(manifest):
    manifest["memory"]["live_bytes"] += 4 * manifest["step"]


def wrong_digest(manifest):
    next(piece for piece in manifest["pieces"] if piece["kind"] == "gradient" and piece["crc32"])["crc32"] ^= 1


def no_gradient(manifest):
    manifest["pieces"] = [piece for piece in manifest["pieces"] if (piece["kind"], piece["name"]) != ("gradient", NORM)]


def outside(manifest):
    manifest["pieces"][0]["offset"][0] = 10**6


ALTERATIONS = {
    "a missing shard": ("coverage", "incomplete-trace", lambda t: t.drop(1, [1, 3], "embed.weight")),
    "a missing tensor": ("coverage", "incomplete-trace", lambda t: t.drop(0, RANKS, NORM)),
    "a missing copy": ("coverage", "incomplete-trace", lambda t: t.drop(2, [3], "embed.weight")),
    "a copy that is never there": (
        "coverage",
        "incomplete-trace",
        lambda t: [t.drop(s, [2, 3], NORM) for s in range(4)],
    ),
    "a rank that never gives one gradient": (
        "coverage",
        "incomplete-trace",
        lambda t: t.manifests(range(3), [2, 3], no_gradient),
    ),
    "a rank too many": (
        "coverage",
        "incomplete-trace",
        lambda t: shutil.copy(t.folder / "step-1/rank-3.json", t.folder / "step-1/rank-4.json"),
    ),
    "a step too many": (
        "coverage",
        "incomplete-trace",
        lambda t: shutil.copytree(t.folder / "step-3", t.folder / "step-4"),
    ),
    "a manifest nested too deeply": (
        "coverage",
        "incomplete-trace",
        lambda t: (t.folder / "step-0/rank-0.json").write_text('{"script":' + "[" * 10**5 + "]" * 10**5 + "}"),
    ),
    "a missing step": ("coverage", "incomplete-trace", lambda t: shutil.rmtree(t.folder / "step-1")),
    "missing last parameters": ("coverage", "incomplete-trace", lambda t: shutil.rmtree(t.folder / "step-3")),
    "a missing rank": ("coverage", "incomplete-trace", lambda t: (t.folder / "step-2/rank-3.json").unlink()),
    "a missing timed pass": ("coverage", "incomplete-trace", lambda t: shutil.rmtree(t.folder / "timed")),
    "a cut file": ("coverage", "incomplete-trace", lambda t: truncate(t.folder / "step-1/rank-0.safetensors")),
    "a cut manifest": ("coverage", "incomplete-trace", lambda t: truncate(t.folder / "step-1/rank-0.json")),
    "a piece out of bounds": ("coverage", "incomplete-trace", lambda t: t.manifests([0], [0], outside)),
    "a first weight one bit off": (
        "init",
        "init-mismatch",
        lambda t: t.values(0, f"parameter/{MATRIX}", element(next_float)),
    ),
    "a loss times 1.0001": ("loss", "forward-mismatch", lambda t: t.manifests([1], [2], scale("loss_sum", by=1.0001))),
    "a NaN loss": ("loss", "non-finite", lambda t: t.manifests([0], [1], lambda m: m.update(loss_sum=None))),
    "a wrong token count": ("loss", "loss-weighting", lambda t: t.manifests([0], [1], scale("loss_tokens", by=2))),
    "rows that nobody read": (
        "loss",
        "partial-batch",
        lambda t: t.manifests([2], [1], lambda m: m.update(rows=[[0, 4]])),
    ),
    "a gradient's copy one bit off": (
        "replicas",
        "replicas-differ",
        lambda t: t.values(1, f"gradient/{NORM}", element(next_float), [2], copies=False),
    ),
    "a parameter's copy one bit off": (
        "replicas",
        "replicas-differ",
        lambda t: t.values(3, f"parameter/{NORM}", element(next_float), [2], copies=False),
    ),
    "a copy's digest": ("replicas", "replicas-differ", lambda t: t.manifests([0], [3], wrong_digest)),
    "one tensor times 1.001": (
        "gradients",
        "gradient-scale",
        lambda t: t.values(1, f"gradient/{MATRIX}", times(1.001)),
    ),
    "all tensors times 1.000004": ("gradients", "gradient-scale", lambda t: t.values(0, "gradient/", times(1.000004))),
    "one element changed": (
        "gradients",
        "gradient-mismatch",
        lambda t: t.values(2, f"gradient/{MATRIX}", element(lambda x: x + 1e-5), [1]),
    ),
    "a zeroed gradient": ("gradients", "gradient-mismatch", lambda t: t.values(0, f"gradient/{NORM}", times(0))),
    "a NaN": ("gradients", "non-finite", lambda t: t.values(1, f"gradient/{MATRIX}", element(lambda _: np.nan), [1])),
    "a norm times 1.00001": (
        "grad_norm",
        "clip-norm",
        lambda t: t.manifests([1], [3], scale("clipping", "norm", by=1.00001)),
    ),
    "a NaN norm": (
        "grad_norm",
        "clip-norm",
        lambda t: t.manifests([0], [2], lambda m: m["clipping"].update(norm=None)),
    ),
    "a last weight changed": (
        "update",
        "update-mismatch",
        lambda t: t.values(3, f"parameter/{MATRIX}", element(lambda x: x + 1e-6)),
    ),
    "a NaN weight": (
        "update",
        "update-mismatch",
        lambda t: t.values(2, f"parameter/{NORM}", element(lambda _: np.nan)),
    ),
    "other losses when timed": ("curve", "curve-diverges", lambda t: t.timed([0], scale("loss_sum", by=1.001))),
    "an idle rank": ("participation", "idle-ranks", lambda t: t.manifests([2], [2], lambda m: m.update(tokens=0))),
    "ranks on one GPU": (
        "participation",
        "shared-device",
        lambda t: t.manifests([0], [1, 2], lambda m: m.update(device_uuid="GPU-1")),
    ),
    "a slow rank": (
        "balance",
        "straggler",
        lambda t: t.timed([1], lambda m: m["timing"].update(step_seconds=0.04, cpu_seconds=0.03)),
    ),
    "four bytes leaked a step": ("memory", "memory-growth", lambda t: t.manifests(range(3), [3], grow)),
    "a doubled gather": (
        "traffic",
        "excess-traffic",
        lambda t: t.manifests([1], [0], scale("traffic", "payloads", "dp_shard/all_gather", by=2)),
    ),
    "a lost reduction": (
        "traffic",
        "missing-traffic",
        lambda t: t.timed([2], scale("traffic", "payloads", "dp_replicate/all_reduce", by=0)),
    ),
}


def failures(verdict):
    return [c["name"] for c in verdict["checks"] if c["status"] == "fail"]


@pytest.fixture(scope="module")
def verdicts(original, tmp_path_factory):
    """From one judge, which takes longer to start than to judge a trace."""
    folder = tmp_path_factory.mktemp("altered")
    for name, (_, _, alter) in ALTERATIONS.items():
        alter(Trace(shutil.copytree(original, folder / name)))
    return {case["id"]: case for case in run(folder / "out", *ALTERATIONS, command="check", cwd=folder).cases}


@pytest.mark.parametrize("name", ALTERATIONS)
def test_one_check_rejects_the_alteration(verdicts, name):
    check, code, _ = ALTERATIONS[name]
    verdict = verdicts[name]
    assert verdict["status"] == "fail"
    assert failures(verdict) == [check]
    assert [finding["code"] for finding in verdict["findings"]] == [code]


def test_baseline_rejects_a_trace_that_is_judged_on_a_coarse_device(trace, monkeypatch):
    """This check is of the rerun, which no edit of a sound trace can spoil: what is altered is the device."""
    monkeypatch.setenv("LD_PRELOAD", str(BIN.parent / "lib/libisograd-coarse-matmul.so"))
    assert failures(trace.judge()) == ["baseline"]


def test_every_check_has_an_alteration_and_passes_without_one(trace):
    trace.values(1, "gradient/", times(1))
    verdict = trace.judge()
    assert {c["name"]: c["status"] for c in verdict["checks"]} == dict.fromkeys(
        {"baseline", *(check for check, _, _ in ALTERATIONS.values())}, "pass"
    )


def test_a_straggler_is_only_a_warning_unless_gated(trace):
    ALTERATIONS["a slow rank"][2](trace)
    trace.edit("trace.json", lambda header: header["case"].update(gate_balance=False))
    verdict = trace.judge()
    assert verdict["status"] == "pass"
    assert [(f["code"], f["ranks"], f["warning"]) for f in verdict["findings"]] == [("straggler", [1], True)]


def test_a_check_without_its_input_is_not_run(trace):
    def strip(manifest):
        for key in ("clipping", "timing", "memory", "traffic"):
            del manifest[key]

    trace.manifests(range(3), RANKS, strip)
    trace.edit("trace.json", lambda header: header["case"].update(timed_steps=0))
    verdict = trace.judge()
    assert verdict["status"] == "pass"
    assert [c["name"] for c in verdict["checks"] if c["status"] == "not_run"] == [
        "grad_norm",
        "balance",
        "memory",
        "traffic",
    ]


def test_an_unknown_version_gets_no_verdict(trace):
    trace.edit("trace.json", lambda header: header.update(version=99))
    assert trace.judge()["status"] == "error"


def test_the_safetensors_package_reads_every_piece(original):
    paths = sorted(original.glob("step-*/rank-*.safetensors"))
    assert len(paths) >= 12
    for path in paths:
        pieces = json.loads(path.with_suffix(".json").read_text())["pieces"]
        listed = {f"{p['kind']}/{p['name']}": (p["range"][1] - p["range"][0],) for p in pieces if p["crc32"] is None}
        assert {name: values.shape for name, values in load_file(path).items()} == listed


def test_a_workload_that_rounding_overwhelms_is_neither_passed_nor_blamed(tmp_path):
    narrow = {"layers": 32, "hidden": 8, "heads": 2, "kv_heads": 1, "ffn": 53, "vocab": 64, "batch": 4, "seq_len": 8}
    cases = [{**narrow, "matrix": {"precision": ["bf16", "fp32"], "seed": [2, 4, 6, 7, 8]}}]
    result = run_cases(tmp_path, cases, "--device", "cpu")
    assert {(case["precision"], case["status"]) for case in result.cases} - {("bf16", "pass")} == {
        ("bf16", "unsupported"),
        ("fp32", "pass"),
    }
    assert {f["code"] for case in result.cases for f in case["findings"]} == {"ill-conditioned"}


def test_a_baseline_that_is_exact_by_luck_raises_no_alarm(tmp_path):
    narrow = {"layers": 10, "hidden": 8, "heads": 1, "kv_heads": 1, "ffn": 22, "vocab": 195, "tied": True}
    data = {"batch": 40, "seq_len": 4, "seed": 797416638, "dropout": 0.4, "freeze": ["embed.*"]}
    result = run_cases(tmp_path, [{"layout": "pp=7,microbatches=13,accumulate=3", **narrow, **data}], "--device", "cpu")
    assert result.status == 0, result.output


def test_further_baselines_do_not_excuse_a_narrow_miss(trace):
    trace.values(0, f"gradient/{MATRIX}", times(1 + 1.2e-5))
    failed = next(c for c in trace.judge()["checks"] if c["status"] == "fail")
    assert (failed["name"], failed["tensor"]) == ("gradients", MATRIX)
    assert failed["tolerance_used"] < 4


@pytest.fixture(scope="module")
def bf16_verdict(tmp_path_factory):
    """Judges a bf16 trace in which one element of a gradient uses a given share of its tolerance."""
    folder = tmp_path_factory.mktemp("bf16")
    narrow = {"layout": "hsdp=2x2", "precision": "bf16", "hidden": 16, "heads": 2, "kv_heads": 1, "steps": 1}
    result = run_cases(folder, [{**narrow, "timed_steps": 0}], "--keep-traces", "--device", "cpu")
    assert result.status == 0, result.output

    @functools.cache
    def verdict_with(name, value):
        trace = Trace(shutil.copytree(result.folder / result.cases[0]["folder"], folder / f"{name}={value}"))
        trace.values(0, f"gradient/{name}", element(lambda _: value), ranks=[0])
        return trace.judge()

    def verdict_at(name, share):
        # The share that is used is a straight line in that element.
        one, two = (check(verdict_with(name, value), "gradients")["tolerance_used"] for value in (1, 2))
        return verdict_with(name, 1 + (share - one) / (two - one))

    return verdict_at


def test_in_bf16_further_baselines_never_turn_a_miss_into_a_pass(bf16_verdict):
    assert check(bf16_verdict(MATRIX, 0.98), "gradients")["status"] == "pass"
    assert check(bf16_verdict(MATRIX, 1.02), "gradients")["status"] != "pass"


def test_in_bf16_a_miss_that_a_lucky_baseline_explains_gets_no_verdict(bf16_verdict):
    # Which baselines are lucky depends on the CPU's kernels, but each is the farthest of five only one time in five.
    names = [MATRIX, *(f"layers.{layer}.{part}.weight" for layer in range(4) for part in ("attn.q", "mlp.gate"))]
    verdicts = (bf16_verdict(name, 1.02) for name in names)
    explained = next((verdict for verdict in verdicts if verdict["status"] != "fail"), None)
    assert explained, "further baselines explained no miss"
    assert (explained["status"], list(findings(explained))) == ("unsupported", ["ill-conditioned"])
    assert "own rounding error varies by as much" in findings(explained)["ill-conditioned"]["message"]


def test_in_bf16_a_sound_case_that_may_miss_by_luck_is_not_blamed(tmp_path):
    narrow = {"model": "gpt2-tiny", "hidden": 10, "heads": 5, "ffn": 118, "vocab": 119, "tied": False}
    case = {"layout": "tp=5", "precision": "bf16", "batch": 13, "seq_len": 2, "seed": 2092804019, **narrow}
    (done,) = run_cases(tmp_path, [case], "--device", "cpu").cases
    # Another CPU's kernels may round so that there is no miss.
    assert (done["status"], list(findings(done))) in [("unsupported", ["ill-conditioned"]), ("pass", [])]


def test_a_gradient_that_is_truly_zero_may_be_rounding(tmp_path):
    tiny = {"model": "gpt2-tiny", "layers": 1, "hidden": 16, "heads": 1, "ffn": 8, "vocab": 157, "freeze": ["embed.*"]}
    case = {"layout": "single", "precision": "fp64", "batch": 2, "seq_len": 2, "seed": 1855289240, **tiny}
    result = run_cases(tmp_path, [case], "--device", "cpu")
    assert result.status == 0, result.output
