"""The judge takes over the routers' choices, the skips and fp8's operands, so each has a check that can fail."""

import json
import shutil
import subprocess

import pytest
import torch
from driver import BIN, check, run_cases
from safetensors.torch import load_file, save_file

SMALL = {"layers": 2, "batch": 4, "seq_len": 16, "steps": 2, "timed_steps": 0}
CASES = {
    "experts": {"model": "moe-tiny", "layout": "tp=2", "precision": "bf16", "timed_steps": 1},
    "unbalanced": {"model": "moe-tiny", "layout": "tp=2", "precision": "bf16", "balance": 0},
    "fp16": {"layout": "fsdp=2", "precision": "fp16", "steps": 3},
    "fp8": {"layout": "fsdp=2", "precision": "fp8"},
    "overflows": {"layout": "ddp=2", "precision": "fp16", "loss_scale": 1 << 20, "overflow_step": -1, "steps": 7},
    "always overflows": {"layout": "ddp=2", "precision": "fp16", "loss_scale": 1 << 30},
    "underflows": {
        "layout": "ddp=2",
        "precision": "fp16",
        "loss_scale": 1,
        "batch": 256,
        "seq_len": 64,
        "steps": 1,
        "layers": 1,
        "model": "mlp-tiny",
        "ffn": 8,
        "vocab": 2000,
        "hidden": 16,
    },
    "local balance": {"model": "moe-tiny", "layout": "ddp=2", "inject": "balance-per-rank"},
    "wrong scale in fp8": {"layout": "ddp=2", "precision": "fp8", "inject": "sum-not-mean"},
}
LAYER, SITE = "experts/layers.1.moe", "layers.1.mlp.out"


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    cases = [SMALL | case for case in CASES.values()]
    result = run_cases(tmp_path_factory.mktemp("traces"), cases, "--keep-traces", "--device", "cpu")
    return {
        name: case | {"folder": result.folder / case["folder"]} for name, case in zip(CASES, result.cases, strict=True)
    }


def judged(trace):
    return json.loads(subprocess.run([BIN / "isograd-judge", trace], capture_output=True).stdout)


def choices(key, change, ranks=(0, 1)):
    def alter(trace):
        for path in (trace / f"step-0/choices-{rank}.safetensors" for rank in ranks):
            tensors = {name: values.clone() for name, values in load_file(path).items()}
            save_file(tensors | {key: change(tensors[key])}, path)

    return alter


def manifests(steps, **keys):
    def alter(trace):
        for path in (trace / f"step-{step}/rank-{rank}.json" for step in steps for rank in (0, 1)):
            content = json.loads(path.read_text())
            path.write_text(json.dumps(content | {"scaling": content["scaling"] | keys}))

    return alter


def no_overflow_asked(trace):
    header = json.loads((trace / "trace.json").read_text())
    header["case"]["overflow_step"] = -1
    (trace / "trace.json").write_text(json.dumps(header))


def last_token(change):
    """Its target does not count, so the loss stays the same."""
    return lambda experts: torch.cat([experts[:-1], change(experts[-1:])])


def next_code(values):
    codes = values.view(torch.uint8).clone()
    codes[0, 0] ^= 1
    return codes.view(values.dtype)


def unchosen(experts):
    return torch.tensor([[expert for expert in range(8) if expert not in experts][:2]])


ALTERATIONS = [
    ("unbalanced", choices(LAYER, last_token(unchosen)), "routing-mismatch", "1 of 64 tokens in layers.1.moe"),
    ("experts", choices(LAYER, last_token(unchosen), [1]), "routing-mismatch", "choose different experts"),
    ("experts", choices(LAYER, last_token(torch.zeros_like)), "incomplete-trace", "an expert twice"),
    ("experts", choices("counts/layers.1.moe", lambda counts: counts.roll(1), [1]), "local-balance", "on rank 1"),
    ("experts", choices("tokens", lambda tokens: tokens + 1), "incomplete-trace", "not all in the batch"),
    ("experts", lambda trace: shutil.rmtree(trace / "timed/step-1"), "incomplete-trace", "in the timed pass"),
    ("fp16", manifests([2], scale=1024), "loss-scale", "make it 512"),
    ("fp16", manifests([0], skipped=True), "loss-scale", "all its gradients are finite"),
    ("fp16", manifests([1], skipped=False), "loss-scale", "is taken"),
    ("fp16", no_overflow_asked, "non-finite", "takes that for an overflow"),
    ("fp8", choices(f"scales/input/{SITE}", lambda scales: scales * 1.08), "fp8-mismatch", f"the input of {SITE}"),
    ("fp8", choices(f"scales/gradient/{SITE}", lambda scales: scales / 1.2), "fp8-mismatch", "gradient of the output"),
    ("fp8", choices(f"tokens/input/{SITE}", lambda tokens: tokens % 32, [1]), "fp8-mismatch", "missing"),
    ("fp8", choices(f"values/weight/{SITE}.weight", next_code, [1]), "fp8-mismatch", "rank 1 multiplies"),
    ("fp8", choices(f"scales/weight/{SITE}.weight", lambda scale: scale * 1.0001), "fp8-mismatch", "ranks 0 and 1"),
]


@pytest.mark.parametrize(("name", "alter", "code", "words"), ALTERATIONS)
def test_a_wrong_choice_is_rejected(traced, tmp_path, name, alter, code, words):
    assert traced[name]["status"] == "pass"
    alter(trace := shutil.copytree(traced[name]["folder"], tmp_path / "trace"))
    verdict = judged(trace)
    assert (verdict["status"], verdict["findings"][0]["code"]) == ("fail", code)
    assert words in verdict["findings"][0]["message"]


def test_the_gradients_show_a_local_balance_in_a_trace_without_counts(traced, tmp_path):
    trace = shutil.copytree(traced["local balance"]["folder"], tmp_path / "trace")
    for path in trace.glob("step-*/choices-*"):
        save_file({key: values.clone() for key, values in load_file(path).items() if "counts/" not in key}, path)
    assert "each of 2 ranks counts only its own tokens" in judged(trace)["findings"][0]["message"]


def test_the_report_has_each_experts_load_and_drops_no_token(traced):
    layers = traced["experts"]["experts"]
    assert [(layer["layer"], len(layer["tokens"]), sum(layer["tokens"])) for layer in layers] == [
        (f"layers.{layer}.moe", 8, 2 * 64) for layer in (0, 1)
    ]


def test_steps_that_overflow_by_themselves_are_skipped_and_the_rest_judged(traced):
    case = traced["overflows"]
    assert (case["status"], check(case, "scaling")["status"]) == ("pass", "pass")
    assert 0 < len(case["gradients"][0]["relative_error"]) < 7


@pytest.mark.parametrize(
    ("name", "words"), [("always overflows", "lower loss_scale"), ("underflows", "larger loss_scale")]
)
def test_a_loss_scale_that_leaves_no_gradient_has_no_verdict(traced, name, words):
    assert (traced[name]["status"], words in traced[name]["findings"][0]["message"]) == ("unsupported", True)


def test_wrong_operands_do_not_hide_their_cause(traced):
    assert traced["wrong scale in fp8"]["findings"][0]["code"] == "gradient-scale"
