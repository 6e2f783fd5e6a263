"""What a launcher such as Slurm or mpirun tells a process about its place, read from the environment alone."""

import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass

from jaxllm.errors import JaxLLMError

Environment = Mapping[str, str]


@dataclass(frozen=True)
class Task:
    """One of the processes that a launcher has started."""

    count: int
    rank: int
    on_node: int | None  # how many share its machine, if the launcher says
    rank_on_node: int
    detection: str | None  # JAX's name for the launcher, if JAX can find the coordinator from it


def launched_task(environment: Environment) -> Task | None:
    """mpirun comes first, because inside Slurm its processes inherit the variables of its own helper."""

    def numbers(*names: str) -> list[int]:
        try:
            return [int(environment[name]) for name in names]
        except (KeyError, ValueError):
            raise JaxLLMError(f"A launcher started this process, but did not set all of {', '.join(names)}.") from None

    if "OMPI_COMM_WORLD_SIZE" in environment:
        count, rank = numbers("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK")
        on_node = _number(environment, "OMPI_COMM_WORLD_LOCAL_SIZE")
        detection = "ompi" if "OMPI_MCA_orte_hnp_uri" in environment else None  # Open MPI 5 no longer sets it
        return Task(count, rank, on_node, _number(environment, "OMPI_COMM_WORLD_LOCAL_RANK") or 0, detection)
    by_srun = "SLURM_STEP_NODELIST" in environment  # which the batch script around it does not have
    if "PMI_SIZE" in environment and ("MPI_LOCALRANKID" in environment or not by_srun):  # MPICH and Intel MPI
        count, rank = numbers("PMI_SIZE", "PMI_RANK")
        on_node = _number(environment, "MPI_LOCALNRANKS")
        return Task(count, rank, on_node, _number(environment, "MPI_LOCALRANKID") or 0, None)
    if by_srun:
        count = _number(environment, "SLURM_STEP_NUM_TASKS") or _number(environment, "SLURM_NTASKS") or 1
        rank, rank_on_node = (_number(environment, name) or 0 for name in ("SLURM_PROCID", "SLURM_LOCALID"))
        return Task(count, rank, _slurm_tasks_on_node(environment, count), rank_on_node, "slurm")
    return None


def on_tpu_pod(environment: Environment) -> bool:
    """JAX's own detection may ask a metadata server."""
    setting = environment.get
    if "TPU_ML_PLATFORM" not in environment or setting("JAX_PLATFORMS") == "cpu":  # JAX sets the first on a TPU
        return False
    workers = setting("TPU_PROCESS_ADDRESSES") or setting("TPU_WORKER_HOSTNAMES")
    return "," in workers or "MEGASCALE_NUM_SLICES" in environment if workers else not setting("TPU_SKIP_MDS_QUERY")


def own_cards(task: Task | None, environment: Environment, cards_on_machine: int) -> list[int]:
    """This process's share of the GPUs that it sees. An empty list means all of them."""
    if chosen := environment.get("JAX_LOCAL_DEVICE_IDS"):
        return [int(card) for card in re.findall(r"\d+", chosen)]
    if task is None or task.on_node == 1 or "JAX_CUDA_VISIBLE_DEVICES" in environment:
        return []
    allotted = _number(environment, "SLURM_GPUS_ON_NODE") or 0
    listed = environment.get("CUDA_VISIBLE_DEVICES")
    visible = len(listed.split(",")) if listed else allotted or cards_on_machine
    if visible <= 1 or visible < allotted or visible == _number(environment, "SLURM_GPUS_PER_TASK"):
        return []  # the launcher has already given each task its own
    if task.on_node is None:
        return [task.rank_on_node]
    share, idle = divmod(visible, task.on_node)
    if not share:
        warnings.warn(f"{task.on_node} tasks see only {visible} GPUs, so some share one.", stacklevel=2)
        return [task.rank_on_node % visible]
    if idle:
        warnings.warn(f"{task.on_node} tasks cannot share {visible} GPUs evenly, so {idle} stay idle.", stacklevel=2)
    return list(range(task.rank_on_node * share, (task.rank_on_node + 1) * share))


def _slurm_tasks_on_node(environment: Environment, count: int) -> int | None:
    """Slurm writes 2(x3),1 for three nodes with two tasks and a fourth with one."""
    spelt = environment.get("SLURM_STEP_TASKS_PER_NODE") or environment.get("SLURM_TASKS_PER_NODE", "")
    node = _number(environment, "SLURM_NODEID") or 0
    for tasks, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", spelt):
        if (node := node - int(repeats or 1)) < 0:
            return int(tasks)
    nodes = _number(environment, "SLURM_STEP_NUM_NODES") or _number(environment, "SLURM_NNODES")
    return -(-count // nodes) if nodes else None


def _number(environment: Environment, name: str) -> int | None:
    """The number that ends the value, which for GPUs may follow their type, as in h100:2."""
    found = re.search(r"\d+$", environment.get(name, ""))
    return int(found[0]) if found else None
