"""Lightning's Trainer and Fabric, which choose their devices and start their processes themselves."""

import os
from functools import partial
from typing import Any

import torch

from isograd.record.adapter import Adapter, Function, Process, patch
from isograd.runtime.attach import when_imported

_CONNECTORS = {
    "lightning.pytorch.trainer.connectors.accelerator_connector": "_AcceleratorConnector",
    "pytorch_lightning.trainer.connectors.accelerator_connector": "_AcceleratorConnector",
    "lightning.fabric.connector": "_Connector",
    "lightning_fabric.connector": "_Connector",
}


class Lightning(Adapter):
    wrapped_attribute = "_forward_module"

    def prepare(self, process: Process) -> None:
        def connect(real: Function, connector: Any, /, **options: Any) -> None:
            if options.get("accelerator") in ("gpu", "cuda") and not torch.cuda.is_available():
                process.on_gpu_use()
                devices = options.get("devices")
                count = len(devices) if isinstance(devices, list) else devices
                options |= {"accelerator": "cpu", "devices": process.gpus if count in ("auto", -1) else count}
            if process.give_up is not None:
                options |= {"devices": process.ranks, "num_nodes": 1}
                # `fabric run` gives them as variables, which must not disagree.
                for name in ("LT_DEVICES", "LT_NUM_NODES"):
                    os.environ.pop(name, None)
            real(connector, **options)

        def follow(kind: str, module: Any) -> None:
            patch(getattr(module, kind), "__init__", connect)

        for module, kind in _CONNECTORS.items():
            when_imported(module, partial(follow, kind))
