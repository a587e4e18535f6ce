"""The fused kernels, bf16 messages and balanced stages, on real ranks."""

import pytest
from driver import check, isograd, run_cases

QUICK = {"steps": 2, "timed_steps": 0}


def passing(folder, cases, **options):
    result = run_cases(folder, [QUICK | case for case in cases], **options)
    assert result.status == 0, result.output
    assert {check(case, "traffic")["status"] for case in result.cases} == {"pass"}
    return result.cases


def test_plain_and_fused_kernels_both_pass_and_round_differently(tmp_path):
    keys = {"layout": "tp=2", "dropout": 0.1}
    cases = passing(
        tmp_path,
        [
            keys | {"precision": precision, "kernels": kind}
            for precision in ("fp32", "bf16")
            for kind in ("fused", "plain")
        ],
    )
    errors = {tuple(gradient["relative_error"][0] for gradient in case["gradients"]) for case in cases}
    assert len(errors) == 4


def test_bf16_messages_pass_and_halve_a_pipelines_traffic(tmp_path):
    narrow = {"precision": "bf16", "comm_precision": "bf16"}
    cases = passing(
        tmp_path,
        [
            {"precision": "bf16", "layout": "pp=2"},
            narrow | {"layout": "pp=2"},
            narrow | {"layout": "tp=2", "freeze": ["*.k.weight", "*.norm.weight"]},
            narrow | {"layout": "tp=2,sp=on,recompute=on", "model": "gpt2-tiny", "dropout": 0.1, "seq_len": 17},
            narrow | {"layout": "fsdp=2", "model": "gpt2-tiny"},
        ],
    )
    wide, halved = (case["ranks"][0]["bytes_sent"] for case in cases[:2])
    assert halved == pytest.approx(wide / 2, rel=1e-3)


def test_balanced_stages_may_cut_a_layer_or_leave_the_head_alone(tmp_path):
    cuts = {
        "1.5+0.5": {"model": "llama-tiny", "layers": 2, "vocab": 300, "ffn": 64},
        "2+0": {"model": "gpt2-tiny", "layers": 2, "vocab": 2000},
    }
    layout = "pp=2,stages=balanced,schedule=zero-bubble"
    for cut, keys in cuts.items():
        plan = isograd("plan", "--layout", layout, *(f"--set={key}={value}" for key, value in keys.items()))
        assert f"layers cut {cut}." in " ".join(plan.stdout.split()), plan.stdout + plan.stderr
    passing(tmp_path, [keys | {"layout": layout, "precision": "fp64"} for keys in cuts.values()])


def test_sgd_without_momentum_holds_no_state_and_resumes(tmp_path):
    [case] = passing(
        tmp_path, [{"layout": "fsdp=2", "resume_from": "tp=2", "optimizer": "sgd", "momentum": 0, "steps": 3}]
    )
    assert [rank["optimizer_bytes"] for rank in case["ranks"]] == [0, 0]


def test_ranks_with_two_threads_pass(tmp_path):
    keys = {"layout": "tp=2", "layers": 1, "batch": 32, "steps": 1}
    passing(
        tmp_path,
        [keys | {"precision": precision} for precision in ("fp32", "bf16")],
        env={"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "passive"},
    )
