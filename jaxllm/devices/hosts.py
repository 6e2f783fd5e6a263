"""Several hosts that run one program: joining them, keeping them in step, and ending them together."""

import hashlib
import json
import os
import re
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn, TypeVar, cast

import jax
from etils.epath import Path

from jaxllm.devices.launchers import launched_task, on_tpu_pod, own_cards
from jaxllm.errors import JaxLLMError, positive_int

Value = TypeVar("Value")
HOST_TIMEOUT = 120
LONGEST_REASON = 1000  # characters; a compiler's error may hold the whole program
_FOREVER_MS = 2**31 - 1  # a host that dies is caught by its heartbeat, so a wait needs no limit of its own
_SECONDS_UNSEEN = 75  # NFS remembers for up to a minute that a path was absent
_BROADCASTS_KEPT = 256
_rounds: Counter[str] = Counter()
_timeout = HOST_TIMEOUT  # as `init_hosts` was given it


def init_hosts(
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    *,
    host_timeout: int = HOST_TIMEOUT,
) -> None:
    """Joins this process to the others that run the same script. Call it before anything uses JAX's devices.

    On Cloud TPU, Slurm and Open MPI 4 it needs no arguments, and on a lone machine it does nothing. A host that is
    missing or silent for `host_timeout` seconds ends all the others.
    """
    host_timeout = positive_int("host_timeout", host_timeout)
    given = _checked_arguments(coordinator, num_processes, process_id)
    task = launched_task(os.environ)
    cards = own_cards(task, os.environ, len(list(Path("/dev").glob("nvidia[0-9]*")))) if task else []
    if num_processes == 1 or (task and task.count == 1 and not given):
        if cards:
            jax.config.update("jax_cuda_visible_devices", ",".join(map(str, cards)))
        if num_processes == 1:
            jax.devices()  # once JAX has started, a later call from `load` detects nothing
        return
    address, pod = coordinator or os.environ.get("JAX_COORDINATOR_ADDRESS"), on_tpu_pod(os.environ)
    if not (given or task or address or pod):
        return
    if _jax_has_started():
        if given:
            raise JaxLLMError("init_hosts must come first, and once: JAX has already been started.")
        return
    arguments = ({"num_processes": task.count, "process_id": task.rank} if task else {}) | given
    arguments |= _checked_arguments(address, None, None)
    if len(arguments) == 3:
        arguments["cluster_detection_method"] = "deactivate"
    elif task and task.detection:
        arguments["cluster_detection_method"] = task.detection
    elif task or not pod:
        missing = "the coordinator or JAX_COORDINATOR_ADDRESS" if task else "coordinator, num_processes and process_id"
        raise JaxLLMError(f"To join the other hosts here, give {missing}. To run alone, set num_processes to 1.")
    if task:
        arguments["local_device_ids"] = cards  # left out, JAX would give each task a single card
    if address and address.startswith(("127.", "localhost:")):
        arguments["coordinator_bind_address"] = address  # JAX would listen on every interface
    _connect(arguments, host_timeout)


def is_first() -> bool:
    """Whether this is the process that prints and writes. Asking starts no device.

    On a TPU slice it is often not the one whose `jax.process_index()` is 0.
    """
    return not jax.distributed.is_initialized() or _joined().process_id == 0


def count() -> int:
    return _joined().num_processes if jax.distributed.is_initialized() else 1


def gather(value: Value, channel: str = "main") -> list[Value]:
    """Every host's JSON value, in order. All must call it, and it waits for the last.

    A thread that talks to the other hosts beside the main one needs a `channel` of its own.
    """
    if count() == 1:
        return [value]
    client, own = _joined().client, _joined().process_id
    now = _rounds[channel] = _rounds[channel] + 1
    folder = f"jaxllm/{channel}/{now}"
    client.key_value_set(f"{folder}/{own}", json.dumps(value))
    if not is_first():  # if each read every other's value, the calls would grow with the square of the hosts
        return list(_read(f"{folder}/all"))
    values = [_read(f"{folder}/{host}") for host in range(count())]
    client.key_value_set(f"{folder}/all", json.dumps(values))
    client.key_value_delete(f"jaxllm/{channel}/{now - 1}/")  # all have read it, since all have begun this round
    return values


def broadcast(value: Value) -> Value:
    """Process 0's JSON value. All must call it. It takes each host one call, and process 0 seldom waits."""
    if count() == 1:
        return value
    _rounds["broadcast"] += 1
    if _rounds["broadcast"] % _BROADCASTS_KEPT == 0:
        gather(None)  # which deletes them
    key = f"jaxllm/main/{_rounds['main']}/sent-{_rounds['broadcast']}"
    if not is_first():
        return cast(Value, _read(key))
    _joined().client.key_value_set(key, json.dumps(value))
    return value


def on_any_host(name: str, is_true: bool) -> bool:
    """Tells process 0, without waiting, whether any host has yet given True for `name`. The others get their own."""
    if count() == 1:
        return is_true
    client, folder = _joined().client, f"jaxllm/flags/{name}"
    if is_first():
        return is_true or bool(client.key_value_dir_get(folder))
    if is_true:
        client.key_value_set(f"{folder}/true", "1", allow_overwrite=True)
    return is_true


@contextmanager
def together(channel: str = "main") -> Iterator[None]:
    """A refusal on any host is raised on all, so that none is left waiting for it."""
    refusal = None
    try:
        yield
    except JaxLLMError as error:
        refusal = error
    messages = gather(refusal and str(refusal), channel)
    if refusal:
        raise refusal
    for host, message in enumerate(messages):
        if message:
            raise JaxLLMError(f"On host {host}: {message}")


def attempt(action: Callable[[], Value]) -> Value | Exception:
    """The result of `action`, or its error, for `agreed`."""
    try:
        return action()
    except Exception as error:  # a compiler or driver may raise anything
        return error


def agreed(outcome: Value | Exception) -> Value | Exception:
    """This host's outcome, unless another host has an error. So all hosts go the same way from here."""
    failed = isinstance(outcome, Exception)
    reasons = gather(f"{type(outcome).__name__}: {outcome}"[:LONGEST_REASON] if failed else None)
    elsewhere = (JaxLLMError(f"On host {host}: {reason}") for host, reason in enumerate(reasons) if reason)
    return outcome if failed else next(elsewhere, outcome)


def from_first(action: Callable[[], Value]) -> Value:
    """Runs `action` on process 0 alone, and gives its JSON result, or its refusal, to every host."""
    if count() > 1:
        jax.devices()  # hosts start their devices together, so `action` must not be the first to ask
    with together():
        result: Any = action() if is_first() else None
    return gather(result)[0]


def as_first_sees(name: str, value: Value) -> Value:
    """Process 0's JSON value for `name`, which stays the same until the next `gather`.

    Process 0 may ask alone. If it goes on to that `gather` without asking, as after a refusal, others get their own.
    """
    if count() == 1:
        return value
    client, now = _joined().client, _rounds["main"]
    folder = f"jaxllm/seen/{now}/{hashlib.sha256(name.encode()).hexdigest()}"
    if is_first() and not client.key_value_dir_get(folder):
        client.key_value_set(f"{folder}/0", json.dumps(value))
    while True:
        has_gone_on = any(key.endswith("/0") for key, _ in client.key_value_dir_get(f"jaxllm/main/{now + 1}"))
        if found := client.key_value_dir_get(folder):
            return json.loads(found[0][1])
        if has_gone_on:
            return value
        time.sleep(0.1)


def check_alike(what: str, value: object) -> None:
    """Hosts that ran unlike programs would hang, or give wrong results."""
    if count() > 1:
        digests = gather(hashlib.sha256(repr(value).encode()).hexdigest())
        if others := [host for host, digest in enumerate(digests) if digest != digests[0]]:
            raise JaxLLMError(f"Host {others[0]} differs from host 0 in {what}. Every host must make the same calls.")


@contextmanager
def deadline(failure: str) -> Iterator[None]:
    """Goes around a wait for hosts that `failure` on this one may have left stuck. If they never come, all stop."""
    watchdog = threading.Timer(_timeout, abort, [f"Error: {failure}, and other hosts did not answer in {_timeout} s."])
    if count() > 1:
        watchdog.start()
    try:
        yield
    finally:
        watchdog.cancel()


def sees(path: Path) -> bool:
    """Whether a file that another host has just written shows here, now or once the file system catches up."""
    deadline = time.monotonic() + _SECONDS_UNSEEN
    while not path.exists():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.25)
        for folder in (path.parent.parent, path.parent):
            with suppress(OSError):
                list(folder.iterdir())  # which makes NFS ask its server again
    return True


def abort(message: str) -> NoReturn:
    """Ends this process at once. An ordinary exit would wait for the others, while they wait for it."""
    print(message, file=sys.stderr, flush=True)
    sys.stdout.flush()
    time.sleep(1)  # process 0 holds the store, from which the others may still be reading the same refusal
    os._exit(1)


def _read(key: str) -> Any:
    """Waits until another host has set it."""
    return json.loads(_joined().client.blocking_key_value_get(key, _FOREVER_MS))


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


def _connect(arguments: dict[str, Any], timeout: int) -> None:
    global _timeout
    _timeout = timeout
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
