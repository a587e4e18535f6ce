"""What PyTorch cannot do. Each rank reaches the same answer before any of them communicates."""

from isograd.engines.pytorch.inputs import Inputs, Layout


def _of_pipeline(layout: Layout, staged_through_host: bool) -> str | None:
    if staged_through_host:
        return "a pipeline on GPUs needs --backend nccl, since Gloo cannot send CUDA tensors"
    if any(len({end - begin for begin, end in passes}) > 1 for passes in layout.rows):
        return "torch.distributed.pipelining needs micro-batches of one size, and these rows do not divide evenly"
    if layout.schedule == "1f1b" and layout.microbatches < layout.pp:
        return "PyTorch's 1F1B schedule needs at least as many micro-batches as stages"
    rounds = max(1, layout.microbatches // layout.pp)
    if layout.schedule in ("interleaved", "zero-bubble") and layout.microbatches % rounds != 0:
        return f"PyTorch's {layout.schedule} schedule needs a micro-batch count that its {rounds} rounds divide"
    return None


def why_unsupported(inputs: Inputs, layout: Layout, staged_through_host: bool) -> str | None:
    if layout.tp > 1 and layout.dp > 1 and not layout.fully_sharded:
        if layout.dp_replicate > 1 and layout.dp_shard > 1:
            return "DistributedDataParallel takes tensor parallelism only with a mesh of one axis"
        if inputs.model["tied"] and layout.pp == 1:
            return "DistributedDataParallel cannot take a tied weight that tensor parallelism has split"
        if inputs.resume_from is not None:
            return "under DistributedDataParallel, a tensor-parallel module has no parameters in its state dict"
    if layout.zero == 1 and not layout.fully_sharded and inputs.resume_from is not None:
        return "torch.distributed.checkpoint cannot save or load the state of ZeroRedundancyOptimizer"
    if inputs.case["compiled_autograd"] and (layout.pp > 1 or layout.tp > 1 or layout.fully_sharded):
        return "compiled autograd is run with DistributedDataParallel alone"
    return _of_pipeline(layout, staged_through_host) if layout.pp > 1 else None
