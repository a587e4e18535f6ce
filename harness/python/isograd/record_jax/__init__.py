"""The recorder that `isograd verify` runs a JAX script under. A rank is a device.

It imports JAX only when the script does, which may first set JAX's variables.
"""

from isograd.record_jax.process import attach as attach
from isograd.record_jax.process import follow_optax as follow_optax
from isograd.record_jax.process import main as main
