"""The reference against Hugging Face transformers and torch.optim, on the same weights and batches."""

import json
import re
import subprocess

import pytest
import torch
import transformers
from driver import BIN
from safetensors.torch import load_file


def dump(tmp_path, **keys):
    path = tmp_path / "reference.safetensors"
    done = subprocess.run([BIN / "dump-reference", json.dumps(keys), path], capture_output=True, text=True, check=True)
    return json.loads(done.stdout), load_file(path)


def under(tensors, prefix):
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def renamed(tensors, rules):
    result = {}
    for name, tensor in tensors.items():
        pattern, replacement = next(rule for rule in rules if re.match(rule[0], name))
        result[re.sub(pattern, replacement, name, count=1)] = tensor
    return result


def llama(config):
    settings = transformers.LlamaConfig(
        vocab_size=config["vocab"],
        hidden_size=config["hidden"],
        intermediate_size=config["ffn"],
        num_hidden_layers=config["layers"],
        num_attention_heads=config["heads"],
        num_key_value_heads=config["kv_heads"],
        rms_norm_eps=1e-5,
        tie_word_embeddings=config["tied"],
    )
    rules = [
        (r"embed", "model.embed_tokens"),
        (r"head\.norm", "model.norm"),
        (r"head", "lm_head"),
        (r"(layers\.\d+)\.attn\.norm", r"model.\1.input_layernorm"),
        (r"(layers\.\d+)\.attn\.([qkvo])\w*", r"model.\1.self_attn.\2_proj"),
        (r"(layers\.\d+)\.mlp\.norm", r"model.\1.post_attention_layernorm"),
        (r"(layers\.\d+)\.mlp\.out", r"model.\1.mlp.down_proj"),
        (r"(layers\.\d+)\.mlp\.(\w+)", r"model.\1.mlp.\2_proj"),
    ]
    return transformers.LlamaForCausalLM(settings), lambda tensors: renamed(tensors, rules)


def gpt2(config):
    settings = transformers.GPT2Config(
        vocab_size=config["vocab"],
        n_positions=64,
        n_embd=config["hidden"],
        n_inner=config["ffn"],
        n_layer=config["layers"],
        n_head=config["heads"],
        bos_token_id=None,
        eos_token_id=None,
    )
    rules = [
        (r"embed", "transformer.wte"),
        (r"position", "transformer.wpe"),
        (r"head\.norm", "transformer.ln_f"),
        (r"layers\.(\d+)\.attn\.norm", r"transformer.h.\1.ln_1"),
        (r"layers\.(\d+)\.mlp\.norm", r"transformer.h.\1.ln_2"),
        (r"layers\.(\d+)\.attn\.qkv", r"transformer.h.\1.attn.c_attn"),
        (r"layers\.(\d+)\.mlp\.up", r"transformer.h.\1.mlp.c_fc"),
        (r"layers\.(\d+)\.(\w+)\.out", r"transformer.h.\1.\2.c_proj"),
    ]

    def convert(tensors):
        tensors = dict(tensors)
        for name in [name for name in tensors if ".q." in name]:
            tensors[name.replace(".q.", ".qkv.")] = torch.cat(
                [tensors.pop(name.replace(".q.", f".{x}.")) for x in "qkv"]
            )
        # GPT-2's layers hold their matrices as [inputs, outputs].
        return renamed({n: t.t() if n.startswith("layers.") else t for n, t in tensors.items()}, rules)

    return transformers.GPT2LMHeadModel(settings), convert


def token_losses(logits, tensors):
    targets = tensors["0/targets"]
    return torch.nn.functional.cross_entropy(logits, targets.flatten(), reduction="none").view(targets.shape)


def assert_near(ours, theirs, limit, name):
    error = (ours - theirs).norm() / theirs.norm()
    assert error < limit, f"{name} is off by {error:.1e}"


# Transformers computes Llama's norms and rotations in fp32 whatever the model's dtype, which sets that limit.
@pytest.mark.parametrize(
    ("build", "keys", "limit"),
    [
        (llama, {"model": "llama-tiny"}, 1e-6),
        (llama, {"model": "llama-tiny", "tied": True, "kv_heads": 2, "seq_len": 19}, 1e-6),
        (gpt2, {"model": "gpt2-tiny"}, 1e-12),
    ],
)
def test_losses_and_gradients_match_transformers(tmp_path, build, keys, limit):
    config, tensors = dump(tmp_path, precision="fp64", steps=1, **keys)
    model, convert = build(config)
    parameters = dict(model.double().eval().named_parameters())
    weights = convert(under(tensors, "0/parameter/"))
    assert set(weights) == set(parameters)
    for name, parameter in parameters.items():
        parameter.data.copy_(weights[name])

    logits = model(tensors["0/inputs"]).logits.flatten(0, 1)
    torch.nn.functional.cross_entropy(logits, tensors["0/targets"].flatten()).backward()

    assert_near(tensors["0/losses"], token_losses(logits, tensors), limit, "losses")
    gradients = convert(under(tensors, "0/gradient/"))
    for name, parameter in parameters.items():
        assert_near(gradients[name], parameter.grad, limit, name)


def test_a_packed_row_is_its_documents_one_by_one(tmp_path):
    keys = {"precision": "fp64", "steps": 1, "batch": 2, "packing": True, "model": "gpt2-tiny"}
    config, tensors = dump(tmp_path, **keys)
    model, convert = gpt2(config)
    model.double().eval().load_state_dict(convert(under(tensors, "0/parameter/")), strict=False)
    documents = tensors["0/inputs"].flatten().tensor_split(tensors["0/positions"].flatten().eq(0).nonzero()[1:, 0])
    logits = torch.cat([model(document[None]).logits[0] for document in documents])
    assert len(documents) > 4
    assert_near(tensors["0/losses"], token_losses(logits, tensors), 1e-12, "losses")


def test_muon_matches_torch_optim(tmp_path, monkeypatch):
    config, tensors = dump(tmp_path, precision="fp64", steps=4, optimizer="muon", clip_norm=0, layers=1)
    weights = {name: w.clone() for name, w in under(tensors, "0/parameter/layers.").items() if w.dim() == 2}
    optimizer = torch.optim.Muon(weights.values(), weight_decay=config["weight_decay"], adjust_lr_fn="match_rms_adamw")
    # It would iterate in bf16, which could hide a wrong coefficient.
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    for step in range(3):
        for name, weight in weights.items():
            weight.grad = tensors[f"{step}/gradient/layers.{name}"]
        optimizer.param_groups[0]["lr"] = tensors[f"{step}/lr"].item()
        optimizer.step()
        for name, weight in weights.items():
            assert_near(tensors[f"{step + 1}/parameter/layers.{name}"], weight, 1e-13, name)
    assert len(weights) == 7


def test_the_mlp_matches_torch_functions(tmp_path):
    config, tensors = dump(tmp_path, model="mlp-tiny", precision="fp64", steps=1)
    weights = {name: tensor.requires_grad_() for name, tensor in under(tensors, "0/parameter/").items()}
    functional = torch.nn.functional

    def pair(prefix):
        return weights[f"{prefix}.weight"], weights[f"{prefix}.bias"]

    x = weights["embed.weight"][tensors["0/inputs"].flatten()]
    for prefix in (f"layers.{layer}.mlp" for layer in range(config["layers"])):
        hidden = functional.linear(
            functional.layer_norm(x, x.shape[1:], *pair(f"{prefix}.norm")), *pair(f"{prefix}.up")
        )
        x = x + functional.linear(functional.gelu(hidden, approximate="tanh"), *pair(f"{prefix}.out"))
    logits = functional.linear(functional.layer_norm(x, x.shape[1:], *pair("head.norm")), weights["head.weight"])
    functional.cross_entropy(logits, tensors["0/targets"].flatten()).backward()

    assert_near(tensors["0/losses"], token_losses(logits, tensors), 1e-12, "losses")
    for name, weight in weights.items():
        assert_near(tensors[f"0/gradient/{name}"], weight.grad, 1e-12, name)


@pytest.mark.parametrize("keys", [{"optimizer": "adamw"}, {"optimizer": "sgd"}, {"optimizer": "adamw", "clip_norm": 0}])
def test_optimizers_match_torch_optim(tmp_path, keys):
    config, tensors = dump(tmp_path, model="gpt2-tiny", precision="fp64", steps=7, **keys)
    weights = {name: tensor.clone() for name, tensor in under(tensors, "0/parameter/").items()}
    assert "embed.weight" in weights
    groups = [
        {"params": [w for w in weights.values() if w.dim() == 2], "weight_decay": config["weight_decay"]},
        {"params": [w for w in weights.values() if w.dim() == 1], "weight_decay": 0},
    ]
    if config["optimizer"] == "sgd":
        optimizer = torch.optim.SGD(groups, momentum=config["momentum"])
    else:
        optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))

    for step in range(6):
        for name, weight in weights.items():
            weight.grad = tensors[f"{step}/gradient/{name}"].clone()
        if "clip_norm" not in keys:
            assert torch.nn.utils.clip_grad_norm_(weights.values(), config["clip_norm"]) > config["clip_norm"]
        for group in optimizer.param_groups:
            group["lr"] = tensors[f"{step}/lr"].item()
        optimizer.step()
        for name, weight in weights.items():
            assert_near(tensors[f"{step + 1}/parameter/{name}"], weight, 1e-13, name)
