"""Small data sets and models, in the forms that the public scripts read. Their text is Python's own documentation."""

import json
import struct
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import diffusers
import huggingface_hub
import numpy as np
import torch
import transformers
from PIL import Image

LINES = [line.strip() for line in "\n".join(topics.values()).splitlines() if len(line.split()) > 3]
METRIC = """import datasets
import evaluate

class Accuracy(evaluate.Metric):
    def _info(self):
        features = datasets.Features({name: datasets.Value("int64") for name in ("predictions", "references")})
        return evaluate.MetricInfo(description="", citation="", features=features)

    def _compute(self, predictions, references):
        return {"accuracy": sum(map(int.__eq__, predictions, references)) / len(references)}
"""
random = np.random.default_rng(0)


def write(path: Path, content: str | bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def data_set(folder: Path, rows: list[dict[str, object]], *names: str) -> None:
    files = [{"split": split, "path": "rows.jsonl"} for split in ("train", "validation", "test")]
    configs = [{"config_name": name, "data_files": files} for name in ("default", *names)]
    write(folder / "README.md", f"---\nconfigs: {json.dumps(configs)}\n---\n")
    write(folder / "rows.jsonl", "\n".join(map(json.dumps, rows)))


def texts(out: Path) -> None:
    text = "\n".join(LINES * 3)
    write(out / "text/wikitext-2.txt", text)
    for name in ("train", "val", "z"):
        write(out / f"tokens/{name}.bin", np.frombuffer(text.encode(), np.uint8).astype(np.uint16).tobytes())
    pairs = list(zip(LINES[:600], LINES[600:], LINES[1200:], strict=False))
    write(out / "instructions.json", json.dumps([{"instruction": a, "output": b} for a, b, _ in pairs]))
    data_set(out / "lines", [{"text": a} for a, _, _ in pairs], "wikitext-2-v1")
    data_set(out / "pairs", [{"prompt": a, "chosen": f" {b}", "rejected": f" {c}"} for a, b, c in pairs])
    sentences = [{"sentence1": a, "sentence2": b, "label": len(c) % 2, "idx": 0} for a, b, c in pairs]
    data_set(out / "sentences", sentences, "mrpc")
    write(out / "metric/glue.py", METRIC)


def images(out: Path) -> None:
    captions = ["filepath\ttitle"]
    for split, count in (("train", 128), ("val", 16)):
        for index in range(count):
            path = out / f"images/{split}/{index % 4}/{index}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(random.integers(256, size=(6, 6, 3), dtype=np.uint8)).resize((64, 64)).save(path)
            captions.append(f"{path}\t{' '.join(filter(str.isalpha, LINES[index].split()))} {index}")
    write(out / "captions.tsv", "\n".join(captions))
    for name, count in (("train", 60000), ("t10k", 10000)):
        pixels, labels = random.bytes(count * 28 * 28), random.integers(10, size=count, dtype=np.uint8).tobytes()
        write(out / f"digits/{name}-images-idx3-ubyte", struct.pack(">4i", 2051, count, 28, 28) + pixels)
        write(out / f"digits/{name}-labels-idx1-ubyte", struct.pack(">2i", 2049, count) + labels)


def models(out: Path) -> None:
    wanted = ["*.json", "*.txt", "model.safetensors"]
    smol = out / "SmolLM2-135M"
    huggingface_hub.snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", local_dir=smol, allow_patterns=wanted)
    huggingface_hub.snapshot_download("google-bert/bert-base-cased", local_dir=out / "bert", allow_patterns=wanted[:2])
    huggingface_hub.snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", local_dir=out / "llama", allow_patterns=wanted[:2]
    )
    torch.manual_seed(0)
    small: dict[str, Any] = {
        "hidden_size": 48,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    llama = transformers.LlamaConfig(vocab_size=49152, tie_word_embeddings=True, **small)
    transformers.LlamaForCausalLM(llama).save_pretrained(out / "llama")  # type: ignore[no-untyped-call]
    transformers.BertModel(transformers.BertConfig(vocab_size=28996, **small)).save_pretrained(out / "bert")  # type: ignore[no-untyped-call]
    blocks = {"down_block_types": ["DownBlock2D", "AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D", "UpBlock2D"]}
    diffusers.UNet2DModel(16, block_out_channels=(32, 64), layers_per_block=1, **blocks).save_config(out / "unet")
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    diffusers.AutoencoderKL(block_out_channels=[8] * 4, norm_num_groups=4, **blocks).save_pretrained(out / "vae")
    vision = {"image_size": 32, "layers": 2, "width": 64, "patch_size": 8}
    clip = {"embed_dim": 32, "vision_cfg": vision, "text_cfg": {"width": 32, "heads": 2, "layers": 2}}
    write(out / "clip/open_clip_config.json", json.dumps({"model_cfg": clip}))


if __name__ == "__main__":
    for make in (texts, images, models):
        make(Path(sys.argv[1]))
