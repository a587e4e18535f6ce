"""One adapter for each framework that the recorder follows."""

from isograd.record.adapters.checkpointing import Checkpointing
from isograd.record.adapters.compile import Compile
from isograd.record.adapters.ddp import Ddp
from isograd.record.adapters.deepspeed import DeepSpeed
from isograd.record.adapters.fairscale import FairScale
from isograd.record.adapters.flat_fsdp import FlatFsdp
from isograd.record.adapters.fsdp import Fsdp
from isograd.record.adapters.grad_scaler import GradScaler
from isograd.record.adapters.hugging_face import HuggingFace
from isograd.record.adapters.leftovers import Leftovers
from isograd.record.adapters.lightning import Lightning
from isograd.record.adapters.megatron import Megatron
from isograd.record.adapters.no_gpu import NoGpu
from isograd.record.adapters.one_process import OneProcess
from isograd.record.adapters.pipelining import Pipelining
from isograd.record.adapters.shared_gpus import SharedGpus
from isograd.record.adapters.torchtitan import Torchtitan

ADAPTERS = (
    Checkpointing,
    Compile,
    Ddp,
    DeepSpeed,
    FairScale,
    FlatFsdp,
    Fsdp,
    GradScaler,
    HuggingFace,
    Leftovers,
    Lightning,
    Megatron,
    NoGpu,
    OneProcess,
    Pipelining,
    SharedGpus,
    Torchtitan,
)
