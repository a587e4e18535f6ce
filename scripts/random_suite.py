"""Prints a suite of random layouts, model shapes and batch sizes. Every case is sound, so every case must pass."""

import argparse
import json
import math
import random
from typing import Any

Keys = dict[str, Any]


def draw_degrees(rng: random.Random, most_ranks: int) -> tuple[int, int, int, int]:
    """Returns pp, replicate, shard and tp. The world size is drawn first, so that large ones are not rare."""
    degrees = [1, 1, 1, 1]
    rest = rng.choice([size for size in range(1, most_ranks + 1) for _ in range(divisor_count(size))])
    factor = 2
    while rest > 1:
        if rest % factor == 0:
            degrees[rng.randrange(4)] *= factor
            rest //= factor
        else:
            factor += 1
    return degrees[0], degrees[1], degrees[2], degrees[3]


def divisor_count(number: int) -> int:
    return sum(number % divisor == 0 for divisor in range(1, number + 1))


def draw_layout(rng: random.Random, most_ranks: int) -> tuple[str, int, int, int]:
    """Returns the layout, and the tp degree, layers and rows that it needs."""
    pp, replicate, shard, tp = draw_degrees(rng, most_ranks)
    schedule = rng.choice(["gpipe", "1f1b", "interleaved", "zero-bubble"])
    chunks = rng.randint(2, 3) if schedule == "interleaved" and pp <= 4 else 1
    microbatches = rng.randint(1, 2 * pp + 1) if pp > 1 else 1
    accumulate = rng.choice([1, 1, 2, 3])
    keys = {
        "pp": pp,
        "hsdp": f"{replicate}x{shard}",
        "zero": rng.randint(1, 3),
        "wrap": rng.choice(["whole", "block", f"size:{rng.choice([1, 2000, 20000])}"]),
        "tp": tp,
        "sp": rng.choice(["on", "off"]),
        "schedule": schedule,
        "chunks": chunks,
        "microbatches": microbatches,
        "accumulate": accumulate,
        "recompute": rng.choice(["on", "off", "off"]),
        "order": "-".join(rng.sample(["pp", "dp", "tp"], 3)),
    }
    text = ",".join(f"{key}={value}" for key, value in keys.items())
    return text, tp, pp * chunks, replicate * shard * microbatches * accumulate


def draw_model(rng: random.Random, tps: list[int], least_layers: int) -> Keys:
    model = rng.choice(["llama-tiny", "gpt2-tiny", "mlp-tiny"])
    keys: Keys = {
        "model": model,
        "layers": least_layers + rng.randint(0, 3),
        "hidden": rng.randint(8, 96),
        "ffn": rng.randint(max(tps), 160),
        "vocab": rng.randint(max(2, *tps), 300),
        "tied": rng.random() < 0.5,
    }
    if model != "mlp-tiny":
        unit = math.lcm(*tps)
        kv_heads = unit * (rng.randint(1, 2) if unit <= 4 else 1)
        heads = kv_heads * (rng.choice([1, 1, 2, 3]) if kv_heads <= 4 else 1)
        head_dim = rng.choice([size for size in (2, 4, 6, 8, 16) if 8 <= heads * size <= 128])
        keys |= {"kv_heads": kv_heads, "heads": heads, "hidden": heads * head_dim}
    return keys


def draw_case(rng: random.Random, precisions: list[str], most_ranks: int) -> Keys:
    layouts = [draw_layout(rng, most_ranks) for _ in range(2 if rng.random() < 0.15 else 1)]
    texts, tps, layers, rows = (list(column) for column in zip(*layouts, strict=True))
    keys = draw_model(rng, tps, max(layers))
    keys |= {
        "layout": texts[0],
        "precision": rng.choice(precisions),
        "batch": max(rows) + rng.randint(0, 12),
        "seq_len": rng.randint(2, 33),
        "seed": rng.randrange(2**31),
        "optimizer": rng.choice(["adamw", "adamw", "sgd"]),
        "dropout": rng.choice([0, 0, 0.1, 0.4]),
        "clip_norm": rng.choice([0.25, 0.25, 0, 100]),
        "freeze": rng.choice([[], [], [], ["embed.*"], ["*.norm.*"], ["layers.0.*", "head.*"]]),
    }
    if len(texts) > 1:
        keys |= {"resume_from": texts[1], "resume_step": rng.randint(1, 2)}
    return keys


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--most-ranks", type=int, choices=range(1, 9), default=8)
    parser.add_argument("--precisions", default="fp64,fp32,bf16")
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
