"""The findings that Python code reports or refers to. Each is in the programs' catalogue too."""

from collections.abc import Iterable
from enum import Enum
from typing import Literal

from isograd.trace.files import Json


class Code(Enum):
    BATCHNORM = "batchnorm"
    COUPLED_SAMPLES = "coupled-samples"
    LOSS_WEIGHTING = "loss-weighting"
    NOT_COMPARABLE = "not-comparable"
    NO_STEP = "no-step"
    NON_FINITE = "non-finite"
    SKIPS_DIFFER = "skips-differ"

    def finding(self, status: Literal["fail", "error"], message: str, ranks: Iterable[int] = ()) -> Json:
        return {"status": status, "code": self.value, "message": message, "ranks": list(ranks)}
