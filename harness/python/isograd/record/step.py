"""What the recorder has seen of one step, and the manifest that it makes of that."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from isograd.record.holders import Holder
from isograd.record.passes import Pass
from isograd.trace.files import Json
from isograd.trace.steps import Traffic

# These choose a kernel, and not what it computes.
KERNEL_SETTINGS = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}


def setting(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.item() if value.numel() == 1 else None
    if isinstance(value, list | tuple):
        return [setting(item) for item in value]
    return value if isinstance(value, int | float | str) else None


def settings_of(group: Json) -> Json:
    return {key: setting(value) for key, value in group.items() if key not in KERNEL_SETTINGS}


@dataclass
class Step:
    index: int
    training: bool = False  # Until it is, the script may still be setting up, and the step starts again at each call.
    stepped: bool = False
    skipped: list[Holder] | None = None  # Those whose optimizer a loss scaler has skipped.
    passes: list[Pass] = field(default_factory=list)
    samples_declared: bool = False
    recorded: set[Holder] = field(default_factory=set)  # Those whose gradients have been written.
    clipping: list[float | None] = field(default_factory=list)  # Each call's norm.
    settings: dict[str, Json] = field(default_factory=dict)
    buffers: list[Json] = field(default_factory=list)
    traffic: Traffic = field(default_factory=Traffic)
    backward_calls: int = 0
    norm_after_backward: float | None = None
    random: bool = False
    rescaled: bool = False
    clips: bool = False
    limits: dict[int, float] = field(default_factory=dict)  # By which each tensor, by id, has been clipped.
    stored: tuple[Tensor, float] | None = None  # A gradient, and its norm after the latest backward pass.
    notes: Json = field(default_factory=dict)  # Further keys of the manifest.

    def note_settings(self, group: Json, holders: list[Holder], states: Any) -> None:
        settings = settings_of(group)
        for holder in holders:
            count = {"the step count": setting((states or {}).get(holder.tensor, {}).get("step", 0))}
            self.settings |= dict.fromkeys(holder.names, settings | count)

    def called(self) -> set[nn.Module]:
        return {module for found in self.passes for module in found.outputs}

    def manifest(self, paths: dict[nn.Module, str], script: Json) -> Json:
        """`script` holds what the manifest says of the whole run."""
        used = [found for found in self.passes if found.used]
        outputs: dict[str, Json] = {}
        for found in used:
            # A wrapper has the name of what it wraps and ends after it, so its output is the one that counts.
            for name, sums in {paths[m]: sums for m, sums in found.outputs.items() if m in paths}.items():
                entry = outputs.setdefault(name, {"name": name, "elements": 0, "squares": 0.0})
                entry["elements"] += sums[0]
                entry["squares"] += sums[1]
        seen = {"passes": [found.json() for found in used], "outputs": list(outputs.values()), "buffers": self.buffers}
        flags = {"random": self.random, "rescaled": self.rescaled and not self.clips, "clips": self.clips}
        norm = self.clipping[0] if len(self.clipping) == 1 else None
        return {
            "tokens": sum(max(1, len(found.samples)) for found in used) or self.backward_calls,
            "clipping": None if norm is None else {"norm": norm},
            "traffic": self.traffic.json(),
            "script": {
                "settings": self.settings,
                "backward_calls": self.backward_calls,
                **seen,
                **flags,
                **self.notes,
                **script,
            },
        }
