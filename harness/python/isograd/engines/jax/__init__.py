"""The jax engine: the reference models under jax.sharding."""

from isograd.engines.jax.process import main as main
