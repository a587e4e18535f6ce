"""torch.distributed.pipelining, which tries each stage out before the first step to infer its shapes."""

import sys
import traceback

from isograd.record.adapter import Adapter


class Pipelining(Adapter):
    def ignores_forward(self, depth: int) -> bool:
        # PyTorch sets no flag for that trial, so only the stack shows it.
        callers = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
        return depth == 0 and any("inference" in c.co_name and "/pipelining/" in c.co_filename for c in callers)
