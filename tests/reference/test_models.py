"""Hugging Face folders and token files. The checkpoints are small ones that transformers makes here."""

import json
import shutil
import subprocess

import numpy as np
import pytest
import torch
import transformers
from driver import BIN, NO_ROOM, check, isograd, run, run_cases
from safetensors.torch import load_file, save_file
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

VOCAB = 97
SIZES = {"vocab_size": VOCAB, "hidden_size": 48, "intermediate_size": 70, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 6, "num_key_value_heads": 3, "max_position_embeddings": 24}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 50.0, "beta_fast": 2.0}
ORIGINAL = {"original_max_position_embeddings": 20}
GPT2 = {"n_embd": 48, "n_layer": 2, "n_head": 6, "n_positions": 40, "bos_token_id": 0, "eos_token_id": 0}
QWEN_MOE = SIZES | {
    "num_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 11,
    "router_aux_loss_coef": 0.5,
}
# The config's class and keys, the dtype, and the largest file.
MODELS = {
    "llama3": ("Llama", SIZES | {"rope_parameters": LLAMA3 | ORIGINAL | {"rope_theta": 100.0}}, torch.bfloat16, "1GB"),
    "biases": ("Llama", SIZES | {"attention_bias": True, "mlp_bias": True, "head_dim": 10}, torch.float64, "1GB"),
    "linear": (
        "Llama",
        SIZES | {"rope_parameters": {"rope_type": "linear", "factor": 2.0}},
        torch.float8_e4m3fn,
        "1GB",
    ),
    "dynamic": ("Llama", SIZES | {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, torch.float32, "1GB"),
    "mistral": ("Mistral", SIZES | {"sliding_window": 32, "rms_norm_eps": 1e-3}, torch.float16, "20KB"),
    "qwen2": (
        "Qwen2",
        SIZES | {"rope_parameters": YARN | ORIGINAL, "tie_word_embeddings": True},
        torch.float32,
        "40KB",
    ),
    "mixtral": ("Mixtral", SIZES | {"num_local_experts": 6}, torch.bfloat16, "1GB"),
    "stacked": ("Mixtral", SIZES | {"num_local_experts": 3, "num_experts_per_tok": 1}, torch.float32, "1GB"),
    "qwen2-moe": ("Qwen2Moe", QWEN_MOE | {"shared_expert_intermediate_size": 20}, torch.float32, "1GB"),
    "qwen3-moe": (
        "Qwen3Moe",
        QWEN_MOE | {"norm_topk_prob": True, "mlp_only_layers": [0], "head_dim": 10},
        torch.float32,
        "90KB",
    ),
    "qwen3": ("Qwen3", SIZES | {"head_dim": 10, "attention_bias": True}, torch.float32, "1GB"),
    "gpt2": ("GPT2", GPT2 | {"vocab_size": VOCAB, "layer_norm_epsilon": 1e-3}, torch.float32, "1GB"),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    torch.manual_seed(0)
    for name, (family, keys, dtype, largest) in MODELS.items():
        model = transformers.AutoModelForCausalLM.from_config(getattr(transformers, f"{family}Config")(**keys))
        for parameter in model.parameters():
            parameter.data += torch.randn_like(parameter) / 8
        model.save_pretrained(root / name, max_shard_size=largest, save_original_format=name != "stacked")
        for path in (root / name).glob("*.safetensors"):
            save_file({key: values.to(dtype) for key, values in load_file(path).items()}, path)
    np.save(root / "ids.npy", np.random.default_rng(0).integers(VOCAB, size=500))
    return root


@pytest.fixture
def llama(models, tmp_path):
    return shutil.copytree(models / "llama3", tmp_path / "my model")


def edit(folder, **keys):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | keys))


def rewrite(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def refusal(*arguments, **options):
    done = isograd("plan", *arguments, **options)
    assert done.returncode == 2, done.stdout + done.stderr
    return done.stderr


def described(folder, *arguments, env=None):
    [case] = run(folder / "described", "--overwrite", *arguments, env=NO_ROOM | (env or {})).cases
    return case


@pytest.mark.parametrize("name", MODELS)
def test_the_oracle_computes_what_transformers_does(models, tmp_path, name):
    keys = {
        "model": str(models / name),
        "tokens": str(models / "ids.npy"),
        "precision": "fp64",
        "steps": 1,
        "seq_len": 32,
    }
    subprocess.run([BIN / "dump-reference", json.dumps(keys), tmp_path / "dump"], check=True, capture_output=True)
    ours = load_file(tmp_path / "dump")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        models / name, dtype=torch.float64, experts_implementation="eager"
    )
    weight = getattr(model.eval().config, "router_aux_loss_coef", 0)
    output = model(ours["0/inputs"], **({"output_router_logits": True} if weight else {}))
    logits, layers = output.logits, output.router_logits if weight else []
    # transformers pools the layers' counts, where isograd balances each layer by itself.
    balancing = sum(load_balancing_loss_func((own,), own.shape[1], model.num_experts_per_tok) for own in layers)
    losses = torch.nn.functional.cross_entropy(logits.transpose(1, 2), ours["0/targets"], reduction="none")
    (losses.sum() / ours["0/targets"].ge(0).sum() + weight * balancing / max(len(layers), 1)).backward()
    # transformers turns and normalises in fp32.
    torch.testing.assert_close(ours["0/losses"], losses, rtol=0, atol=2e-5)
    torch.testing.assert_close(
        ours["0/gradient/embed.weight"], model.get_input_embeddings().weight.grad, rtol=0, atol=1e-6
    )
    if layers:
        mixture, last = model.model.layers[1].mlp, "0/gradient/layers.1.moe"
        torch.testing.assert_close(ours[f"{last}.router.weight"], mixture.gate.weight.grad, rtol=0, atol=1e-6)
        torch.testing.assert_close(
            ours[f"{last}.experts.2.out.weight"], mixture.experts.down_proj.grad[2], rtol=0, atol=1e-6
        )
    assert ours["0/inputs"][0].numpy().tobytes() in np.load(models / "ids.npy").tobytes()


def test_checkpoints_pass_under_layouts_that_cut_them(models):
    cases = [
        {"matrix": {"model": ["biases", "qwen2", "gpt2"], "layout": ["fsdp=3", "tp=3"]}},
        {"matrix": {"model": ["stacked", "qwen2-moe", "qwen3-moe"], "layout": ["fsdp=3,ep=3", "tp=3"]}},
        {"model": "qwen3", "layout": "tp=3", "engine": "pytorch"},
        {"model": "mistral", "layout": "fsdp=3", "precision": "bf16"},
        {"model": "llama3/config.json", "layout": "fsdp=3", "hidden": 24},
    ]
    common = {"tokens": "ids.npy", "seq_len": 16, "steps": 2, "timed_steps": 0}
    result = run_cases(models, [common | case for case in cases], "--device", "cpu")
    assert result.status == 0, result.output
    assert ["seeded" in check(case, "init")["note"] for case in result.cases] == [False] * 14 + [True]


def test_the_hash_follows_the_contents_and_not_the_place(models, llama, tmp_path):
    def workload(model, *more):
        return described(tmp_path, "--model", model, "--set", "seq_len=16", *more)["workload"]

    first = workload(models / "llama3")
    assert workload(llama) == first
    assert workload(llama / "config.json", "--set", "lr=1e-4") != first
    rewrite(llama, lambda tensors: tensors["model.norm.weight"][3:4].add_(1))
    second = workload(llama)
    edit(llama, rms_norm_eps=1e-4)
    assert len({first, second, workload(llama)}) == 3

    whole = shutil.copytree(models / "mistral", tmp_path / "whole", ignore=shutil.ignore_patterns("model*"))
    shards = [load_file(path) for path in (models / "mistral").glob("*.safetensors")]
    save_file({key: values for shard in shards for key, values in shard.items()}, whole / "model.safetensors")
    assert len(shards) > 1
    assert workload(whole) == workload(models / "mistral")


def test_a_hub_name_is_found_in_the_cache_or_its_download_is_named(models, tmp_path):
    env = {"HF_HUB_CACHE": str(tmp_path)}
    assert "hf download some/tiny.v1 " in refusal("--model", "some/tiny.v1", env=env)
    repository = tmp_path / "models--some--tiny.v1"
    snapshot = shutil.copytree(models / "gpt2", repository / "snapshots/abc")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("abc")
    case = described(tmp_path, "--model", "some/tiny.v1", env=env)
    assert case["id"] == "native.tiny_v1.fp32.single"
    assert "--model some/tiny.v1 " in case["reproduce"]
    # As after loading only its tokenizer.
    (snapshot / "model.safetensors").unlink()
    assert "hf download" in refusal("--model", "some/tiny.v1", env=env)
    assert '"llama-tiny"' in refusal("--model", "lama-tiny", env=env)


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"model_type": "deepseek_v3"}, "deepseek_v3"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_scaling": {"type": "longrope"}}, "longrope"),
        ({"rope_scaling": {"type": "linear", "factor": 2, "mrope_section": [1]}}, "mrope_section"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"auto_map": {"AutoModel": "mine.Model"}}, "auto_map"),
        ({"layer_types": ["sliding_attention"]}, "layer_types"),
        ({"attention_bias": True}, "q_proj.bias"),
        ({"num_hidden_layers": 1}, "layers.1."),
        ({"intermediate_size": 71}, "[71, 48]"),
        ({"tie_word_embeddings": True}, "lm_head.weight"),
        ({"hidden_size": "wide"}, "hidden_size"),
    ],
)
def test_what_is_not_computed_is_refused_by_name(llama, keys, named):
    edit(llama, **keys)
    assert named in refusal("--model", llama)


def test_a_config_as_an_older_library_or_windows_saves_it_means_the_same(models, llama, tmp_path):
    config = json.loads((llama / "config.json").read_text())
    scaling = config.pop("rope_parameters")
    config |= {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling}
    (llama / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8-sig", newline="\r\n")
    assert (
        described(tmp_path, "--model", f"{llama}/")["workload"]
        == described(tmp_path, "--model", models / "llama3")["workload"]
    )


def test_weights_that_cannot_be_used_are_never_replaced_by_seeded_ones(models, llama):
    assert "sliding_window" in refusal("--model", models / "mistral", "--set", "seq_len=33")
    assert "40 positions" in refusal("--model", models / "gpt2", "--set", "seq_len=41")
    assert "hidden" in refusal("--model", llama, "--set", "hidden=96")
    assert "weights for 2" in refusal("--model", llama, "--set", "layers=3")
    rewrite(llama, lambda tensors: tensors.update({"model.norm.weight": torch.ones(48, dtype=torch.int8)}))
    assert "I8" in refusal("--model", llama)
    weights = llama / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-10])
    assert "cut short" in refusal("--model", llama)
    weights.rename(llama / "pytorch_model.bin")
    assert "pytorch_model.bin" in refusal("--model", llama)


def test_token_files_of_every_form_are_one_workload(tmp_path):
    ids = np.arange(600) % 250
    for dtype in ("uint8", "int16", "int32", "uint32", "int64"):
        np.save(tmp_path / f"{dtype}.npy", ids.astype(dtype))
    np.save(tmp_path / "rows.npy", ids.reshape(20, 30))
    ids.astype("uint16").tofile(tmp_path / "nano.bin")
    header = np.array([20240520, 1, 600] + [0] * 253, "int32")
    (tmp_path / "llmc.bin").write_bytes(header.tobytes() + ids.astype("uint16").tobytes())
    names = sorted(path.name for path in tmp_path.iterdir())
    np.save(tmp_path / "other.npy", ids[::-1])
    *same, other = run_cases(tmp_path, [{"tokens": name} for name in [*names, "other.npy"]], env=NO_ROOM).cases
    assert len({case["workload"] for case in same}) == 1
    assert other["workload"] != same[0]["workload"]


@pytest.mark.parametrize(
    ("name", "ids", "cut", "named"),
    [
        ("a.npy", np.r_[np.zeros(99, int), 259], 0, "the id 259 at position 99"),
        ("a.npy", np.r_[-100, np.zeros(99, int)], 0, "the id -100 at position 0"),
        ("a.npy", np.zeros(32, int), 0, "one row takes 33"),
        ("a.npy", np.zeros(99, int), 8, "cut short"),
        ("a.npy", np.zeros(99, int), 850, "cut short"),
        ("a.npy", np.zeros(99), 0, "<f8"),
        ("a.npy", np.zeros((9, 11), int).T, 0, "Fortran"),
        ("a.bin", np.zeros(99, "uint16"), 1, "cut short"),
        ("a.bin", np.zeros(0, "uint16"), 0, "0 tokens"),
        ("a.txt", np.zeros(99, "uint16"), 0, "data=FILE"),
    ],
)
def test_a_bad_token_file_gets_its_cause(tmp_path, name, ids, cut, named):
    path = tmp_path / name
    np.save(path, ids) if name.endswith(".npy") else ids.tofile(path)
    path.write_bytes(path.read_bytes()[: -cut or None])
    assert named in refusal("--model", "llama-tiny", "--set", f"tokens={path}")
