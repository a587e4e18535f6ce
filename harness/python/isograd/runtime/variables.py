"""The environment variables that a script gets."""

import os
from pathlib import Path

from isograd.runtime.launch import Launch

_TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "COMET_START_ONLINE": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def switch_off_trackers(scratch: Path) -> None:
    os.environ.update(_TRACKERS_OFF, MLFLOW_TRACKING_URI=(scratch / "mlruns").as_uri())


def set_torchruns(launch: Launch, run: str) -> None:
    # Frameworks that find an MPI launcher's variables would take the job for an MPI job.
    theirs = ("OMPI_", "PMIX_", "PMI_", "PRTE_", "HYDRA_", "MPI_LOCAL")
    for name in [name for name in os.environ if name.startswith(theirs)]:
        del os.environ[name]
    hosts, own = list(dict.fromkeys(launch.hosts)), launch.hosts[launch.rank]
    address, port = launch.agree_on_address(run)
    variables: dict[str, object] = {"MASTER_ADDR": address, "MASTER_PORT": port, "ROLE_NAME": "default"}
    variables |= {"TORCHELASTIC_RUN_ID": "isograd", "TORCHELASTIC_RESTART_COUNT": 0, "TORCHELASTIC_MAX_RESTARTS": 0}
    for scope, rank, size in [
        ("", launch.rank, launch.world_size),
        ("ROLE_", launch.rank, launch.world_size),
        ("LOCAL_", launch.local_rank, launch.hosts.count(own)),
        ("GROUP_", hosts.index(own), len(hosts)),
    ]:
        variables |= {f"{scope}RANK": rank, f"{scope}WORLD_SIZE": size}
    # Rank 0 of the parallel run may have had these from Slurm or DeepSpeed.
    others = dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_STEP_NUM_TASKS"), launch.world_size)
    others |= {"SLURM_PROCID": launch.rank, "SLURM_LOCALID": launch.local_rank, "SLURM_NNODES": len(hosts)}
    others |= {"LOCAL_SIZE": launch.hosts.count(own), "CROSS_SIZE": len(hosts)}
    variables |= {name: value for name, value in others.items() if name in os.environ and launch.job["is_derived"]}
    os.environ.update({name: str(value) for name, value in variables.items()})
