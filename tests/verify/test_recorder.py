"""The parts of the recorder that whole scripts on a CPU hardly bring into play."""

import json
import os
import subprocess
import sys

import pytest
import torch
from driver import ROOT
from torch import nn

PACKAGE = ROOT / "harness/python"
sys.path.insert(0, str(PACKAGE))

from isograd.pytorch.tensors import assemble, to_array  # noqa: E402
from isograd.record import facts, fp64, summaries  # noqa: E402
from isograd.record.holders import Holder, Part, flat_norm_error  # noqa: E402
from isograd.runtime.attach import for_ranks  # noqa: E402
from isograd.trace.steps import Region, StepReader, StepWriter  # noqa: E402

pytestmark = pytest.mark.every_release


@pytest.fixture
def settings(monkeypatch):
    """A GPU that has TF32. Afterwards PyTorch's settings are as they were."""
    monkeypatch.setattr(torch.cuda, "is_tf32_supported", lambda: True)
    backends = torch.backends
    owners = [backends, backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul]
    before = [owner.fp32_precision for owner in owners]
    yield
    torch.set_float32_matmul_precision("highest")
    backends.cudnn.allow_tf32 = True
    for owner, value in zip(owners, before, strict=True):
        owner.fp32_precision = value


@pytest.mark.parametrize(
    ("line", "module", "tf32"),
    [
        ("pass", nn.Linear, False),
        ("pass", nn.Conv1d, True),
        ("pass", nn.GRU, True),
        ("torch.backends.cuda.matmul.fp32_precision = 'tf32'", nn.Linear, True),
        ("torch.backends.cuda.matmul.allow_tf32 = True", nn.Linear, True),
        ("torch.backends.fp32_precision = 'tf32'", nn.Linear, True),
        ("torch.set_float32_matmul_precision('high')", nn.Linear, True),
        ("torch.backends.cudnn.conv.fp32_precision = 'ieee'", nn.Conv1d, False),
        ("torch.backends.cudnn.conv.fp32_precision = 'ieee'", nn.GRU, True),
        ("torch.backends.cudnn.allow_tf32 = False", nn.Conv1d, False),
    ],
)
def test_tf32_is_seen_however_a_script_sets_it(settings, line, module, tf32):
    exec(line)
    assert facts.hidden_precisions("cuda", [module(2, 2, 1)]) == ({"tf32"} if tf32 else set())


def test_a_setting_that_the_device_ignores_widens_no_tolerance(settings, monkeypatch):
    torch.set_float32_matmul_precision("medium")
    a, b = torch.randn(2, 128, 128, generator=torch.Generator().manual_seed(0))
    rounds = bool(((a @ b) - a.double() @ b.double()).abs().max() > 1e-2)
    assert facts.hidden_precisions("cpu", []) == ({"bf16"} if rounds else set())
    monkeypatch.setattr(facts, "_cpu_rounds", lambda *_: not rounds)
    assert facts.hidden_precisions("cpu", []) == (set() if rounds else {"bf16"})
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert facts.hidden_precisions("cuda", []) == set()


def test_the_engine_turns_off_the_tf32_that_a_container_forces():
    state = "print(torch.backends.cuda.matmul.allow_tf32, torch.backends.cuda.matmul.fp32_precision)"
    kernels = str(PACKAGE / "isograd/engines/pytorch/kernels.py")
    program = f"import runpy, torch; {state}; runpy.run_path({kernels!r})['configure_kernels'](); {state}"
    env = os.environ | {"TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "1"}
    lines = subprocess.check_output([sys.executable, "-c", program], env=env, text=True).splitlines()
    assert lines == ["True tf32", "False ieee"]


class OnFullDevice(torch.Tensor):
    """Stands for a tensor on a GPU that has no room for a copy. Only cpu() leaves it, and only for a block."""

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), options=None):
        result = super().__torch_function__(function, types, arguments, options or {})
        if function is torch.Tensor.cpu:
            assert result.numel() <= fp64.BLOCK
            return result.as_subclass(torch.Tensor)
        if isinstance(result, torch.Tensor):
            assert result.untyped_storage().data_ptr() == arguments[0].untyped_storage().data_ptr(), function
        return result


@pytest.mark.parametrize("shape", [(3, 5), (7, 11, 13), (1, 2, 300), (1000, 1)])
def test_fp64_copies_are_made_on_the_host_a_block_at_a_time(monkeypatch, shape):
    monkeypatch.setattr(fp64, "BLOCK", 100)
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0)).transpose(0, 1)
    assert fp64.square_sum(values.as_subclass(OnFullDevice)) == pytest.approx(values.double().square().sum(), 1e-14)
    rows = values.reshape(len(values), -1)
    assert fp64.row_norms(rows.as_subclass(OnFullDevice)) == pytest.approx(rows.double().norm(dim=1).tolist(), 1e-14)
    up, down = values.clone(), values.clone()
    fp64.nudge(up.as_subclass(OnFullDevice), 2**-10, seed=1)
    fp64.nudge(down.as_subclass(OnFullDevice), -(2**-10), seed=1)
    signs = ((up / values - 1) * 2**10).round()
    assert set(signs.flatten().tolist()) == {-1, 1}
    assert torch.equal(((down / values - 1) * 2**10).round(), -signs)


def test_the_hooks_wait_for_a_package_that_imports_pytorch_and_is_needed_by_it(tmp_path):
    (tmp_path / "torch.py").touch()
    (tmp_path / "spmd_types.py").write_text("import torch\nis_whole = True")
    hook = "when_torch_is_imported(lambda _: print(__import__('spmd_types').is_whole))"
    for first in ("torch", "spmd_types"):
        program = f"from isograd.runtime.attach import when_torch_is_imported; {hook}; import {first}"
        variables = {"PYTHONPATH": str(PACKAGE)}
        assert subprocess.check_output([sys.executable, "-B", "-c", program], cwd=tmp_path, env=variables) == b"True\n"


def test_the_error_of_pytorchs_norm_is_measured_on_a_flat_tensor_as_a_whole():
    flat = torch.nn.Parameter(torch.zeros(1 << 22))
    flat.grad = torch.full_like(flat, 0.1)
    holder = Holder(flat)
    holder.parts = [Part(name, Region.whole((1 << 21,)), start) for name, start in (("a", 0), ("b", 1 << 21))]
    exact = flat.grad.double().norm()
    assert flat_norm_error([holder]) == pytest.approx(float((flat.grad.norm() - exact).abs() / exact), rel=1e-6)
    assert flat_norm_error([holder]) > 1e-6


def test_a_gradient_that_a_skipped_step_had_too_is_still_written_once(tmp_path):
    writers = [StepWriter(tmp_path, 0, rank, lambda: None) for rank in range(2)]
    for skipped in (True, False):
        for writer in writers:
            writer.add("gradient", "unused", Region.whole((4,)), to_array(torch.ones(4)))
            writer.commit()
            if skipped:
                writer.drop("gradient", "unused")
    for writer in writers:
        writer.close({})
    assert torch.equal(assemble(StepReader(tmp_path, 0, 2).pieces("gradient", "unused"), (4,)), torch.ones(4))
    assert "crc32" in json.loads((tmp_path / "step-0/rank-1.json").read_text())["pieces"][0]


@pytest.mark.parametrize("seed", range(5))
def test_one_wrong_element_of_an_update_is_picked_among_larger_errors_that_rounding_explains(seed):
    random = torch.Generator().manual_seed(seed)
    before, update = torch.randn(2, 100_000, generator=random) * torch.tensor([[100], [1e-6]])
    wrong = int(torch.randint(len(before), (), generator=random))
    before[wrong] = 1e-3
    theirs = update + before * 2**-23
    theirs[wrong] += 1e-7
    assert wrong not in (theirs - update).abs().topk(10_000).indices
    assert wrong in summaries.update_misses(before, update, theirs)[1]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_])
def test_clipping_is_written_as_a_factor_or_a_limit_only_where_that_gives_every_bit(dtype, clip):
    gradient = torch.randn(5000, generator=torch.Generator().manual_seed(0)).to(dtype)
    parameter = nn.Parameter(torch.zeros_like(gradient))
    parameter.grad = gradient.clone()
    clip(parameter, 0.3)
    assert summaries.Clipping().of(gradient, parameter.grad) is not None
    parameter.grad[-1] = parameter.grad[-1].nextafter(torch.zeros((), dtype=dtype))
    assert summaries.Clipping().of(gradient, parameter.grad) is None


def test_a_reference_rank_gets_its_own_numbers_in_rank_0s_arguments():
    given = [
        "--world-size",
        "8",
        "--local_rank=0",
        "--batch",
        "8",
        "--lora_rank",
        "0",
        "--rank",
        "0",
        "trainer.devices=8",
    ]
    own = [
        "--world-size",
        "2",
        "--local_rank=1",
        "--batch",
        "8",
        "--lora_rank",
        "0",
        "--rank",
        "1",
        "trainer.devices=2",
    ]
    assert for_ranks(given, 8, 1, 2) == own
