"""Several hosts that run one program: joining them, keeping them in step, and ending them together."""

import hashlib
import itertools
import json
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

import jax

from jaxllm.errors import JaxLLMError, positive_int

Value = TypeVar("Value")
HOST_TIMEOUT = 120
_FOREVER_MS = 2**31 - 1  # a host that dies is caught by its heartbeat, so a wait needs no limit of its own
_rounds = itertools.count()


def init_hosts(
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    *,
    host_timeout: int = HOST_TIMEOUT,
) -> None:
    """Joins this process to the others that run the same script. Call it before anything uses JAX's devices.

    On Cloud TPU and Slurm it needs no arguments, and on a lone machine it does nothing. A host that is missing or
    silent for `host_timeout` seconds ends all the others.
    """
    host_timeout = positive_int("host_timeout", host_timeout)
    given = _checked_arguments(coordinator, num_processes, process_id)
    if num_processes == 1:
        jax.devices()  # once JAX has started, a later call from `load` detects nothing
        return
    if not given and not _in_cluster(os.environ):
        return
    if _jax_has_started():
        if given:
            raise JaxLLMError("init_hosts must come first, and once: JAX has already been started.")
        return
    if len(given) == 3:
        given["cluster_detection_method"] = "deactivate"
    elif not _in_cluster(os.environ):
        raise JaxLLMError("Outside Cloud TPU and Slurm, give all of coordinator, num_processes and process_id.")
    if coordinator and coordinator.startswith(("127.", "localhost:")):
        given["coordinator_bind_address"] = coordinator  # JAX would listen on every interface
    _connect(given, host_timeout)


def is_first() -> bool:
    """Whether this is the process that prints and writes. Asking starts no device."""
    return not jax.distributed.is_initialized() or _joined().process_id == 0


def count() -> int:
    return _joined().num_processes if jax.distributed.is_initialized() else 1


def gather(value: Value) -> list[Value]:
    """Every host's JSON value, in order. All must call it, and it waits for the last."""
    if count() == 1:
        return [value]
    client, own = _joined().client, _joined().process_id
    now = next(_rounds)
    client.key_value_set(f"jaxllm/{now}/{own}", json.dumps(value))
    values = [json.loads(client.blocking_key_value_get(f"jaxllm/{now}/{n}", _FOREVER_MS)) for n in range(count())]
    client.key_value_delete(f"jaxllm/{now - 1}/{own}")  # all have read it, since all have begun this round
    return values


@contextmanager
def together() -> Iterator[None]:
    """A refusal on any host is raised on all, so that none is left waiting for it."""
    refusal = None
    try:
        yield
    except JaxLLMError as error:
        refusal = error
    messages = gather(refusal and str(refusal))
    if refusal:
        raise refusal
    for host, message in enumerate(messages):
        if message:
            raise JaxLLMError(f"On host {host}: {message}")


def from_first(action: Callable[[], Value]) -> Value:
    """Runs `action` on process 0 alone, and gives its JSON result, or its refusal, to every host."""
    if count() > 1:
        jax.devices()  # hosts start their devices together, so `action` must not be the first to ask
    with together():
        result: Any = action() if is_first() else None
    return gather(result)[0]


def check_alike(what: str, value: object) -> None:
    """Hosts that ran unlike programs would hang, or give wrong results."""
    if count() > 1:
        digests = gather(hashlib.sha256(repr(value).encode()).hexdigest())
        if others := [host for host, digest in enumerate(digests) if digest != digests[0]]:
            raise JaxLLMError(f"Host {others[0]} differs from host 0 in {what}. Every host must make the same calls.")


def abort(message: str) -> NoReturn:
    """Ends this process at once. An ordinary exit would wait for the others, while they wait for it."""
    print(message, file=sys.stderr, flush=True)
    sys.stdout.flush()
    time.sleep(1)  # process 0 holds the store, from which the others may still be reading the same refusal
    os._exit(1)


def _joined() -> Any:
    """JAX's record of the hosts, with their key-value store. It is private, so a lone host never imports it."""
    from jax._src import distributed

    return distributed.global_state


def _jax_has_started() -> bool:
    from jax._src import xla_bridge  # each public way to ask would start it

    return jax.distributed.is_initialized() or xla_bridge.backends_are_initialized()


def _checked_arguments(coordinator: str | None, num_processes: int | None, process_id: int | None) -> dict[str, Any]:
    if coordinator is not None and not re.fullmatch(r"[^\s/]+:[0-9]{1,5}", str(coordinator)):
        raise JaxLLMError(f"coordinator must be process 0's address and a port, like host:1234, not {coordinator!r}.")
    total = 2**31 if num_processes is None else positive_int("num_processes", num_processes)
    if process_id is not None and not (isinstance(process_id, int) and 0 <= process_id < total):
        raise JaxLLMError(f"process_id must be from 0 to num_processes - 1, not {process_id!r}.")
    named = {"coordinator_address": coordinator, "num_processes": num_processes, "process_id": process_id}
    return {name: value for name, value in named.items() if value is not None}


def _in_cluster(environment: Mapping[str, str]) -> bool:
    """Judged from the environment alone, since JAX's own detection may ask a metadata server."""
    setting = environment.get
    if "SLURM_STEP_NODELIST" in environment:  # set by srun, and not in the batch script around it
        return int(setting("SLURM_STEP_NUM_TASKS") or setting("SLURM_NTASKS") or 1) > 1
    if "TPU_ML_PLATFORM" not in environment or setting("JAX_PLATFORMS") == "cpu":  # JAX sets the first on a TPU
        return False
    workers = setting("TPU_PROCESS_ADDRESSES") or setting("TPU_WORKER_HOSTNAMES")
    return "," in workers or "MEGASCALE_NUM_SLICES" in environment if workers else not setting("TPU_SKIP_MDS_QUERY")


def _connect(arguments: dict[str, Any], timeout: int) -> None:
    jax.config.update("jax_enable_preemption_service", False)  # it swallows SIGTERM
    missing = (
        f"Error: Not every host joined within {timeout} s. Check that the same command runs on each, that each has "
        "its own process id, and that all can reach the coordinator; or raise host_timeout."
    )
    watchdog = threading.Timer(timeout, abort, [missing])  # JAX's own limit ends in a stack trace
    watchdog.start()
    try:
        jax.distributed.initialize(**arguments, initialization_timeout=timeout + 10, heartbeat_timeout_seconds=timeout)
    except (ValueError, RuntimeError) as error:
        raise JaxLLMError(f"Cannot join the other hosts: {error} To run alone, set num_processes to 1.") from None
    finally:
        watchdog.cancel()
    report = sys.excepthook

    def report_and_abort(*failure: Any) -> None:
        report(*failure)
        abort(f"Host {_joined().process_id} failed, so the others will stop within {timeout} s.")

    if count() > 1:
        sys.excepthook = report_and_abort
