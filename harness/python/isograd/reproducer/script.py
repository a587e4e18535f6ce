"""The text of a short script that trains as a case does, and checks what its finding is about."""

import math
import re
from pathlib import Path
from textwrap import indent
from types import SimpleNamespace

from isograd.trace.files import Json

MARK = "wrong:"
IMPORTS = {
    "copy.": "import copy",
    "gc.": "import gc",
    "os.": "import os",
    "nullcontext": "from contextlib import nullcontext",
    "Any": "from typing import Any",
    "torch.": "\nimport torch",
    "dist.": "import torch.distributed as dist",
    "F.": "import torch.nn.functional as F",
    "Tensor,": "from torch import Tensor",
    "nn.": "from torch import nn",
    "pipelining.": "from torch.distributed import pipelining",
    "init_device_mesh": "from torch.distributed.device_mesh import init_device_mesh",
    "fully_shard": "from torch.distributed.fsdp import fully_shard",
    "ZeroRedundancyOptimizer": "from torch.distributed.optim import ZeroRedundancyOptimizer",
    "DTensor)": "from torch.distributed.tensor import DTensor",
    "Replicate": "from torch.distributed.tensor import Replicate",
    "Shard": "from torch.distributed.tensor import Shard",
    "tp.": "from torch.distributed.tensor import parallel as tp",
    "StorageWeakRef": "from torch.multiprocessing.reductions import StorageWeakRef",
    "TorchDispatchMode": "from torch.utils._python_dispatch import TorchDispatchMode",
    "checkpoint(": "from torch.utils.checkpoint import checkpoint",
}
SCHEDULES = {
    "gpipe": "ScheduleGPipe(stages[0]",
    "1f1b": "Schedule1F1B(stages[0]",
    "interleaved": "ScheduleInterleaved1F1B(stages",
    "zero-bubble": "ScheduleInterleavedZeroBubble(stages",
}
DTYPES = {"bf16": "torch.bfloat16", "fp16": "torch.float16"}
LIVE = """class Live(TorchDispatchMode):
    storages = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # A wrapper such as DTensor comes back with its plain parts.
        result = op(*args, **(kwargs or {}))
        if type(result) is torch.Tensor:
            self.storages[StorageWeakRef(result.untyped_storage())] = result.untyped_storage().nbytes()
        return result

    def bytes(self):
        gc.collect()
        return sum(size for storage, size in self.storages.items() if not storage.expired())
"""


def why_no_script(job: Json) -> str | None:
    case = job["case"]
    if case.get("experts"):
        return "PyTorch has no layer for experts"
    if case.get("resume_from"):
        return "none is written for a case that resumes"
    return None if job["symptom"] else f"{job['finding']} is no fault that training alone would show"


def _lines(*lines: object) -> str:
    """Those that are text."""
    return "".join(f"{line.rstrip()}\n" if line else "\n" for line in lines if isinstance(line, str))


def _block(*lines: object) -> str:
    return indent(_lines(*lines), "    ")


class Script:
    """Only numbers and words of this file reach its code. Sizes are rounded up until the ranks divide them."""

    def __init__(self, case: Json, job: Json) -> None:
        placement = job["placement"]
        c = self.case = SimpleNamespace(**case)
        self.symptom: str = job["symptom"]
        self.finding, self.world = job["finding"], c.world
        self.device, self.backend = placement["device"], "nccl" if placement["backend"] == "nccl" else "gloo"
        self.leaks, self.checks_update = self.symptom == "memory", self.symptom == "update"
        self.compares = self.symptom in ("gradients", "update")
        self.updates = not self.leaks and (self.symptom != "gradients" or c.steps > 1)
        self.dp = c.dp_replicate * c.dp_shard * c.cp
        self.shards = c.dp_shard * c.cp if c.zero else 1
        self.is_fsdp, self.is_ddp = c.zero >= 2, self.dp > 1 and c.zero < 2
        self.attends, self.passes = "heads" in case, c.microbatches * c.accumulate
        self.is_tied = c.tied and (c.pp == 1 or (c.pp == 2 and c.chunks == 1))
        for size, parts in {"ffn": c.tp, "vocab": c.tp, "seq_len": 2 * c.cp * c.tp if c.sp or c.cp > 1 else 1}.items():
            setattr(c, size, math.ceil(case[size] / parts) * parts)
        self.rows = math.ceil(c.batch * c.cp / self.dp / self.passes) * self.passes
        c.layers = max(c.layers, c.pp * c.chunks)

    def text(self) -> str:
        body = self.body()
        imports = [line for word, line in IMPORTS.items() if re.search(rf"(?<![\w.]){re.escape(word)}", body)]
        title = f"{self.finding} under {self.case.layout}.\n\nRun: torchrun --nproc-per-node {self.world} reproduce.py"
        return f'"""{title}\n"""\n\n{_lines(*imports)}\n{body}'

    def body(self) -> str:
        ring = (Path(__file__).parent.parent / "engines/pytorch/ring.py").read_text()
        definitions = [
            self.case.cp > 1 and self.attends and ring[ring.index("_SEQUENCE =") :],
            self.attends and self._attention(),
            self._feed_forward(),
            self.leaks and LIVE,
        ]
        parts = "\n\n".join(part for part in definitions if part)
        return f"{self._start()}\n\n{parts}\n\n{self._model()}\n{self._parallelism()}\n{self._training()}"

    def _start(self) -> str:
        c = self.case
        degrees = {"pp": c.pp, "replicate": self.dp // self.shards, "shard": self.shards, "tp": c.tp}
        if not self.is_fsdp:
            degrees = {"pp": c.pp, "dp": self.dp, "tp": c.tp}
        axes = {name: degree for name, degree in degrees.items() if degree > 1}
        names = str(tuple(axes)).replace("'", '"')
        is_cuda = self.device == "cuda"
        return _lines(
            is_cuda and 'torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())',
            f'dist.init_process_group("{self.backend}")',
            bool(axes) and f'mesh = init_device_mesh("{self.device}", {tuple(axes.values())}, mesh_dim_names={names})',
            c.cp > 1
            and f'ring = init_device_mesh("{self.device}", {(self.world // c.cp // c.tp, c.cp, c.tp)}).get_group(1)',
            c.precision == "fp64" and "torch.set_default_dtype(torch.float64)",
            "torch.manual_seed(0)",
            c.dropout > 0
            and f"mask = (torch.rand({c.hidden}) >= {c.dropout}){self._moved()}  # Dropout's, held fixed.",
        )

    def _moved(self) -> str:
        return ".cuda()" if self.device == "cuda" else ""

    def _norm(self) -> str:
        return f"nn.{'RMSNorm' if self.case.is_llama else 'LayerNorm'}({self.case.hidden})"

    def _residual(self, name: str, layers: dict[str, str], update: list[str]) -> str:
        c = self.case
        own = [f"self.{key} = {layer}" for key, layer in {"norm": self._norm(), **layers}.items()]
        *before, result = update
        branch = "checkpoint(self.branch, x, use_reentrant=False)" if c.recompute else "self.branch(x)"
        return f"class {name}(nn.Module):\n" + _block(
            "def __init__(self):",
            _block("super().__init__()", *own),
            "",
            "def branch(self, x):",
            _block(
                "x = self.norm(x)", *before, f"return {result}{f' * mask / {1 - c.dropout:g}' if c.dropout else ''}"
            ),
            "",
            "def forward(self, x):",
            _block(f"return x + {branch}"),
        )

    def _linear(self, inputs: int, outputs: int, has_bias: bool = True) -> str:
        return f"nn.Linear({inputs}, {outputs}{'' if has_bias and not self.case.is_llama else ', bias=False'})"

    def _attention(self) -> str:
        c = self.case
        width = c.hidden // c.heads
        # A key's bias has no gradient to compare.
        layers = {name: self._linear(c.hidden, width * c.kv_heads, name == "v") for name in "kv"}
        layers = {
            "q": self._linear(c.hidden, width * c.heads),
            **layers,
            "out": self._linear(width * c.heads, c.hidden),
        }
        mixed = "F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)"
        if c.cp > 1:
            layers["ring"], mixed = "None", f"ring_attention(q, k, v, self.ring) if self.ring else {mixed}"
        heads = f"q, k, v = (f(x).unflatten(2, (-1, {width})).transpose(1, 2) for f in (self.q, self.k, self.v))"
        return self._residual("Attention", layers, [heads, f"x = {mixed}", "self.out(x.transpose(1, 2).flatten(2))"])

    def _feed_forward(self) -> str:
        c = self.case
        layers = {name: self._linear(c.hidden, c.ffn) for name in (("gate", "up") if c.is_llama else ("up",))}
        core = "F.silu(self.gate(x)) * self.up(x)" if c.is_llama else "F.gelu(self.up(x))"
        return self._residual("FeedForward", layers | {"out": self._linear(c.ffn, c.hidden)}, [f"self.out({core})"])

    def _model(self) -> str:
        c = self.case
        layer = "nn.Sequential(Attention(), FeedForward())" if self.attends else "FeedForward()"
        head = f"{self._norm()}, {self._linear(c.hidden, c.vocab, False)}"
        return _lines(
            f"layers = [{layer} for _ in range({c.layers})]",
            f"model = nn.Sequential(nn.Embedding({c.vocab}, {c.hidden}), *layers, {head}){self._moved()}",
            self.is_tied and "model[0].weight = model[-1].weight",
            self.compares and "alone = copy.deepcopy(model)",
        )

    def _tensor_parallelism(self) -> str:
        c = self.case
        enters, leaves = ("input_layouts=Shard(1)", "output_layouts=Shard(1)") if c.sp else ("", "")
        prefix = "*.*" if self.attends else "*"
        inputs = [*("qkv" if self.attends else ""), *(["gate"] if c.is_llama else []), "up"]
        plan = {"0": f"RowwiseParallel({', '.join(filter(None, ['input_layouts=Replicate()', leaves]))})"}
        plan |= {f"{prefix}.{name}": f"ColwiseParallel({enters})" for name in inputs}
        plan[f"{prefix}.out"] = f"RowwiseParallel({leaves})"
        if c.sp:
            plan |= dict.fromkeys([f"{prefix}.norm", str(c.layers + 1)], "SequenceParallel()")
        plan[str(c.layers + 2)] = f"ColwiseParallel({', '.join(filter(None, [enters, 'output_layouts=Replicate()']))})"
        return _lines(
            "plan = {",
            _block(*(f'"{path}": tp.{style},' for path, style in plan.items())),
            "}",
            'tp.parallelize_module(model, mesh["tp"], plan)',
            self.is_tied and "model[0].weight = model[-1].weight",
        )

    def _parallelism(self) -> str:
        c = self.case
        chunks = c.pp * c.chunks
        cuts = [0, *(1 + math.ceil(c.layers * i / chunks) for i in range(1, chunks)), c.layers + 3]
        sharding = 'mesh=mesh["replicate", "shard"]' if self.shards < self.dp else 'mesh=mesh["shard"]'
        sharding += "" if c.zero == 3 and c.pp == 1 else ", reshard_after_forward=False"
        inner = "part.module" if self.is_ddp else "part"
        replicas = 'device_mesh=mesh["dp"]' if c.tp > 1 else 'process_group=mesh.get_group("dp")'
        stage = (
            f'pipelining.PipelineStage(part, i, {chunks}, torch.device("{self.device}"), group=mesh.get_group("pp"))'
        )
        return _lines(
            c.tp > 1 and self._tensor_parallelism(),
            c.cp > 1 and self.attends and "for layer in layers:\n    layer[0].ring = ring",
            c.compile and "for layer in layers:\n    layer.compile(dynamic=False)",
            c.pp > 1 and f'cuts, own = {cuts}, range(mesh.get_local_rank("pp"), {chunks}, {c.pp})',
            "parts = [model[cuts[i] : cuts[i + 1]] for i in own]" if c.pp > 1 else "parts = [model]",
            self.is_fsdp and "for part in parts:",
            self.is_fsdp
            and _block(
                f"for unit in [*(child for child in part if child in layers), part]:\n    fully_shard(unit, {sharding})"
                if c.wraps_blocks
                else f"fully_shard(part, {sharding})"
            ),
            self.is_ddp and f"parts = [nn.parallel.DistributedDataParallel(part, {replicas}) for part in parts]",
            (self.compares or self.updates)
            and f"named = {{name: p for part in parts for name, p in {inner}.named_parameters()}}",
            self.updates and self._optimizers(),
            "",
            "",
            "def loss_of(logits, targets):",
            _block(f"return F.cross_entropy(logits.flatten(0, 1), targets.flatten()){self._share()}"),
            "",
            c.pp > 1 and "",
            c.pp > 1 and f"stages = [{stage} for part, i in zip(parts, own)]",
            c.pp > 1
            and f"schedule = pipelining.{SCHEDULES[c.schedule]}, {c.microbatches}, loss_fn=loss_of, scale_grads=False)",
        )

    def _share(self) -> str:
        return f" / {self.passes}" if self.passes > 1 else ""

    def _optimizers(self) -> str:
        c = self.case
        kind = "torch.optim.SGD" if c.optimizer == "sgd" else "torch.optim.AdamW"
        options = f"lr={c.lr}, weight_decay={c.weight_decay}, foreach=False"
        options += f", momentum={c.momentum}" if c.optimizer == "sgd" else ""
        sharded = f'ZeroRedundancyOptimizer(named.values(), {kind}, mesh.get_group("dp"), {options})'
        return _lines(
            f"optimizer = {sharded if c.zero == 1 else f'{kind}(named.values(), {options})'}",
            self.compares and f"optimizer_alone = {kind}(alone.parameters(), {options})",
        )

    def _passes(self) -> str:
        c = self.case
        rounds = c.accumulate if c.pp > 1 else self.passes
        work = "loss_of(parts[0](x), y).backward()"
        if c.pp > 1:
            work = f"schedule.step(*[x] * (0 in own), target=y if {c.pp * c.chunks - 1} in own else None)"
        if c.compiled_autograd:
            work = f'torch.compile(lambda: {work}, backend="{"inductor" if c.compile else "aot_eager"}")()'
            work = f"with torch._dynamo.config.patch(compiled_autograd=True):\n{_block(work)}"
        if self.is_ddp and c.pp > 1:
            # The schedule reduces in its last backward pass by itself.
            work = f"with {', '.join(f'parts[{i}].no_sync()' for i in range(c.chunks))}:\n{_block(work)}"
        elif self.is_ddp and rounds > 1:
            work = f"with parts[0].no_sync() if i < {rounds - 1} else nullcontext():\n{_block(work)}"
        replica = f"dist.get_rank(){f' // {c.tp * c.cp}' * (c.tp * c.cp > 1)} % {self.dp // c.cp}"
        cut = f".chunk({self.dp // c.cp}, 1)[{replica}]" if self.dp > c.cp else ""
        ends = f"torch.cat([pieces[ring.rank()], pieces[{2 * c.cp - 1} - ring.rank()]], 2)"
        return _lines(
            f"own_data = data{cut}",
            c.cp > 1 and f"pieces = own_data.chunk({2 * c.cp}, 2)\nown_data = {ends}",
            f"for i, (x, y) in enumerate(own_data.chunk({rounds}, 1)):" if rounds > 1 else "x, y = own_data",
            _block(work) if rounds > 1 else work,
            self.is_tied and c.pp > 1 and self.compares and self._tied_sum(),
        )

    def _tied_sum(self) -> str:
        local = ".to_local()" if self.is_fsdp or (self.case.tp > 1 and not self.is_ddp) else ""
        tied = f'named["0.weight" if 0 in own else "{self.case.layers + 2}.weight"]'
        return f'dist.all_reduce({tied}.grad{local}, group=mesh.get_group("pp"))'

    def _comparison(self, what: str, field: str) -> str:
        c = self.case
        has_dtensors = self.is_fsdp or (c.tp > 1 and not self.is_ddp)
        # Far above rounding, since only a plain fault is to be shown.
        tolerance = 0.1 if c.precision in DTYPES and field == "grad" else 1e-4
        own = f'wanted = wanted.chunk({c.tp}, int(got.shape[0] == wanted.shape[0]))[mesh.get_local_rank("tp")]'
        return "for name, p in named.items():\n" + _block(
            f"got, wanted = p.{field}, alone.get_parameter(name).{field}",
            field == "grad" and f'assert got is not None, f"{MARK} {{name}} has no gradient"',
            has_dtensors and "got = got.full_tensor() if isinstance(got, DTensor) else got",
            self.is_ddp and c.tp > 1 and f"if got.shape != wanted.shape:\n    {own}",
            "error = (got - wanted).norm() / wanted.norm()",
            f'assert error < {tolerance}, f"{MARK} {what} is off by {{error:.2g}} of one process\'s"',
            field == "grad" and self.updates and "wanted.copy_(got)",
        )

    def _training(self) -> str:
        c = self.case
        alone = "loss_of(alone(data[0]), data[1])"
        alone = f"({alone} * {self.passes})" if self.passes > 1 else alone
        work = _lines(
            self._passes(),
            self.compares and f"{alone}.backward()",
        )
        scopes = [f'torch.autocast("{self.device}", {DTYPES[c.precision]})'] if c.precision in DTYPES else []
        if scopes := scopes + ["Live()"] * self.leaks:
            work = f"with {', '.join(scopes)}:\n{_block(work)}"
        clips = self.updates and c.clip_norm > 0 and c.pp == c.tp == 1
        models = "[*parts, alone]" if self.compares else "parts"
        shape = 2, self.rows * self.dp // c.cp, c.seq_len
        return _lines(
            self.leaks and "held = []",
            f"for step in range({max(c.steps, 4) if self.leaks else c.steps}):",
            _block(
                "torch.manual_seed(step)",
                f"data = torch.randint({c.vocab}, {shape}){self._moved()}",
                self.updates and c.steps > 1 and "optimizer.zero_grad()",
                self.compares and c.steps > 1 and "alone.zero_grad()",
                work,
                self.compares and self._comparison("the gradient of {name}", "grad"),
                clips and f"for module in {models}:\n    nn.utils.clip_grad_norm_(module.parameters(), {c.clip_norm})",
                self.updates and "optimizer.step()",
                self.updates and self.compares and "optimizer_alone.step()",
                self.checks_update and self._comparison("{name}", "data"),
                self.leaks and "held.append(Live().bytes())",
            ),
            self.leaks and f'assert not held[1] < held[2] < held[3], f"{MARK} the tensors\' bytes grow: {{held}}"',
            "dist.destroy_process_group()",
        )
