"""torchtitan's trainer on its debug model and a few words. Other options go to torchtitan.train.

Try: isograd verify -n 2 examples/with_torchtitan.py --parallelism.pipeline_parallel_degree 2 [--mistake]
"""

import sys
from pathlib import Path
from typing import Any

from torchtitan.distributed import utils
from torchtitan.train import main

WORDS = Path(__file__).resolve().parent / "words"
OPTIONS = [
    *("--module", "llama3", "--config", "llama3_debugmodel", "--training.disable_cuda_graphs"),
    *("--hf_assets_path", str(WORDS), "--dataloader.dataset_path", str(WORDS / "corpus")),
    *("--training.seq_len", "32", "--training.local_batch_size", "4", "--training.steps", "12"),
]
clip = utils.clip_grad_norm_


def clip_one_stage(*arguments: Any, **options: Any) -> Any:
    return clip(*arguments, **(options | {"pp_mesh": None}))


if __name__ == "__main__":
    if "--mistake" in sys.argv:
        sys.argv.remove("--mistake")
        utils.clip_grad_norm_ = clip_one_stage
    sys.argv[1:1] = OPTIONS
    main()
