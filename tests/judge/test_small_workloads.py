"""Workloads so small that one baseline is no fair sample of rounding. Each was a false alarm among random cases."""

import pytest
from driver import run_cases

FEW_TOKENS = {
    "precision": "fp16",
    "batch": 1,
    "seq_len": 4,
    "layers": 1,
    "clip_norm": 100,
    "loss_scale": 65536,
    "steps": 5,
}
# Only a document's first token has a target, and it attends to itself alone.
ONE_KEY = {"packing": True, "seq_len": 5, "batch": 4, "layers": 2, "hidden": 48, "kv_heads": 8, "steps": 2}
CASES = {
    "operand": ONE_KEY | {"precision": "fp8"},
    "queries": ONE_KEY | {"model": "moe-tiny", "seq_len": 3, "batch": 8, "hidden": 8, "heads": 1, "kv_heads": 1},
    "loss": FEW_TOKENS
    | {"model": "moe-tiny", "layout": "tp=2,sp=on", "hidden": 16, "ffn": 124, "experts": 2, "shared_ffn": 46}
    | {"vocab": 98, "tied": True, "freeze": ["embed.*"], "seed": 1171407559},
    "curve": FEW_TOKENS
    | {"model": "mlp-tiny", "hidden": 90, "ffn": 141, "vocab": 173, "overflow_step": 0, "dropout": 0.1}
    | {"seed": 1328695662},
    "alike": {"model": "moe-tiny", "layout": "accumulate=9", "precision": "bf16", "batch": 10, "seq_len": 30}
    | {"hidden": 8, "heads": 4, "kv_heads": 2, "ffn": 74, "experts": 3, "top_k": 3, "shared_ffn": 0, "vocab": 2}
    | {"seed": 1647633845},
    "magnified": {"model": "gpt2-tiny", "precision": "fp64", "optimizer": "muon", "packing": True, "seed": 407268515}
    | {"batch": 3, "seq_len": 2, "hidden": 16, "heads": 2, "kv_heads": 2, "ffn": 150, "vocab": 279, "clip_norm": 0},
    "sensitive": {"model": "moe-tiny", "layout": "pp=2,cp=3,schedule=gpipe,microbatches=2,accumulate=2", "batch": 14}
    | {"precision": "bf16", "seq_len": 12, "layers": 3, "hidden": 8, "heads": 4, "kv_heads": 2, "ffn": 14, "vocab": 229}
    | {"experts": 6, "top_k": 3, "shared_ffn": 0, "idle_experts": False, "dropout": 0.4, "freeze": ["*.norm.*"]}
    | {"seed": 1587649791},
    "five": {"model": "moe-tiny", "batch": 27, "seq_len": 13, "layers": 2, "hidden": 8, "heads": 2, "kv_heads": 2}
    | {"ffn": 160, "experts": 7, "shared_ffn": 23, "balance": 0.5, "idle_experts": False, "vocab": 204, "tied": True}
    | {"optimizer": "muon", "seed": 692658856, "dropout": 0.4, "freeze": ["*.norm.*"], "steps": 1},
    "wrong loss": FEW_TOKENS | {"model": "mlp-tiny", "layout": "tp=2", "inject": "bias-per-rank"},
    "wrong queries": {"layout": "cp=2", "seq_len": 4, "batch": 4, "layers": 1, "inject": "ring-stale-kv"},
}


@pytest.fixture(scope="module")
def verdicts(tmp_path_factory):
    result = run_cases(tmp_path_factory.mktemp("small"), [case | {"timed_steps": 0} for case in CASES.values()])
    causes = ([finding["code"] for finding in case["findings"] if not finding["warning"]] for case in result.cases)
    return dict(zip(CASES, causes, strict=True))


@pytest.mark.parametrize("name", ["operand", "queries"])
def test_terms_that_cancel_are_no_false_alarm(verdicts, name):
    assert verdicts[name] == []


@pytest.mark.parametrize("name", ["loss", "curve", "alike", "magnified", "sensitive"])
def test_a_lucky_baseline_is_no_false_alarm(verdicts, name):
    # Whether the first baseline is lucky depends on the CPU's kernels.
    assert verdicts[name] in ([], ["ill-conditioned"])


def test_five_lucky_baselines_are_no_false_alarm_in_fp32(verdicts):
    assert verdicts["five"] == []


def test_their_faults_are_still_named(verdicts):
    assert (verdicts["wrong loss"], verdicts["wrong queries"]) == (["forward-mismatch"], ["attention-gradient"])
