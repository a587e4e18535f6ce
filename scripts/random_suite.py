"""Prints a suite of random layouts, model shapes and batch sizes. Every case is sound, so every case must pass."""

import argparse
import json
import math
import random
from dataclasses import dataclass
from typing import Any

Keys = dict[str, Any]
AXES = ["pp", "replicate", "shard", "cp", "tp"]


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def draw_degrees(rng: random.Random, most_ranks: int) -> dict[str, int]:
    """The world size is drawn first, so that large ones are not rare."""
    degrees = dict.fromkeys(AXES, 1)
    rest = rng.choice([size for size in range(1, most_ranks + 1) for _ in divisors(size)])
    while rest > 1:
        factor = divisors(rest)[1]
        degrees[rng.choice(AXES)] *= factor
        rest //= factor
    return degrees


@dataclass
class Layout:
    """With what it needs of the workload."""

    text: str
    tp: int
    cp: int
    ep: int
    kv_heads: int
    layers: int
    rows: int


def draw_layout(rng: random.Random, most_ranks: int, has_experts: bool) -> Layout:
    pp, replicate, shard, cp, tp = draw_degrees(rng, most_ranks).values()
    schedule = rng.choice(["gpipe", "1f1b", "interleaved", "zero-bubble"])
    chunks = rng.randint(2, 3) if schedule == "interleaved" and pp <= 4 else 1
    microbatches = rng.randint(1, 2 * pp + 1) if pp > 1 else 1
    accumulate = rng.choice([1, 1, 2, 3])
    parts = replicate * shard * cp
    ep = rng.choice([*divisors(parts), parts]) if has_experts else 1
    attention = rng.choice(["ring", "ring", "all-to-all"])
    keys = {
        "pp": pp,
        "hsdp": f"{replicate}x{shard}",
        "zero": rng.randint(int(shard > 1), 3),
        "wrap": rng.choice(["whole", "block", f"size:{rng.choice([1, 2000, 20000])}"]),
        "cp": cp,
        "attention": attention,
        "tp": tp,
        "sp": rng.choice(["on", "off"]),
        "ep": ep,
        "schedule": schedule,
        "chunks": chunks,
        "microbatches": microbatches,
        "accumulate": accumulate,
        "recompute": rng.choice(["on", "off", "off"]),
        "order": "-".join(rng.sample(["pp", "dp", "cp", "tp"], 4)),
    }
    text = ",".join(f"{key}={value}" for key, value in keys.items())
    kv_heads = tp * (cp if attention == "all-to-all" else 1)
    return Layout(text, tp, cp, ep, kv_heads, pp * chunks, replicate * shard * microbatches * accumulate)


def draw_experts(rng: random.Random, layouts: list[Layout], widest_tp: int) -> Keys:
    unit = math.lcm(*(layout.ep for layout in layouts))
    experts = rng.choice([count for count in range(2, max(unit, 6) + 1) if count % unit == 0])
    return {
        "experts": experts,
        "top_k": rng.randint(1, min(experts, 3)),
        "shared_ffn": rng.choice([0, rng.randint(widest_tp, 80)]),
        "balance": rng.choice([0, 0.01, 0.01, 0.5]),
        "idle_experts": rng.random() < 0.5,
    }


def draw_model(rng: random.Random, model: str, layouts: list[Layout]) -> Keys:
    widest_tp = max(layout.tp for layout in layouts)
    keys: Keys = {
        "model": model,
        "layers": max(layout.layers for layout in layouts) + rng.randint(0, 1 if model == "moe-tiny" else 3),
        "hidden": rng.randint(8, 96),
        "ffn": rng.randint(widest_tp, 160),
        "vocab": rng.randint(max(2, widest_tp), 300),
        "tied": rng.random() < 0.5,
    }
    if model != "mlp-tiny":
        unit = math.lcm(*(layout.kv_heads for layout in layouts))
        kv_heads = unit * (rng.randint(1, 2) if unit <= 4 else 1)
        heads = kv_heads * (rng.choice([1, 1, 2, 3]) if kv_heads <= 4 else 1)
        head_dim = rng.choice([size for size in (2, 4, 6, 8, 16) if 8 <= heads * size <= 128])
        keys |= {"kv_heads": kv_heads, "heads": heads, "hidden": heads * head_dim}
    return keys | (draw_experts(rng, layouts, widest_tp) if model == "moe-tiny" else {})


def draw_scaler(rng: random.Random) -> Keys:
    """Half of them start so high that some steps overflow by themselves."""
    keys = {"growth_interval": rng.choice([1, 2, 2000]), "overflow_step": rng.choice([-1, 0, 1, 2])}
    return keys | rng.choice([{}, {"loss_scale": 1 << 16, "steps": 5}])


def draw_case(rng: random.Random, precisions: list[str], most_ranks: int) -> Keys:
    model = rng.choice(["llama-tiny", "gpt2-tiny", "mlp-tiny", "moe-tiny", "moe-tiny"])
    layouts = [draw_layout(rng, most_ranks, model == "moe-tiny") for _ in range(2 if rng.random() < 0.15 else 1)]
    pieces = math.lcm(*(2 * layout.cp if layout.cp > 1 else 1 for layout in layouts))
    keys = draw_model(rng, model, layouts)
    keys |= {
        "layout": layouts[0].text,
        "precision": rng.choice(precisions),
        "batch": max(layout.rows for layout in layouts) + rng.randint(0, 12),
        "seq_len": math.ceil(rng.randint(2, 33) / pieces) * pieces,
        "timed_steps": rng.choice([0, 0, 0, 0, 3]),
        "packing": rng.random() < 0.3,
        "seed": rng.randrange(2**31),
        "optimizer": rng.choice(["adamw", "adamw", "sgd", "muon"]),
        "dropout": rng.choice([0, 0, 0.1, 0.4]),
        "clip_norm": rng.choice([0.25, 0.25, 0, 100]),
        "freeze": rng.choice([[], [], [], ["embed.*"], ["*.norm.*"], ["layers.0.*", "head.*"]]),
    }
    if keys["precision"] == "fp16":
        keys |= draw_scaler(rng)
    if len(layouts) > 1:
        keys |= {"resume_from": layouts[1].text, "resume_step": rng.randint(1, 2)}
    return keys


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--most-ranks", type=int, choices=range(1, 9), default=8)
    parser.add_argument("--precisions", default="fp64,fp32,bf16,fp16,fp8")
    arguments = parser.parse_args()
    rng = random.Random(arguments.seed)
    precisions = arguments.precisions.split(",")
    cases = [
        {"name": f"draw{number}", **draw_case(rng, precisions, arguments.most_ranks)}
        for number in range(arguments.cases)
    ]
    print('{"cases": [\n' + ",\n".join(json.dumps(case) for case in cases) + "\n]}")


if __name__ == "__main__":
    main()
