"""DeepSpeed's pipeline with ZeRO-1. Try: isograd verify -- deepspeed examples/with_deepspeed_pipeline.py"""

import argparse

import deepspeed
import torch
import torch.nn.functional as F
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from torch import Tensor, nn
from torch.utils.data import TensorDataset
from toy import VOCAB, WIDTH, batches


def project(embedding: nn.Embedding, hidden: Tensor) -> Tensor:
    return F.linear(hidden, embedding.weight) / WIDTH


def mean_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--stages", type=int, default=2)
    parser.add_argument("--zero", type=int, default=1)
    parser.add_argument("--precision", choices=["fp32", "bf16", "fp16"], default="fp32")
    parser.add_argument("--mistake", action="store_true", help="count the tied weight in the norm on both stages")
    parser.add_argument("--local_rank", help="as the deepspeed launcher gives it")
    options = parser.parse_args()

    # Only inference uses this extension, which takes a minute to compile.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("nccl" if torch.cuda.is_available() else "gloo")
    if options.precision == "fp16":
        # DeepSpeed refuses it on CPUs that have no instructions for it, where PyTorch is only slower.
        deepspeed.get_accelerator().is_fp16_supported = lambda: True
    torch.manual_seed(0)
    layers = [
        TiedLayerSpec("embedding", nn.Embedding, VOCAB, WIDTH),
        *(LayerSpec(nn.TransformerEncoderLayer, WIDTH, 4, 64, dropout=0, batch_first=True) for _ in range(4)),
        TiedLayerSpec("embedding", nn.Embedding, VOCAB, WIDTH, forward_fn=project),
    ]
    model = PipelineModule(layers, options.stages, loss_fn=mean_loss, partition_method="uniform")
    if options.mistake:
        for parameter in model.parameters():
            parameter.ds_pipe_replicated = False
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 4,
        "gradient_clipping": 0.05,
        "zero_optimization": {"stage": options.zero},
        "bf16": {"enabled": options.precision == "bf16"},
        "fp16": {"enabled": options.precision == "fp16", "initial_scale_power": 26, "hysteresis": 1},
    }
    tokens = torch.cat([inputs for inputs, _ in batches()])
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), 3e-3),
        training_data=TensorDataset(tokens, (tokens + 1) % VOCAB),
        config=config,
    )
    for _ in range(40):
        engine.train_batch()


if __name__ == "__main__":
    main()
