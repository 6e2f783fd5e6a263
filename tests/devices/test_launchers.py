"""What `init_hosts` makes of each cluster's environment. Nothing here connects, or runs JAX's own detection."""

import os

import jax
import pytest

import jaxllm
from jaxllm.devices import hosts
from jaxllm.devices.launchers import on_tpu_pod
from tests.support.models import refused

EIGHT = {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7", "SLURM_GPUS_ON_NODE": "8"}
ADDRESS = {"JAX_COORDINATOR_ADDRESS": "127.0.0.1:1"}
OPEN_MPI = {"OMPI_COMM_WORLD_SIZE": 8, "OMPI_COMM_WORLD_RANK": 5}
OPEN_MPI |= {"OMPI_COMM_WORLD_LOCAL_SIZE": 4, "OMPI_COMM_WORLD_LOCAL_RANK": 1}
MPICH = {"PMI_SIZE": 8, "PMI_RANK": 5, "MPI_LOCALNRANKS": 4, "MPI_LOCALRANKID": 1}


def srun(tasks, per_node, local_id=0, node=1):
    step = {"STEP_NODELIST": "a,b", "STEP_NUM_TASKS": tasks, "STEP_TASKS_PER_NODE": per_node, "NTASKS": 64}
    return {f"SLURM_{name}": x for name, x in (step | {"PROCID": 1, "LOCALID": local_id, "NODEID": node}).items()}


@pytest.fixture
def joined(monkeypatch):
    """Gives the arguments with which JAX would connect, or the settings of a process that runs alone."""

    def joined(environment, **arguments):
        seen = {}
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", {name: str(value) for name, value in environment.items()})
            patch.setattr(hosts, "_jax_has_started", lambda: False)
            patch.setattr(hosts, "_connect", lambda given, _: seen.update(given))
            patch.setattr(jax, "devices", list)
            patch.setattr(jax.config, "update", seen.__setitem__)
            jaxllm.init_hosts(**arguments)
        return seen

    return joined


@pytest.mark.parametrize(
    ("environment", "cards"),
    [
        (srun(2, "1(x2)") | EIGHT, []),  # which means all
        (srun(16, "8(x2)", 5) | EIGHT, [5]),
        (srun(4, "2(x2)", 1) | EIGHT, [4, 5, 6, 7]),
        (srun(10, "2(x3),4", 1, node=3) | EIGHT, [2, 3]),
        (srun(16, "8(x2)", 5) | {"CUDA_VISIBLE_DEVICES": "0", "SLURM_GPUS_PER_TASK": "1"}, []),
        (srun(4, "2(x2)", 1) | {"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_GPUS_PER_TASK": "h100:2"}, []),
        (srun(4, "2(x2)", 1) | EIGHT | {"CUDA_VISIBLE_DEVICES": "4,5,6,7"}, []),
        (srun(16, "8(x2)", 5) | EIGHT | {"SLURM_GPUS_PER_TASK": "1"}, [5]),  # with --gpu-bind none
        (srun(16, "8(x2)", 5) | EIGHT | {"JAX_LOCAL_DEVICE_IDS": "2,3"}, [2, 3]),
    ],
)
def test_slurm_s_tasks_share_out_the_cards_whether_they_join_or_not(joined, environment, cards):
    assert joined(environment) == {
        "num_processes": environment["SLURM_STEP_NUM_TASKS"],
        "process_id": 1,
        "cluster_detection_method": "slurm",
        "local_device_ids": cards,
    }
    assert joined(environment, num_processes=1).get("jax_cuda_visible_devices", "") == ",".join(map(str, cards))


def test_cards_that_stay_idle_are_mentioned(joined):
    with pytest.warns(UserWarning, match="2 stay idle"):
        assert joined(srun(3, "3", 2, node=0) | EIGHT)["local_device_ids"] == [4, 5]
    with pytest.warns(UserWarning, match="some share one"):
        assert joined(srun(16, "16", 11, node=0) | EIGHT)["local_device_ids"] == [3]


@pytest.mark.parametrize("around", [{}, srun(2, "1(x2)")])
@pytest.mark.parametrize(
    ("environment", "detection"),
    [
        (OPEN_MPI | {"OMPI_MCA_orte_hnp_uri": "1.0;tcp://127.0.0.1:1"}, "ompi"),
        (OPEN_MPI | ADDRESS, "deactivate"),
        (MPICH | ADDRESS, "deactivate"),
    ],
)
def test_mpirun_s_processes_join(joined, around, environment, detection):
    found = joined(around | environment | EIGHT)
    names = ("num_processes", "process_id", "local_device_ids", "cluster_detection_method")
    assert [found[name] for name in names] == [8, 5, [2, 3], detection]


@pytest.mark.parametrize("environment", [OPEN_MPI, MPICH, ADDRESS])
def test_copies_never_run_alone_unasked(joined, environment):
    with refused("To run alone, set num_processes to 1"):
        joined(environment)
    assert "process_id" not in joined(environment, num_processes=1)


def test_the_coordinator_may_come_from_the_environment(joined):
    assert joined(ADDRESS, num_processes=2, process_id=1)["coordinator_address"] == "127.0.0.1:1"


@pytest.mark.parametrize("environment", [{}, {"SLURM_NTASKS": 4}, srun(1, "1", node=0) | EIGHT | ADDRESS])
def test_a_lone_process_does_nothing(joined, environment):
    assert joined(environment) == {}


@pytest.mark.parametrize(("workers", "found"), [({}, True), ("localhost", False), ("a,b", True)])
def test_a_tpu_pod_is_known_from_the_environment(workers, found):
    environment = {"TPU_ML_PLATFORM": "JAX"} | (workers and {"TPU_WORKER_HOSTNAMES": workers})
    assert (on_tpu_pod(environment), on_tpu_pod(environment | {"JAX_PLATFORMS": "cpu"})) == (found, False)
