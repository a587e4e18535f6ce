"""The nightly suite has every pair of features in some native case."""

import json
from itertools import combinations

from driver import isograd

# A case has at most one value of each.
FEATURES = {
    "model": ["llama-tiny", "gpt2-tiny", "mlp-tiny", "moe-tiny"],
    "precision": ["fp64", "fp32", "bf16", "fp16", "fp8"],
    "optimizer": ["adamw", "sgd", "muon"],
    "data": ["ddp", "zero1", "zero2", "zero3", "hsdp"],
    "wrap": ["whole", "size"],
    "tensor": ["tp", "sp"],
    "context": ["ring", "all-to-all"],
    "schedule": ["gpipe", "1f1b", "interleaved", "zero-bubble"],
    **{name: [True] for name in ("ep", "balanced", "accumulate", "recompute", "order", "packing", "dropout", "freeze")},
    **{name: [True] for name in ("tied", "resume", "bf16 messages", "plain kernels", "sketch")},
}


def features_of(config):
    layout = dict(item.split("=") for item in config["layout"].split(",") if "=" in item)

    def has(key):
        return layout.get(key, "1") not in ("1", "1x1", "off")

    data = f"zero{layout.get('zero', 3)}" if has("fsdp") or (has("ddp") and "zero" in layout) else has("ddp") and "ddp"
    values = {key: config[key] for key in ("model", "precision", "optimizer")}
    values |= {key: bool(config.get(key)) for key in ("packing", "dropout", "freeze", "tied", "sketch")}
    values |= {key: has(key) for key in ("ep", "accumulate", "recompute", "order")}
    values |= {
        "data": "hsdp" if has("hsdp") else data,
        "wrap": layout.get("wrap", "").partition(":")[0],
        "tensor": has("tp") and ("sp" if has("sp") else "tp"),
        "context": has("cp") and layout.get("attention", "ring"),
        "schedule": has("pp") and layout.get("schedule", "1f1b"),
        "balanced": has("pp") and layout.get("stages") == "balanced",
        "resume": "resume_from" in config,
        "bf16 messages": config.get("comm_precision") == "bf16",
        "plain kernels": config.get("kernels") == "plain",
    }
    return [(name, values[name]) for name, known in FEATURES.items() if values[name] in known]


def can_meet(first, second):
    both = dict([first, second])
    return (
        len(both) == 2
        and not ("ep" in both and both.get("model", "moe-tiny") != "moe-tiny")
        and not ("bf16 messages" in both and both.get("precision", "bf16") not in ("bf16", "fp8"))
    )


def all_pairs():
    features = [(name, value) for name, values in FEATURES.items() for value in values]
    return {pair for pair in combinations(features, 2) if can_meet(*pair)}


def test_every_pair_of_features_is_in_a_native_case():
    cases = json.loads(isograd("plan", "nightly", "--filter", "native.*", "--json").stdout)["cases"]
    covered = {pair for case in cases for pair in combinations(features_of(case["config"]), 2)}
    assert sorted(all_pairs() - covered, key=str) == []
    assert len(covered) > 700
