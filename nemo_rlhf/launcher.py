"""What started this process. The rest of the code reads torchrun's variables, so Slurm's are turned into those."""

import re
from collections.abc import Mapping

FIRST_PORT, PORTS = 15000, 10000
# The variable and the file store each avoid one TCPStore of torchrun's, which would listen on every interface.
LOCAL_TORCHRUN = "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 torchrun --rdzv-backend c10d --rdzv-conf store_type=file"


def ranks_from_slurm(slurm: Mapping[str, str]) -> dict[str, str]:
    """Nothing under torchrun, and nothing in a batch script or a shell, which is one process whatever the job holds."""
    is_a_shell = "SLURM_PTY_PORT" in slurm or ("SLURM_STEP_ID" not in slurm and slurm.get("ENVIRONMENT") == "BATCH")
    tasks = int(slurm.get("SLURM_STEP_NUM_TASKS") or slurm.get("SLURM_NTASKS") or 1)
    if "RANK" in slurm or "SLURM_PROCID" not in slurm or is_a_shell or tasks == 1:
        return {}
    from lightning_fabric.plugins.environments import SLURMEnvironment  # takes seconds

    def of_the_step(name: str, default: object) -> str:
        return slurm.get(f"SLURM_STEP_{name}") or slurm.get(f"SLURM_{name}") or str(default)

    # Such as "8(x3),4", for three nodes of eight tasks and one of four.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", of_the_step("TASKS_PER_NODE", slurm.get("SLURM_NTASKS_PER_NODE", tasks)))
    on_each_node = [count for count, nodes in runs for _ in range(int(nodes or 1))]
    here = on_each_node[min(int(slurm.get("SLURM_NODEID", 0)), len(on_each_node) - 1)]
    nodes = of_the_step("NODELIST", "127.0.0.1") if int(here) < tasks else "127.0.0.1"
    port = FIRST_PORT + (int(slurm.get("SLURM_JOB_ID", 0)) + 101 * int(slurm.get("SLURM_STEP_ID", 0))) % PORTS
    return {
        "RANK": slurm["SLURM_PROCID"],
        "WORLD_SIZE": str(tasks),
        "LOCAL_RANK": slurm.get("SLURM_LOCALID", "0"),
        "LOCAL_WORLD_SIZE": here,
        "MASTER_ADDR": slurm.get("MASTER_ADDR") or SLURMEnvironment.resolve_root_node_address(nodes),
        "MASTER_PORT": slurm.get("MASTER_PORT") or str(port),
    }


def without_launcher(environment: Mapping[str, str]) -> dict[str, str]:
    """For a process that is no rank of this job, and must not take itself for one."""
    launchers = r"(LOCAL_)?(RANK|WORLD_SIZE)$|(GROUP|ROLE|MASTER|TORCHELASTIC|PMI|PMIX|MPI|OMPI|SLURM)_|RAY_ADDRESS$"
    return {name: value for name, value in environment.items() if not re.match(launchers, name)}
