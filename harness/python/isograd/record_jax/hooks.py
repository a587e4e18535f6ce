"""The patches through which a run sees a script: on jax.grad, on Optax, and on each executable's call."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax._src import xla_bridge
from jax._src.interpreters import pxla
from jax.sharding import PartitionSpec as P

from isograd.record_jax.losses import Loss
from isograd.record_jax.runs import Run
from isograd.record_jax.taps import leaves_of, with_leaves

Function = Callable[..., Any]


def patch(owner: Any, name: str, replacement: Function) -> None:
    """`replacement` gets the real function, and then the call's arguments."""
    real = getattr(owner, name)

    @functools.wraps(real)
    def patched(*arguments: Any, **options: Any) -> Any:
        return replacement(real, *arguments, **options)

    setattr(owner, name, patched)


def before_backends(choose_devices: Callable[[], None]) -> None:
    """Calls it once, after all that the script has told JAX of its devices."""

    def start(real: Function) -> Any:
        xla_bridge.backends = real
        choose_devices()
        return real()

    patch(xla_bridge, "backends", start)


class Hooks:
    def __init__(self, run: Run) -> None:
        self.run = run
        self._in_loss = self._in_update = False
        self._updated: Any = None  # The structure of the latest updates, until they are applied.

    def install(self) -> None:
        for name in ("grad", "value_and_grad"):
            patch(jax, name, self._differentiate)
        patch(jax, "shard_map", self._shard_map)
        patch(jax.random, "bernoulli", self._bernoulli)
        patch(pxla.ExecuteReplicated, "__call__", self._execute)

    def install_in_optax(self, optax: Any) -> None:
        def make(real: Function, kind: type, init: Function, update: Function) -> Any:
            return real(kind, init, functools.wraps(update)(functools.partial(self._update, update)))

        def update_in_turns(real: Function, own: Any, *arguments: Any, **options: Any) -> Any:
            return self._update(functools.partial(real, own), *arguments, **options)

        patch(optax.GradientTransformation, "__new__", make)
        patch(optax.MultiSteps, "update", update_in_turns)
        patch(optax, "apply_updates", self._apply)

    def _differentiate(self, real: Function, fun: Function, argnums: Any = 0, *rest: Any, **settings: Any) -> Any:
        differentiated = real(fun, argnums, *rest, **settings)
        places = [argnums] if isinstance(argnums, int) else list(argnums)

        @functools.wraps(differentiated)
        def call(*arguments: Any, **options: Any) -> Any:
            if self._in_loss or self._in_update or not self.run.is_recording:
                return differentiated(*arguments, **options)
            given, tree = list(arguments), [arguments[place] for place in places]
            tree = tree[0] if len(places) == 1 else tree
            tree = with_leaves(tree, self.run.before_loss(leaves_of(tree)))
            for place, value in zip(places, [tree] if len(places) == 1 else tree, strict=True):
                given[place] = value
            loss, self._in_loss = Loss(jax.tree.leaves(tree)), True
            try:
                result = real(loss.watching()(fun), argnums, *rest, **settings)(*given, **options)
            finally:
                self._in_loss = False
            self.run.after_loss(loss)
            return result

        return call

    def _update(self, real: Function, updates: Any, state: Any, params: Any = None, **options: Any) -> Any:
        """A chain's parts come here too, inside the chain's own call."""
        if self._in_update or self._in_loss:
            return real(updates, state, params, **options)
        trees = updates, params, state
        updates, params, state = map(with_leaves, trees, self.run.before_update(*map(leaves_of, trees)))
        self._in_update = True
        try:
            result = real(updates, state, params, **options)
        finally:
            self._in_update = False
        self._updated = jax.tree.structure(result[0])
        return result

    def _apply(self, real: Function, params: Any, updates: Any) -> Any:
        if self._in_update or not self.run.is_recording or jax.tree.structure(updates) != self._updated:
            return real(params, updates)
        self._updated = None
        own = leaves_of(params)
        result = real(with_leaves(params, self.run.before_applying(own, leaves_of(updates))), updates)
        self.run.after_applying(own, leaves_of(result))
        return result

    def _shard_map(self, real: Function, f: Function | None = None, /, **options: Any) -> Any:
        """Notes how it cuts its arguments, which the code inside cannot tell."""
        if f is None:
            return lambda function: self._shard_map(real, function, **options)

        @functools.wraps(f)
        def call(*whole: Any) -> Any:
            @functools.wraps(f)
            def inside(*shards: Any) -> Any:
                if isinstance(given := options.get("in_specs"), P | tuple):
                    specs = jax.tree.broadcast(given, whole, is_leaf=lambda node: node is None or isinstance(node, P))
                else:
                    specs = jax.tree.map(lambda leaf: jax.typeof(leaf).sharding.spec, whole)
                self.run.cuts.note(shards, specs)
                return f(*shards)

            return real(inside, **options)(*whole)

        return call

    def _bernoulli(self, real: Function, key: Any, p: Any = 0.5, shape: Any = None, *rest: Any, **options: Any) -> Any:
        """Flax draws its dropout masks here."""
        self.run.has_masks |= self._in_loss
        if self._in_loss and "dropout" in self.run.job["without"]:
            return jnp.ones(jnp.shape(p) if shape is None else shape, bool, out_sharding=options.get("out_sharding"))
        return real(key, p, shape, *rest, **options)

    def _execute(self, real: Function, executable: Any, *arguments: Any) -> Any:
        if not (executable.has_host_callbacks and self.run.is_recording):
            return real(executable, *arguments)
        self.run.before_call(executable, arguments)
        results = jax.block_until_ready(real(executable, *arguments))
        jax.effects_barrier()
        self.run.after_call()
        return results
