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


def _of_experts(inputs: Inputs, layout: Layout) -> str | None:
    if layout.tp > 1:
        return "PyTorch's tensor parallelism has no style for a mixture of experts"
    if layout.ep > 1 and layout.zero == 1 and not layout.fully_sharded:
        return "ZeroRedundancyOptimizer needs the same parameters on all its ranks, and ep gives them different experts"
    if inputs.case["compile"] or inputs.case["compiled_autograd"]:
        return "the experts' shapes follow the routing, and the engine compiles for fixed shapes"
    return None


def _of_context(inputs: Inputs, layout: Layout, on_gpu: bool) -> str | None:
    merged = layout.grid.view(layout.pp, layout.replicas, layout.shards, layout.tp)
    if merged.diff(dim=1).lt(0).any() or merged.diff(dim=2).lt(0).any():
        return "PyTorch's wrappers take dp and cp as one axis of ascending ranks, so order must have dp before cp"
    if inputs.model["family"] == "mlp":
        return None
    if layout.attention != "ring":
        return "PyTorch's context parallelism has only a ring"
    if inputs.case.get("packing"):
        return "PyTorch's ring attention takes no mask, so it cannot keep packed documents apart"
    if on_gpu and inputs.dtypes.working.itemsize > 2:
        return "on GPUs the ring is run with flash attention, which has only bf16 and fp16"
    return None


def why_unsupported(inputs: Inputs, layout: Layout, on_gpu: bool, uses_nccl: bool) -> str | None:
    if inputs.case["precision"] == "fp8":
        return "PyTorch has fp8 products, but no layer that trains with them; that is in torchao"
    if inputs.model["experts"] and (reason := _of_experts(inputs, layout)):
        return reason
    if layout.cp > 1 and (reason := _of_context(inputs, layout, on_gpu)):
        return reason
    if layout.tp > 1 and layout.dp > 1 and not layout.fully_sharded:
        if inputs.optimizer["kind"] == "muon":
            return "DistributedDataParallel hands the optimizer plain shards, and Muon needs whole matrices"
        if layout.replicas > 1 and layout.shards > 1:
            return "DistributedDataParallel takes tensor parallelism only with a mesh of one axis"
        if inputs.model["tied"] and layout.pp == 1:
            return "DistributedDataParallel cannot take a tied weight that tensor parallelism has split"
        if inputs.resume_from is not None:
            return "under DistributedDataParallel, a tensor-parallel module has no parameters in its state dict"
    if layout.zero == 1 and not layout.fully_sharded and inputs.resume_from is not None:
        return "torch.distributed.checkpoint cannot save or load the state of ZeroRedundancyOptimizer"
    if inputs.case["compiled_autograd"] and (layout.pp > 1 or layout.tp > 1 or layout.fully_sharded):
        return "compiled autograd is run with DistributedDataParallel alone"
    return _of_pipeline(layout, on_gpu and not uses_nccl) if layout.pp > 1 else None
