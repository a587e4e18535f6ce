"""A trainer that knows nothing of isograd but docs/trace.md. It plays the ranks of a data-parallel job in turn.

isograd export --model mlp-tiny --layout ddp=2 --set optimizer=sgd --set clip_norm=0 --out trace
python examples/other_trainer.py trace
isograd check trace
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor


def summed_loss(weights: dict[str, Tensor], layers: int, inputs: Tensor, targets: Tensor) -> Tensor:
    def pair(name: str) -> tuple[Tensor, Tensor]:
        return weights[f"{name}.weight"], weights[f"{name}.bias"]

    x = weights["embed.weight"][inputs.flatten()]
    for prefix in (f"layers.{layer}.mlp" for layer in range(layers)):
        up = F.linear(F.layer_norm(x, x.shape[1:], *pair(f"{prefix}.norm")), *pair(f"{prefix}.up"))
        x = x + F.linear(F.gelu(up, approximate="tanh"), *pair(f"{prefix}.out"))
    logits = F.linear(F.layer_norm(x, x.shape[1:], *pair("head.norm")), weights["head.weight"])
    return F.cross_entropy(logits, targets.flatten(), reduction="sum")


def write(folder: Path, rank: int, step: int, tensors: dict[str, Tensor], totals: dict[str, Any]) -> None:
    pieces = [
        dict(zip(("kind", "name"), key.split("/"), strict=True))
        | {"shape": values.shape, "offset": [0] * values.dim(), "extent": values.shape, "range": [0, values.numel()]}
        for key, values in tensors.items()
    ]
    path = folder / f"step-{step}/rank-{rank}.json"
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"rank": rank, "step": step, "pieces": pieces} | totals))
    save_file(tensors, path.with_suffix(".safetensors"))


def main(folder: Path) -> None:
    inputs = json.loads((folder / "inputs.json").read_text())
    settings, replicas, steps = inputs["optimizer"], inputs["layout"]["rows"], inputs["case"]["steps"]
    weights = {name: values.requires_grad_() for name, values in load_file(folder / "weights.safetensors").items()}
    groups = [{"params": [w], "weight_decay": settings["weight_decay"] * (w.dim() == 2)} for w in weights.values()]
    optimizer = torch.optim.SGD(groups, momentum=settings["momentum"])
    parameters = {f"parameter/{name}": values.detach() for name, values in weights.items()}
    for step in range(steps):
        batch = load_file(folder / f"batch-{step}.safetensors")
        counted = batch["targets"].ne(-100)
        optimizer.zero_grad()
        totals = []
        for [[begin, end]] in replicas:
            loss = summed_loss(
                weights, inputs["model"]["layers"], batch["inputs"][begin:end], batch["targets"][begin:end]
            )
            (loss / counted.sum()).backward()
            own = counted[begin:end]
            totals.append(
                {"loss_sum": loss.item(), "loss_tokens": int(own.sum()), "tokens": own.numel(), "rows": [[begin, end]]}
            )
        gradients = {f"gradient/{name}": values.grad for name, values in weights.items() if values.grad is not None}
        for rank, total in enumerate(totals):
            write(folder, rank, step, parameters | gradients, total)
        for group in optimizer.param_groups:
            group["lr"] = settings["lr"][step]
        optimizer.step()
    for rank in range(len(replicas)):
        write(folder, rank, steps, parameters, {"loss_sum": 0, "loss_tokens": 0, "tokens": 0})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
