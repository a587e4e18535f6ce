"""What the engine cannot do."""

from isograd.engines.jax.inputs import Inputs


def why_unsupported(inputs: Inputs, shares_devices: bool) -> str | None:
    case, layout = inputs.case, inputs.layout
    reasons = {
        "a JAX mesh cannot hold one GPU twice, so ranks cannot share GPUs": shares_devices,
        "the jax engine has fp64, fp32 and bf16, with no loss scaling": case["precision"] in ("fp16", "fp8"),
        "XLA chooses the dtype of each message, so comm_precision has no effect": case.get("comm_precision") == "bf16",
        "XLA chooses what to gather at once, so wrap has no effect": "wrap=" in case["layout"],
        "the jax engine has no mixture of experts": inputs.model["experts"],
        "the jax engine has no context parallelism": layout.cp > 1,
        "the jax engine has AdamW and SGD, but no Muon": inputs.optimizer["kind"] == "muon",
        "the jax engine writes no checkpoints": inputs.resume_from,
        "the jax engine does not split backward, as zero-bubble needs": layout.pp > 1
        and layout.schedule == "zero-bubble",
    }
    return next((reason for reason, applies in reasons.items() if applies), None)
