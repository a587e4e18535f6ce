"""Joins a launch's processes in one JAX job, with a device each."""

import os
from typing import Any

import jax
import jaxlib._jax
from jax._src import distributed, xla_bridge

from isograd.runtime.launch import Launch

# In seconds. The supervisor decides what a hang is.
NEVER = 7 * 24 * 3600


def _make_cpu_client() -> Any:
    """JAX's own lets Gloo listen on the host's address, whatever GLOO_SOCKET_IFNAME says."""
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0] or None
    gloo = jaxlib._jax.make_gloo_tcp_collectives(distributed.global_state.client, interface=interface)
    return xla_bridge.make_cpu_client(gloo)


def join(launch: Launch) -> None:
    host, port = launch.agree_on_address("jax")
    distributed.initialize(
        f"{host}:{port}",
        launch.world_size,
        launch.rank,
        local_device_ids=[launch.local_rank],
        cluster_detection_method="deactivate",
        initialization_timeout=NEVER,
        coordinator_bind_address=f"{host}:{port}" if launch.on_one_host else None,
    )
    xla_bridge.register_backend_factory("cpu", _make_cpu_client, fail_quietly=False)


def meet(name: str) -> None:
    distributed.global_state.client.wait_at_barrier(name, NEVER * 1000)


def devices_by_rank() -> list[Any]:
    return sorted(jax.devices(), key=lambda device: (device.process_index, device.id))


def own_ranks(devices: list[Any]) -> dict[Any, int]:
    """Those of this process, from all devices by rank."""
    return {device: rank for rank, device in enumerate(devices) if device.process_index == jax.process_index()}
