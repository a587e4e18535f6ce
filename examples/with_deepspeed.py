"""DeepSpeed ZeRO. Try: isograd verify -n 2 examples/with_deepspeed.py --stage 2"""

import argparse

import deepspeed
import torch
import torch.distributed as dist
import torch.nn.functional as F
from toy import IGNORED, batches, make_model


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--stage", type=int, default=2)
    parser.add_argument("--mistake", action="store_true", help="forget that DeepSpeed averages over the ranks")
    parser.add_argument("--local_rank", help="as the deepspeed launcher gives it")
    options = parser.parse_args()

    # Only inference uses this extension, which takes a minute to compile.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("nccl" if torch.cuda.is_available() else "gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    model = make_model()
    config = {"train_batch_size": 8, "gradient_clipping": 0.5, "zero_optimization": {"stage": options.stage}}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters(), 3e-3), config=config)
    for inputs, targets in batches():
        weight = (1 if options.mistake else world) / int(targets.ne(IGNORED).sum())
        inputs, targets = inputs[rank::world].to(engine.device), targets[rank::world].to(engine.device)
        engine.backward(F.cross_entropy(engine(inputs).flatten(0, 1), targets.flatten(), reduction="sum") * weight)
        engine.step()


if __name__ == "__main__":
    main()
