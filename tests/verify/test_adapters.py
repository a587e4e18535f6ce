"""Each adapter, under the real hooks and recorder, in this process. The other ranks are PyTorch's fakes.

CI has none of the other frameworks, so small classes stand in for them. scripts/frameworks runs the real ones.
"""

import gc
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.attention import flex_attention as flex
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import checkpoint

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "harness/python"))

from isograd.pytorch.tensors import assemble
from isograd.record.adapters import ADAPTERS, torchtitan
from isograd.record.hooks import Hooks
from isograd.record.models import Models
from isograd.record.noise import Noise
from isograd.record.recorder import Recorder
from isograd.record.reference import ReferenceRun, Rerun
from isograd.record.runs import ParallelRun
from isograd.trace.files import read_json, write_json
from isograd.trace.findings import Code
from isograd.trace.steps import StepReader

pytestmark = pytest.mark.every_release

NAMES = {"0.weight", "0.bias", "1.weight", "1.bias"}
INPUTS = torch.arange(12.0).view(3, 4) / 12


class Stopped(Exception):
    pass


def stop(reason):
    raise Stopped(reason)


class Recording:
    """Hooks PyTorch as `verify` does, and on exit puts back what that has changed."""

    PATCHED = (torch, torch.autograd, F, nn.utils, nn.utils.clip_grad, nn.Module, torch.optim.Optimizer)

    def __init__(self, trace, run=None):
        self.trace, self.run, self.ending = trace, run or ParallelRun(trace, 0, range(9), Mock(), stop), {}

    def __enter__(self):
        gc.collect()
        self.attributes = [(owner, dict(vars(owner))) for owner in (*self.PATCHED, torch.amp.GradScaler)]
        holders = (nn.modules.module, sys.modules["torch.optim.optimizer"])
        tables = (table for holder in holders for name, table in vars(holder).items() if name.startswith("_global_"))
        self.tables = [(table, dict(table)) for table in tables if isinstance(table, dict)]
        self.recorder = Recorder(self.run, Models([kind() for kind in ADAPTERS]), Noise([]), self.ending.update)
        Hooks(self.recorder, lambda: None).install()
        return self

    def __exit__(self, error, *_):
        try:
            if error is None:
                self.recorder.finish()
        finally:
            self.recorder._collectives.close()
            for owner, attributes in self.attributes:
                for name in (name for name, value in attributes.items() if vars(owner).get(name) is not value):
                    setattr(owner, name, attributes[name])
            for table, hooks in self.tables:
                table.clear()
                table.update(hooks)
            torch._dynamo.reset()

    def manifest(self, step=0):
        return read_json(self.trace / f"step-{step}/rank-0.json")

    def script(self, step=0):
        return self.manifest(step)["script"]

    def names(self, kind, step=0):
        return StepReader(self.trace, step, 1).names(kind)

    def tensor(self, kind, name, shape=(4, 4)):
        return assemble(StepReader(self.trace, 0, 1).pieces(kind, name), shape)

    def extent(self, name, step=0):
        return next(piece["extent"] for piece in self.manifest(step)["pieces"] if piece["name"] == name)


def one_process(trace, headroom=1, precision="fp32"):
    """The run that follows the parallel run in `trace`."""
    write_json(trace / "trace.json", {"script": {"world_size": 1, "precision": precision}})
    return Recording(
        trace / "one-process/plain", ReferenceRun(trace, Rerun("plain", headroom=headroom), range(9), Mock(), stop)
    )


@pytest.fixture
def recording(tmp_path):
    return Recording(tmp_path)


@pytest.fixture
def world():
    yield lambda size: dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    dist.destroy_process_group()


def make_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))


def replicated(model, **options):
    """The fake group's all-reduce returns nothing, which DDP refuses."""
    wrapper = DistributedDataParallel(model, init_sync=False, **options)
    wrapper.register_comm_hook(None, noop_hook)
    return wrapper


def train(model, optimizer=None, steps=1, call=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        (call or model)(INPUTS).sum().backward()
        optimizer.step()


def true_gradient():
    model = make_model()
    return torch.autograd.grad(model(INPUTS).sum(), model[0].weight)[0]


def test_no_adapter_claims_a_plain_model(recording):
    with recording:
        train(nn.ModuleDict({"module": (model := make_model()), "other": nn.ReLU()}), call=model, steps=2)
    assert recording.names("gradient") == {f"module.{name}" for name in NAMES}
    assert torch.equal(recording.tensor("gradient", "module.0.weight"), true_gradient())
    assert [recording.ending[key] for key in ("steps", "layout", "skipped")] == [2, "custom", 0]
    assert recording.script()["backward_calls"] == 1


@pytest.mark.parametrize("kind", CheckpointImpl)
def test_checkpointing_keeps_names_and_recomputing_is_no_pass(recording, kind):
    with recording:
        model = make_model()
        model[1] = checkpoint_wrapper(model[1], kind)
        train(model)
    assert recording.names("gradient") == NAMES
    assert (len(recording.script()["passes"]), recording.script()["backward_calls"]) == (1, 1)


def test_checkpointing_a_whole_model_makes_one_pass(recording):
    with recording:
        model = make_model()
        train(model, call=lambda inputs: checkpoint(model, inputs, use_reentrant=False, early_stop=False))
        assert len(recording.recorder.step.passes) == 1


def test_compile_keeps_a_modules_names(recording):
    with recording:
        train(torch.compile(make_model(), backend="eager"))
    assert recording.names("gradient") == NAMES
    assert torch.equal(recording.tensor("gradient", "0.weight"), true_gradient())


def test_compile_takes_a_function_of_samples_for_a_pass_and_a_loss_for_none(recording):
    with recording:
        model = make_model()
        forward = torch.compile(backend="eager")(lambda inputs: model(inputs))
        loss = torch.compile(lambda outputs: outputs.square(), backend="eager")
        train(model, call=lambda inputs: loss(forward(inputs)))
    [found] = recording.script()["passes"]
    assert (len(found["inputs"][0]["views"][0]), found["derived"]) == (len(INPUTS), False)


def test_ddp_keeps_names_and_gives_its_degree(recording, world):
    world(4)
    with recording:
        train(replicated(make_model()))
    assert (recording.names("gradient"), recording.ending["layout"]) == (NAMES, "ddp=4")


def test_ddp_has_only_this_ranks_part_of_a_sharded_optimizer_recorded(recording, world):
    world(2)
    with recording:
        model = make_model()
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
        train(model, optimizer)
    assert recording.names("gradient") == {"0.weight", "0.bias"}


def test_ddp_hides_tensor_parallel_parameters_that_are_still_followed(recording, world):
    world(4)
    with recording:
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        model = parallelize_module(make_model(), mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
        train(replicated(model, device_mesh=mesh["dp"]), steps=2)
    assert (recording.names("gradient", step=1), recording.extent("0.weight", step=1)) == (NAMES, [2, 4])
    assert (recording.ending["layout"], recording.script()["peers"]) == ("ddp=2,tp=2", [0, 1])


@pytest.mark.parametrize(("shape", "layout", "rows"), [((4,), "fsdp=4", 1), ((2, 2), "ddp=2,fsdp=2", 2)])
def test_fsdp_gives_its_degrees_and_its_shards_even_after_an_evaluation(recording, world, shape, layout, rows):
    world(4)
    with recording:
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
        model = fully_shard(make_model(), mesh=mesh, reshard_after_forward=False)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with torch.no_grad():
            model(INPUTS)
        assert not isinstance(model[0].weight, DTensor)
        train(model, optimizer)
    assert recording.names("gradient") == NAMES
    assert (recording.ending["layout"], recording.extent("0.weight")) == (layout, [rows, 4])


def test_fsdp_computes_with_the_parallel_runs_weights_and_not_its_gathered_copies(recording, world, tmp_path):
    with recording:
        train(make_model())
    world(1)
    with one_process(tmp_path) as rerun:
        model = fully_shard(make_model(seed=1), mesh=init_device_mesh("cpu", (1,)), reshard_after_forward=False)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model.unshard()
        train(model, optimizer)
    assert torch.equal(rerun.tensor("gradient", "0.weight"), true_gradient())


def test_pipelinings_trial_forward_is_no_pass(recording, world):
    world(1)
    with recording:
        model = make_model()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        calls = []
        model.register_forward_hook(lambda *_: calls.append(None))
        stage = pipelining.PipelineStage(model, 0, 1, torch.device("cpu"))
        pipelining.ScheduleGPipe(stage, 3, loss_fn=F.mse_loss).step(INPUTS, target=INPUTS)
        optimizer.step()
        assert len(calls) > len(recording.recorder.step.passes) == 3


def train_scaled(overflows, fused=False, kind=torch.amp.GradScaler, iterations=3):
    """Returns the scale at the end, and the largest gradient that backward brought to the model."""
    model, seen = make_model(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=fused)
    scaler = kind("cpu", init_scale=64)
    for iteration in range(iterations):
        optimizer.zero_grad()
        outputs = model(INPUTS)
        outputs.register_hook(lambda gradient: seen.append(float(gradient.max())))
        scaler.scale(outputs.sum()).backward()
        if iteration in overflows:
            model[0].bias.grad.fill_(torch.inf)
        scaler.step(optimizer)
        scaler.update()
    return scaler.get_scale(), max(seen)


class DerivedScaler(torch.amp.GradScaler):
    def step(self, optimizer):
        return super().step(optimizer)


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"kind": DerivedScaler}])
def test_a_grad_scalers_skipped_step_is_forgotten(recording, options):
    with recording:
        train_scaled({0}, **options)
    assert (recording.ending["steps"], recording.ending["skipped"], len(recording.script()["passes"])) == (2, 1, 1)
    assert read_json(recording.trace / "skips/rank-0.json") == [[True, False, False]]


@pytest.mark.parametrize("headroom", [1, 8])
def test_a_grad_scaler_in_one_process_skips_the_same_steps_and_has_headroom(recording, tmp_path, headroom):
    with recording:
        assert train_scaled({0}) == (32, 64)
    with one_process(tmp_path, headroom, "fp16") as rerun:
        assert train_scaled(set()) == (32, 64 / headroom)
    assert torch.equal(rerun.tensor("gradient", "0.weight"), true_gradient())
    assert not rerun.script()["rescaled"]


@pytest.mark.parametrize(("parallel", "own", "status"), [({1}, set(), "fail"), (set(), {1}, "error")])
def test_a_grad_scaler_that_overflows_in_only_one_fp32_run_stops_it(recording, tmp_path, parallel, own, status):
    with recording:
        train_scaled(parallel)
    with pytest.raises(Stopped) as stopped, one_process(tmp_path):
        train_scaled(own)
    assert [stopped.value.args[0][key] for key in ("code", "status")] == [Code.NON_FINITE.value, status]


@pytest.mark.parametrize(("other_rank", "code"), [([[False]], Code.SKIPS_DIFFER), ([], Code.NO_STEP)])
def test_a_grad_scaler_that_skips_alone_or_always_stops_the_run(recording, other_rank, code):
    write_json(recording.trace / "skips/rank-1.json", other_rank)
    with pytest.raises(Stopped) as stopped, recording:
        train_scaled({0}, iterations=1)
    assert stopped.value.args[0]["code"] == code.value


class DeepSpeedEngine(nn.Module):
    """Keeps master weights and gradients to itself, and clips inside its step."""

    basic_optimizer, dp_world_size = None, 1

    def __init__(self, module, overflows=()):
        super().__init__()
        self.module, self.loss, self.overflows = module, nn.MSELoss(), list(overflows)
        for parameter in module.parameters():
            parameter.master = parameter.detach().double()
        self.optimizer = torch.optim.SGD([parameter.master for parameter in module.parameters()], 0.5)
        self.get_lr, self.gradient_clipping, self.zero_optimization_stage = lambda: [0.5], lambda: 0.01, lambda: 2
        self.fp16_enabled, self.get_global_grad_norm = lambda: True, lambda: self.norm

    def forward(self, inputs):
        return self.module(inputs)

    def run_step(self):
        self(INPUTS).sum().backward()
        for parameter in self.parameters():
            parameter.master.grad, parameter.grad = parameter.grad.double(), None
        parameter.master.grad *= self.overflows.pop() if self.overflows else 1
        self._take_model_step()

    def _take_model_step(self):
        self.norm = nn.utils.clip_grad_norm_(self.optimizer.param_groups[0]["params"], 0.01)
        self.optimizer.overflow = not self.norm.isfinite()
        if not self.optimizer.overflow:
            self.optimizer.step()


def test_deepspeeds_engine_is_read_and_written_through_its_own_calls_and_skips_alike(recording, tmp_path, monkeypatch):
    utils = SimpleNamespace(
        safe_get_full_fp32_param=lambda parameter: parameter.master,
        safe_get_full_grad=lambda parameter: parameter.master.grad,
        safe_set_full_fp32_param=lambda parameter, values: parameter.master.copy_(values),
        safe_set_full_grad=lambda parameter, values: parameter.master.grad.copy_(values),
    )
    zero = SimpleNamespace(GatheredParameters=lambda *_, **__: nullcontext())
    monkeypatch.setitem(sys.modules, "deepspeed", SimpleNamespace(utils=utils, zero=zero))

    def run(run, model, overflows=()):
        kind = type("Engine", (DeepSpeedEngine,), {})
        module = SimpleNamespace(DeepSpeedEngine=kind, clip_grad_norm_=print)
        monkeypatch.setitem(sys.modules, "deepspeed.runtime.engine", module)
        with run:
            engine = kind(model, overflows)
            engine.run_step()
            engine.run_step()
            return engine.module[0].weight.master.clone(), float(engine.norm)

    weight, norm = run(recording, make_model(), [torch.inf])
    assert (recording.names("parameter"), recording.ending["skipped"], recording.ending["steps"]) == (NAMES, 1, 1)
    assert torch.equal(recording.tensor("gradient", "0.weight"), true_gradient().double())
    script = recording.script()
    assert (script["backward_calls"], script["settings"]["0.bias"]["lr"]) == (0, [0.5])
    assert recording.manifest()["clipping"] == {"norm": norm}
    assert torch.equal(run(one_process(tmp_path, precision="fp16"), make_model(seed=1))[0], weight)


class MegatronLayer(nn.Linear):
    """One rank's part of a gate and an up projection."""

    __module__ = "megatron.core.layers"

    def __init__(self, number):
        super().__init__(4, 4, bias=False)
        self.layer_number = number
        vars(self.weight).update(tensor_model_parallel=True, partition_dim=0, partition_stride=2)


class MegatronLastStage(nn.Module):
    __module__ = "megatron.core.models"

    def __init__(self):
        super().__init__()
        self.pre_process, self.layers, self.output_layer = (
            False,
            nn.ModuleList([MegatronLayer(3)]),
            nn.Linear(4, 4, False),
        )
        self.output_layer.weight.shared_embedding = True

    def forward(self, tokens):
        return self.output_layer(self.layers[0](tokens))


def test_megatrons_stage_has_the_whole_models_names_and_shapes_and_reads_no_samples(recording, world, monkeypatch):
    world(2)
    state = SimpleNamespace(get_tensor_model_parallel_group=lambda: dist.group.WORLD)
    monkeypatch.setitem(sys.modules, "megatron.core.parallel_state", state)
    with recording:
        train(MegatronLastStage())
    assert recording.names("gradient") == {"layers.2.weight", "embedding.word_embeddings.weight"}
    piece = next(piece for piece in recording.manifest()["pieces"] if piece["name"] == "layers.2.weight")
    assert (piece["shape"], piece["extent"], recording.script()["peers"]) == ([2, 4, 4], [2, 2, 4], [0, 1])
    assert [found["derived"] for found in recording.script()["passes"]] == [True]


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_the_stand_in_for_torchtitans_attention_computes_what_flex_attention_does():
    query, key, value = (torch.randn(2, heads, 8, 16, generator=torch.manual_seed(heads)) for heads in (4, 2, 2))
    documents = torch.tensor([[0, 0, 0, 1, 1, 1, 1, 1], [0, 1, 1, 1, 1, 2, 2, 2]])
    mask = flex.create_block_mask(
        lambda b, h, i, j: (i >= j) & (documents[b, i] == documents[b, j]), 2, None, 8, 8, "cpu"
    )
    options = {
        "block_mask": mask,
        "score_mod": None,
        "scale": None,
        "enable_gqa": True,
        "return_aux": flex.AuxRequest(),
    }
    own, _ = torchtitan._dense_attention(query, key, value + 1, **options)
    torch.testing.assert_close(own, flex.flex_attention(query, key, value + 1, **options)[0])


@pytest.mark.parametrize(
    ("stages", "total", "batches"), [(1, -1, (4, 4)), (2, -1, (1, 4)), (2, 16, (1, 8)), (1, 32, (4, 8))]
)
def test_torchtitans_reference_fetches_the_batches_that_each_rank_did(stages, total, batches):
    degrees = dict.fromkeys(("context_parallel", "data_parallel_replicate", "expert_parallel"), 1)
    degrees |= {"tensor_parallel": 2, "pipeline_parallel": stages, "data_parallel_shard": -1}
    layout = SimpleNamespace(
        pipeline_parallel_microbatch_size=1, **{f"{axis}_degree": n for axis, n in degrees.items()}
    )
    training = SimpleNamespace(local_batch_size=4, global_batch_size=total)
    torchtitan._fit_reference(
        SimpleNamespace(ranks=1, judged_ranks=8), SimpleNamespace(parallelism=layout, training=training)
    )
    assert (training.local_batch_size, training.global_batch_size) == batches
    assert layout.tensor_parallel_degree == layout.pipeline_parallel_degree == 1


class FairScaleOss(torch.optim.Optimizer):
    """Updates and clips the first layer alone, as if another rank had the rest."""

    def __init__(self, model):
        super().__init__(model.parameters(), {})
        self.optim = torch.optim.SGD(model[0].parameters(), 0.1)

    def clip_grad_norm(self, max_norm):
        for parameter in self.optim.param_groups[0]["params"]:
            parameter.grad *= max_norm / 8
        return torch.tensor(8.0)

    def step(self):
        self.optim.step()


def test_fairscales_own_clipping_is_seen(recording):
    with recording:
        optimizer = FairScaleOss(model := make_model())
        model(INPUTS).sum().backward()
        optimizer.clip_grad_norm(max_norm=2)
        optimizer.step()
    assert (recording.names("gradient"), recording.manifest()["clipping"]) == ({"0.weight", "0.bias"}, {"norm": 8})
    assert torch.equal(recording.tensor("gradient", "0.weight"), true_gradient())
    assert torch.equal(recording.tensor("applied", "0.weight"), true_gradient() / 4)
