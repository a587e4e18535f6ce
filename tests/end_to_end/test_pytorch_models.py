"""What real and large models need of the pytorch engine: checkpoints, narrow messages, sketches and sharded loading."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from driver import BIN, ROOT, check, run_cases
from safetensors.torch import load_file, save_file

sys.path.insert(0, str(ROOT / "harness/python"))

from isograd.engines.pytorch.trainer import summed_loss
from isograd.pytorch.sketch import sketch_of

SMALL = {"engine": "pytorch", "layers": 2, "batch": 8, "seq_len": 16, "steps": 2, "timed_steps": 0}
PRECISIONS = {"fp32": {}, "bf16": {"precision": "bf16"}, "narrow": {"precision": "bf16", "comm_precision": "bf16"}}
MESSAGES = {
    f"{name}-{precision}": {"layout": layout} | PRECISIONS[precision]
    for name, layout, precisions in [
        ("fsdp", "fsdp=2", PRECISIONS),
        ("tp", "tp=2", ["bf16", "narrow"]),
        ("pp", "pp=2", ["bf16", "narrow"]),
        ("zero", "ddp=2,zero=1,accumulate=2", ["narrow"]),
    ]
    for precision in precisions
}
# The head's part on a rank is over 2^18 elements, and the matrices' sizes are no multiples of 256.
SKETCHED = {"layout": "tp=2", "layers": 1, "vocab": 9001, "seed": 5, "steps": 1}
SKETCHES = {
    "sketched": SKETCHED | {"sketch": True},
    "sketched-copies": {"layout": "pp=2", "model": "gpt2-tiny", "sketch": True},
    "native-sketched": SKETCHED | {"engine": "native", "sketch": True},
    "native-whole": SKETCHED | {"engine": "native"},
}
# With this vocabulary the cut falls inside the second layer.
BALANCED = {"balanced": {"layout": "pp=2,stages=balanced", "vocab": 800}}


def save_checkpoint(folder, config):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * (0.1 if parameter.dim() == 1 else 0.05)
    model.to(torch.bfloat16).save_pretrained(folder)
    return str(folder)


def save_confident_checkpoint(folder):
    """Each other word is just under half a unit in the last place of the first, so a running sum in fp32 drops it."""
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=30000, n_embd=32, n_layer=2, n_head=2, tie_word_embeddings=False)
    model = transformers.GPT2LMHeadModel(config)
    with torch.no_grad():
        model.transformer.ln_f.weight[0], model.transformer.ln_f.bias[0], model.lm_head.weight[0, 0] = 0, 1, 17
    model.save_pretrained(folder)
    return str(folder)


def checkpoint_cases(folder):
    """Tied heads, an odd vocabulary, biases on q, k and v alone, heads that do not fill the width, and a RoPE gain."""
    rope = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 8}
    qwen = transformers.Qwen2Config(
        vocab_size=101, hidden_size=48, intermediate_size=70, num_hidden_layers=2, num_attention_heads=9, head_dim=8,
        num_key_value_heads=3, tie_word_embeddings=True, max_position_embeddings=32, rope_parameters=rope,
    )  # fmt: skip
    gpt2 = transformers.GPT2Config(vocab_size=101, n_embd=48, n_layer=2, n_head=6, n_positions=32)
    qwen, gpt2 = save_checkpoint(folder / "qwen", qwen), save_checkpoint(folder / "gpt2", gpt2)
    confident = {"model": save_confident_checkpoint(folder / "confident"), "layout": "fsdp=2"}
    return {
        "confident": confident,
        "split-confident": confident | {"layout": "tp=2"},
        "native-confident": confident | {"engine": "native"},
        "qwen-fsdp": {"model": qwen, "layout": "fsdp=2,wrap=whole", "precision": "bf16"},
        "qwen-pp": {"model": qwen, "layout": "pp=2"},
        "qwen-tp": {"model": qwen, "layout": "tp=3", "precision": "fp64"},
        "gpt2-tp": {"model": gpt2, "layout": "tp=3,sp=on"} | PRECISIONS["narrow"],
    }


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """Each case's result and trace, by its name above."""
    folder = tmp_path_factory.mktemp("models")
    named = MESSAGES | SKETCHES | BALANCED | checkpoint_cases(folder)
    result = run_cases(folder, [SMALL | case | {"name": name} for name, case in named.items()], "--keep-traces")
    assert result.status == 0, result.output
    return {name: (case, result.folder / case["folder"]) for name, case in zip(named, result.cases, strict=True)}


def manifest(trace, step, rank=0):
    return json.loads((trace / f"step-{step}/rank-{rank}.json").read_text())


def test_every_case_is_judged_in_full(cases):
    for case, _ in cases.values():
        assert {check(case, name)["status"] for name in ("init", "loss", "gradients", "update")} == {"pass"}
    assert cases["qwen-tp"][0]["metrics"]["gradient_error"] < 1e-12


def head_tolerance(case):
    [head] = (entry for entry in case["gradients"] if entry["name"] == "head.weight")
    return head["relative_error"][0] / head["tolerance_used"][0]


@pytest.mark.parametrize(
    ("name", "lossy"), [("confident", True), ("split-confident", False), ("native-confident", False)]
)
def test_the_oracle_takes_on_the_error_of_pytorchs_softmax_only_where_the_subject_has_it(cases, name, lossy):
    case = cases[name][0]
    assert ("log_softmax" in check(case, "baseline")["note"]) == lossy
    assert head_tolerance(case) < 2e-5
    assert case["curve"][0]["reference_loss"] == cases["native-confident"][0]["curve"][0]["reference_loss"]


@pytest.mark.parametrize("factor", [1.0001, 2])
def test_a_bug_is_named_beside_the_error_of_pytorchs_softmax(cases, tmp_path, factor):
    trace = shutil.copytree(cases["confident"][1], tmp_path / "trace")
    for path in trace.glob("step-0/*.safetensors"):
        save_file(
            {key: values * factor if "gradient/" in key else values for key, values in load_file(path).items()}, path
        )
    done = subprocess.run([BIN / "isograd-judge", trace], capture_output=True, text=True)
    assert [finding["code"] for finding in json.loads(done.stdout)["findings"]] == ["gradient-scale"]


def test_a_stage_may_end_between_a_layers_parts(cases):
    first, second = ({piece["name"] for piece in manifest(cases["balanced"][1], 0, rank)["pieces"]} for rank in (0, 1))
    assert "layers.1.attn.q.weight" in first - second
    assert "layers.1.mlp.up.weight" in second - first


def moved(cases, name, operation):
    payloads = manifest(cases[name][1], 1)["traffic"]["payloads"]
    return sum(size for key, size in payloads.items() if key.endswith(f"/{operation}"))


def test_fsdp_gathers_matrices_in_bf16_and_reduces_in_fp32(cases):
    # The embedding, padded to two equal parts, and five norms. Each is gathered for forward and for backward.
    wide = 2 * (260 * 64 + 5 * 64)
    fp32, bf16, narrow = (moved(cases, f"fsdp-{precision}", "all_gather") for precision in PRECISIONS)
    assert narrow == fp32 / 2
    assert bf16 == narrow + 2 * wide
    assert len({moved(cases, f"fsdp-{precision}", "reduce_scatter") for precision in PRECISIONS}) == 1


def test_zero_1_gathers_in_bf16_and_reduces_in_fp32_once_a_step(cases):
    whole = moved(cases, "fsdp-fp32", "reduce_scatter")
    assert moved(cases, "zero-narrow", "reduce_scatter") == whole
    assert (moved(cases, "zero-narrow", "all_gather"), moved(cases, "zero-narrow", "broadcast")) == (whole / 2, 0)


def test_activations_and_their_gradients_halve(cases):
    stream = 8 * 16 * 64
    for operation in ("send", "receive"):
        assert [moved(cases, f"pp-{precision}", operation) for precision in ("bf16", "narrow")] == [
            4 * stream, 2 * stream,
        ]  # fmt: skip
    # Forward, the embedding and four parts end in a sum. Backward, those parts and the head do.
    loss_and_norm = moved(cases, "tp-bf16", "all_reduce") - 10 * 4 * stream
    assert 0 < loss_and_norm < stream / 2
    assert moved(cases, "tp-narrow", "all_reduce") == 10 * 2 * stream + loss_and_norm


@pytest.mark.parametrize("rank", [0, 1])
def test_both_writers_make_the_same_sketches(cases, rank):
    traces = [cases[name][1] for name in ("native-sketched", "native-whole")]
    theirs, whole = (load_file(trace / f"step-0/rank-{rank}.safetensors") for trace in traces)
    pieces = [piece for piece in manifest(traces[0], 0, rank)["pieces"] if piece.get("sketched")]
    assert {"head.weight", "layers.0.mlp.out.weight"} <= {piece["name"] for piece in pieces}
    for piece in pieces:
        name = piece["name"]
        own = sketch_of(whole[f"gradient/{name}"].view(piece["extent"]), name, piece["shape"], piece["offset"], 5)
        assert (own.sketch - theirs[f"sketch/{name}"]).norm() < 1e-13 * own.sketch.norm()
        assert torch.equal(own.sample, theirs[f"sample/{name}"])
        assert own.squares == pytest.approx(piece["sketched"]["squares"], 1e-13)
        assert own.norm == pytest.approx(piece["sketched"]["norm"], 1e-6)


def test_both_engines_write_the_same_parts_of_a_sketched_trace(cases):
    def contents(trace):
        files = [load_file(path) for path in trace.glob("step-0/*.safetensors")]
        return json.loads((trace / "trace.json").read_text())["version"], {key for file in files for key in file}

    version, keys = contents(cases["sketched"][1])
    assert (version, keys) == contents(cases["native-sketched"][1])
    assert version == 2
    assert [key for key in keys if key.startswith("parameter/") or key == "gradient/head.weight"] == []


def test_a_loss_that_is_widened_in_blocks_is_the_same():
    random = torch.Generator().manual_seed(0)
    logits = torch.randn(23, 11, generator=random).bfloat16().requires_grad_()
    targets = torch.randint(11, (23,), generator=random).masked_fill(torch.arange(23) < 6, -100)
    losses = [summed_loss(logits, targets, torch.float32, block) for block in (50, 1000)]
    assert losses[0].item() == pytest.approx(losses[1].item(), 1e-6)
    assert torch.equal(*(torch.autograd.grad(loss, logits)[0] for loss in losses))


ONE_OF_MANY_RANKS = """
import json, resource, sys, torch, torch.distributed as dist
from pathlib import Path
from torch.testing._internal.distributed.fake_pg import FakeStore
from isograd.engines.exporter import Exporter
from isograd.engines.pytorch.groups import GroupCache
from isograd.engines.pytorch.inputs import Inputs
from isograd.engines.pytorch.trainer import Trainer

config = {"engine": "pytorch", "model": "llama-8b", "layout": "fsdp=128,tp=4", "precision": "bf16", "batch": 128}
config |= {"seq_len": 8, "layers": 8}
exporter = Exporter(sys.argv[1], lambda: None)
exporter.write_inputs(config, Path("inputs"))
inputs = Inputs(Path("inputs"), config, exporter)
dist.init_process_group("fake", store=FakeStore(), rank=5, world_size=512)
trainer = Trainer(inputs, inputs.layout, GroupCache("cpu").of(inputs.layout), torch.device("cpu"))
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
worker = Path(f"/proc/{exporter._process.pid}/status").read_text().split("VmHWM:")[1].split()[0]
print(json.dumps([trainer.state_bytes()["parameter_bytes"], peak, int(worker) * 1024]))
"""


def test_a_rank_of_a_large_model_reads_and_holds_only_its_shard(tmp_path):
    """Eight layers of llama-8b are 11 GB, and its embedding alone is 2.1 GB. The other ranks are PyTorch's fakes."""
    program = f"import sys; sys.path.insert(0, {str(ROOT / 'harness/python')!r})\n{ONE_OF_MANY_RANKS}"
    output = subprocess.check_output([sys.executable, "-B", "-c", program, BIN / "isograd-worker"], cwd=tmp_path)
    held, own_peak, workers_peak = json.loads(output)
    assert held == pytest.approx(11.18e9 / 512, rel=0.01)
    assert max(own_peak, workers_peak) < 1.5e9
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.safetensors")) < 1e6
