"""transformers' `tp_plan`, whose shards are plain parameters, and diffusers' moving average, which is no module."""

import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from isograd.record.adapter import Adapter, Split


class HuggingFace(Adapter):
    def splits(self, module: nn.Module) -> Iterator[Split]:
        plan, mesh = vars(module).get("_hf_tp_plan"), vars(module).get("_hf_device_mesh")
        styles = getattr(sys.modules.get("transformers.integrations.tensor_parallel"), "ALL_PARALLEL_STYLES", None)
        # A packed weight's shard is not one block of it.
        if plan is None or mesh is None or plan.startswith("packed") or not hasattr(styles, "plan_to_weight_dim"):
            return
        for leaf, parameter in module.named_parameters(recurse=False):
            dim = getattr(styles, "plan_to_bias_dim" if leaf == "bias" else "plan_to_weight_dim").get(plan)
            if dim is not None and not isinstance(parameter, DTensor):
                yield Split(parameter, dim, mesh.get_group())

    def averages(self, objects: list[Any]) -> Iterator[tuple[str, list[Tensor]]]:
        return (("EMAModel", found.shadow_params) for found in objects if type(found).__name__ == "EMAModel")
