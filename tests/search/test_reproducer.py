"""The scripts that shrink writes must pass where PyTorch is right, and fail where it is not."""

import os
import subprocess
import sys

import pytest
from driver import ROOT, torchrun

sys.path.insert(0, str(ROOT / "harness/python"))
from isograd.reproducer.script import Script, why_no_script

PLAIN = {
    **{"layout": "", "world": 4, "pp": 1, "dp_replicate": 1, "dp_shard": 1, "cp": 1, "tp": 1, "zero": 0},
    **{"wraps_blocks": True, "sp": False, "schedule": "1f1b", "chunks": 1, "microbatches": 1, "accumulate": 1},
    **{"recompute": False, "is_llama": False, "layers": 2, "hidden": 32, "ffn": 50, "vocab": 59, "tied": False},
    **{"precision": "fp32", "optimizer": "adamw", "lr": 0.003, "weight_decay": 0.1, "momentum": 0.9, "clip_norm": 0.25},
    **{"batch": 8, "seq_len": 9, "dropout": 0, "steps": 2, "compile": False, "compiled_autograd": False},
}
LLAMA = {"is_llama": True, "heads": 4, "kv_heads": 2}
GPT = {"heads": 4, "kv_heads": 4, "tied": True}
PIPELINE = {"pp": 2, "microbatches": 2}
ZERO_BUBBLE = PIPELINE | {"dp_replicate": 2, "schedule": "zero-bubble"}
LEAK = {"tp": 2, "recompute": True, "dropout": 0.1}
# The symptom, the keys, and whether PyTorch is at fault.
CASES = {
    "ddp": ("update", {"dp_replicate": 4, "accumulate": 2, "precision": "fp64"} | GPT, False),
    "zero-1": ("update", {"dp_shard": 4, "zero": 1, "optimizer": "sgd"}, False),
    "hsdp": ("update", {"dp_replicate": 2, "dp_shard": 2, "zero": 3, "precision": "bf16"} | LLAMA, False),
    "fsdp-tp": ("gradients", {"dp_shard": 2, "zero": 2, "tp": 2, "sp": True, "dropout": 0.1} | LLAMA, False),
    "ddp-tp": ("gradients", {"dp_replicate": 2, "tp": 2}, False),
    "tp": ("update", {"tp": 4, "recompute": True} | GPT, False),
    "cp": ("gradients", {"dp_shard": 2, "cp": 2, "zero": 3, "wraps_blocks": False} | LLAMA, False),
    "pp-ddp": ("gradients", PIPELINE | {"dp_replicate": 2, "schedule": "gpipe"} | GPT, False),
    "pp-fsdp": ("gradients", PIPELINE | {"dp_shard": 2, "zero": 3, "schedule": "interleaved", "chunks": 2}, False),
    "pp-tp": ("gradients", PIPELINE | {"tp": 2, "accumulate": 2, "schedule": "zero-bubble"}, False),
    "no-leak": ("memory", {"dp_shard": 2, "zero": 3} | LEAK | {"recompute": False}, False),
    "zero-bubble": ("gradients", ZERO_BUBBLE | LLAMA | {"steps": 1}, True),
    "leak": ("memory", {"dp_shard": 2, "zero": 3} | LEAK | LLAMA, True),
}


def job_of(symptom, keys):
    return {"finding": "x", "symptom": symptom, "case": PLAIN | keys, "placement": {"device": "cpu", "backend": "gloo"}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripts")
    for name, (symptom, keys, _) in CASES.items():
        (folder / name).write_text(Script(PLAIN | keys, job_of(symptom, keys)).text())
    command = [*torchrun(), "--nproc-per-node=4", ROOT / "tests/search/run_scripts.py", *CASES]
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return folder


@pytest.mark.parametrize("name", CASES)
def test_a_script_fails_only_where_pytorch_is_at_fault(folder, name):
    outcomes = {(folder / f"{name}.{rank}").read_text() for rank in range(4)} - {"passes"}
    assert bool(outcomes) == CASES[name][2], outcomes
    assert all("AssertionError: wrong:" in outcome for outcome in outcomes)
    assert "isograd" not in (folder / name).read_text()


def test_what_no_script_can_show_has_a_reason():
    assert why_no_script(job_of("gradients", {})) is None
    assert "experts" in why_no_script(job_of("gradients", {"experts": 8}))
    assert "resumes" in why_no_script(job_of("gradients", {"resume_from": "ddp=2"}))
    assert "training alone" in why_no_script(job_of(None, {}))
