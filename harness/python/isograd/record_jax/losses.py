"""What a differentiated function reads and does, and which of its inputs are the samples."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import core

from isograd.jax.arrays import Host, memory_of
from isograd.record_jax.taps import axes_of

# With these, devices may divide the work on the same samples.
_DIVIDING = {"axis_index", "ppermute", "all_to_all", "all_gather"}


def _is_key(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jax.dtypes.prng_key)) or (array.dtype == np.uint32 and array.shape == (2,))


class Loss:
    """It looks at each primitive, since a loss often closes over its batch, and to trace it twice could change it."""

    def __init__(self, parameters: list[Any]) -> None:
        self.inputs: list[Any] = []  # Its arguments and what it closes over, but for the parameters.
        self.dtypes: set[str] = set()
        self.draws = False
        self.divides_along: set[str] = set()
        self._outer = core.trace_ctx.trace
        self._is_traced = any(isinstance(leaf, core.Tracer) for leaf in parameters)
        self._known: dict[int, Any] = {}  # The arrays are kept, so that no id is used twice.
        self._programs: set[Any] = set()
        self._depth = 0

    @contextmanager
    def watching(self) -> Iterator[None]:
        real = core.Primitive.bind
        core.Primitive.bind = lambda *arguments, **options: self._bind(real, *arguments, **options)
        try:
            yield
        finally:
            core.Primitive.bind = real

    def _note(self, primitive: Any, operands: list[Any], options: dict[str, Any]) -> None:
        self.dtypes |= {str(operand.dtype) for operand in operands}
        self.draws |= primitive.name == "random_bits"
        if primitive.name in _DIVIDING:
            self.divides_along |= set(axes_of(options["axis_name"]))
        # A function that JAX has traced before binds nothing now.
        for program in set(core.jaxprs_in_params(options)) - self._programs:
            self._programs.add(program)
            for equation in program.eqns:
                kinds = [variable.aval for variable in equation.invars if hasattr(variable.aval, "dtype")]
                self._note(equation.primitive, kinds, equation.params)

    def _is_input(self, array: Any) -> bool:
        is_outside = array._trace is self._outer if isinstance(array, core.Tracer) else not self._is_traced
        return is_outside and id(array) not in self._known and array.ndim > 0 and not _is_key(array)

    def _bind(self, real: Callable[..., Any], primitive: Any, /, *operands: Any, **options: Any) -> Any:
        arrays = [operand for operand in operands if isinstance(operand, jax.Array | np.ndarray)]
        self._note(primitive, arrays, options)
        # What a primitive binds in its turn is JAX's own work, on arrays of its own.
        for array in filter(self._is_input, arrays) if self._depth == 0 else ():
            self.inputs.append(self._known.setdefault(id(array), array))
        self._depth += 1
        try:
            results = real(primitive, *operands, **options)
        finally:
            self._depth -= 1
        self._known |= {id(result): result for result in jax.tree.leaves(results)}
        return results


class Input(NamedTuple):
    """One of a loss's inputs, in one call."""

    shape: tuple[int, ...]
    dtype: Any
    rows: tuple[int, ...]  # A digest of each.

    @staticmethod
    def of(values: Host) -> "Input":
        rows = (hashlib.blake2b(memory_of(row), digest_size=8).digest() for row in values)
        return Input(values.shape, values.dtype, tuple(int.from_bytes(row, "little") for row in rows))


def choose_samples(calls: list[list[Input]]) -> list[int]:
    """The inputs that have a row for each sample, with the most telling first.

    Frozen weights are inputs too, but they are the same in all calls. Running statistics are vectors of floats.
    """

    def promise(index: int) -> tuple[bool, int, int]:
        seen = [call[index] for call in calls if index < len(call)]
        is_vector = len(seen[0].shape) == 1 and bool(jnp.issubdtype(seen[0].dtype, jnp.floating))
        return not is_vector, len({own.rows for own in seen}), int(np.prod(seen[0].shape))

    widest = max(calls, key=len, default=[])
    order = sorted(range(len(widest)), key=promise, reverse=True)
    return [index for index in order if len(widest[index].rows) == len(widest[order[0]].rows)]
