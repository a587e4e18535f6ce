"""Megatron-Core's GPT. Try: isograd verify -- torchrun --nproc-per-node 4 examples/with_megatron.py --tp 2 --pp 2"""

import argparse
import os
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state as state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from torch import Tensor
from toy import IGNORED, VOCAB, WIDTH, batches

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
MISTAKES = {
    "untied": "reduce the data-parallel gradients, but not those of the embedding's two copies",
    "norm-of-one": "take the norm within each data-parallel group alone",
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--pp", type=int, default=1)
    parser.add_argument("--ep", type=int, help="for a model with four experts")
    parser.add_argument("--chunks", type=int, help="of each stage, for the interleaved schedule")
    parser.add_argument("--precision", choices=DTYPES, default="fp32")
    parser.add_argument("--distributed-optimizer", action="store_true")
    parser.add_argument("--overlap", action="store_true", help="the reduction and the gather with computation")
    parser.add_argument("--mistake", choices=MISTAKES, help="; ".join(map(": ".join, MISTAKES.items())))
    return parser.parse_args()


def make_chunks(config: TransformerConfig, options: argparse.Namespace) -> list[Any]:
    overlaps = {"overlap_grad_reduce": options.overlap, "overlap_param_gather": options.overlap}
    reduction = DistributedDataParallelConfig(
        use_distributed_optimizer=options.distributed_optimizer, grad_reduce_in_fp32=config.bf16, **overlaps
    )
    chunks = []
    for stage in range(count) if (count := config.virtual_pipeline_model_parallel_size) else [None]:
        model = GPTModel(
            config,
            get_gpt_layer_local_spec(config.num_moe_experts),
            vocab_size=VOCAB + 14,
            max_sequence_length=16,
            share_embeddings_and_output_weights=True,
            pre_process=state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage),
            post_process=state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage),
            vp_stage=stage,
        ).cuda()
        model = Float16Module(config, model) if config.bf16 or config.fp16 else model
        chunks.append(DistributedDataParallel(config, reduction, model))
    return chunks


def summed(counted: Tensor, losses: Tensor) -> tuple[Tensor, Tensor, dict[str, Any]]:
    return (losses.float() * counted).sum(), counted.sum().int(), {}


def forward(data: Iterator[tuple[Tensor, Tensor]], model: Any) -> Any:
    inputs, targets = (part.cuda() for part in next(data))
    positions = torch.arange(16, device=inputs.device).expand_as(inputs)
    hidden = torch.ones(1, 1, 16, 16, dtype=torch.bool, device=inputs.device).triu(1)
    return model(inputs, positions, hidden, labels=targets.clamp(0)), partial(summed, targets.ne(IGNORED))


def main() -> None:
    options = parse()
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    state.initialize_model_parallel(options.tp, options.pp, options.chunks, expert_model_parallel_size=options.ep or 1)
    torch.manual_seed(0)
    model_parallel_cuda_manual_seed(0)
    dtype = DTYPES[options.precision]
    precision = {"bf16": dtype == torch.bfloat16, "fp16": dtype == torch.float16, "params_dtype": dtype}
    config = TransformerConfig(
        num_layers=4,
        hidden_size=2 * WIDTH,
        num_attention_heads=4,
        gated_linear_unit=True,
        activation_func=F.silu,
        hidden_dropout=0,
        attention_dropout=0,
        tensor_model_parallel_size=options.tp,
        pipeline_model_parallel_size=options.pp,
        virtual_pipeline_model_parallel_size=options.chunks,
        expert_model_parallel_size=options.ep or 1,
        num_moe_experts=options.ep and 4,
        moe_token_dispatcher_type="alltoall",
        add_bias_linear=not options.ep,
        pipeline_dtype=dtype,
        deallocate_pipeline_outputs=True,
        calculate_per_token_loss=True,
        use_cpu_initialization=True,
        **precision,
    )
    chunks = make_chunks(config, options)
    sharding = {"use_distributed_optimizer": options.distributed_optimizer, "overlap_param_gather": options.overlap}
    settings = OptimizerConfig(lr=3e-3, clip_grad=0.5, initial_loss_scale=2**16, hysteresis=1, **sharding, **precision)
    optimizer = get_megatron_optimizer(settings, chunks)
    config.grad_scale_func, config.finalize_model_grads_func = optimizer.scale_loss, finalize_model_grads
    if options.overlap:
        config.no_sync_func = [chunk.no_sync for chunk in chunks] if len(chunks) > 1 else chunks[0].no_sync
    if options.mistake == "untied":
        chunks[0].module.share_embeddings_and_output_weights = state.get_pipeline_model_parallel_world_size() == 1
    if options.mistake == "norm-of-one":
        for part in optimizer.chained_optimizers:
            part.grad_stats_parallel_group = state.get_data_parallel_group()

    rank, world = state.get_data_parallel_rank(), state.get_data_parallel_world_size()
    for inputs, targets in batches(size=16, steps=40):
        for chunk in chunks:
            chunk.zero_grad_buffer()
        optimizer.zero_grad()
        micro = list(zip(inputs[rank::world].split(2), targets[rank::world].split(2), strict=True))
        get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=[iter(micro) for _ in chunks],
            model=chunks,
            num_microbatches=len(micro),
            seq_length=16,
            micro_batch_size=2,
        )
        optimizer.step()


if __name__ == "__main__":
    main()
