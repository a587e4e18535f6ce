"""Real checkpoints on real text: the sound cases on both engines, the oracle against transformers, and the faults."""

import argparse
import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import load_file

MODELS = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
LAYOUTS = ["fsdp=2", "pp=2,ddp=2,zero=1", "tp=3"]
SIZES = {"batch": 8, "seq_len": 32}
Keys = dict[str, Any]


def tokenise(model: str, text: Path, out: Path) -> Keys:
    path = out.resolve() / f"{model.split('/')[-1]}.npy"
    np.save(path, transformers.AutoTokenizer.from_pretrained(model)(text.read_text(encoding="utf-8")).input_ids)
    return {"model": model, "tokens": str(path), **SIZES}


def run(cases: list[Keys], out: Path, *options: str) -> list[Keys]:
    out.mkdir(exist_ok=True)
    (out / "suite.json").write_text(json.dumps({"cases": cases}))
    subprocess.run(["isograd", "run", out / "suite.json", "--out", out, *options], check=False)
    results: list[Keys] = json.loads((out / "report.json").read_text())["cases"]
    return results


def loss_of_transformers(keys: Keys, out: Path) -> float:
    """On the case's first batch, in fp64."""
    subprocess.run(
        ["isograd", "export", *(f"--set={key}={value}" for key, value in keys.items()), "--out", out], check=True
    )
    batch = load_file(out / "batch-0.safetensors")
    (out / "weights.safetensors").unlink()
    model = transformers.AutoModelForCausalLM.from_pretrained(keys["model"], dtype=torch.float64)
    with torch.no_grad():
        return float(torch.nn.functional.cross_entropy(model(batch["inputs"]).logits.transpose(1, 2), batch["targets"]))


def sound(keys: Keys, out: Path, options: list[str]) -> None:
    matrix = {"precision": ["fp32", "bf16"], "engine": ["native", "pytorch"], "layout": LAYOUTS}
    name = keys["model"].split("/")[-1]
    results = run([keys | {"matrix": matrix}], out / name, *options)
    ours = next(case["curve"][0]["reference_loss"] for case in results if case["curve"])
    theirs = loss_of_transformers(keys, out / f"{name}-inputs")
    print(f"{name}: the oracle's first loss is {ours:.9f}, and transformers' is {theirs:.9f}")


def faults(keys: Keys, out: Path, options: list[str]) -> None:
    """The fault suite's cases, moved to a model of the GPT-2 family, to which all apply but those of experts."""
    planned = json.loads(subprocess.check_output(["isograd", "plan", "faults", "--json", "--filter", "*inject*"]))
    kept = ("layout", "inject", "expect", "dropout", "resume_from", "gate_balance", "packing", "precision", "optimizer")
    cases = [
        {key: case["config"][key] for key in kept if key in case["config"]} | keys | {"timeout": 40}
        for case in planned["cases"]
        if "experts" not in case["config"]
    ]
    for sketch in ("off", "on"):
        # One at a time, since a case that fails keeps gigabytes of trace.
        for case in cases:
            folder = out / f"{case['inject']}-sketch-{sketch}"
            run([case], folder, f"--set=sketch={sketch}", *options)
            shutil.rmtree(folder / "cases", ignore_errors=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options, such as --filter, go to isograd run.")
    parser.add_argument("part", choices=["sound", "faults"])
    parser.add_argument("text", type=Path, help="any text of 20,000 words or so")
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", action="append", choices=MODELS)
    arguments, options = parser.parse_known_args()
    arguments.out.mkdir(parents=True)
    for model in arguments.model or (MODELS if arguments.part == "sound" else MODELS[:1]):
        part = sound if arguments.part == "sound" else faults
        part(tokenise(model, arguments.text, arguments.out), arguments.out, options)


if __name__ == "__main__":
    main()
