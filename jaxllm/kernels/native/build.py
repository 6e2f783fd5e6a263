"""Building the CPU kernels with the system's compiler, once, and handing them to XLA."""

import ctypes
import hashlib
import logging
import math
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import jax
import psutil

from jaxllm.errors import JaxLLMError
from jaxllm.files import cache_folder

TARGETS = ("jaxllm_products", "jaxllm_encoded_product", "jaxllm_attention")
_SOURCES = Path(__file__).parent
_CPUINFO = Path("/proc/cpuinfo")
_FLAGS = ("-std=c++17", "-O3", "-shared", "-fPIC", "-pthread", "-ffp-contract=fast", "-fno-strict-aliasing", "-w")
_THIS_CPU = "-march=native" if platform.machine() in ("x86_64", "AMD64") else "-mcpu=native"


def available() -> bool:
    """Whether the kernels can be called."""
    return started() is not None


@cache
def started() -> ctypes.CDLL | None:
    """The library, with its threads running and its kernels known to XLA. If it cannot be built, one line says why."""
    if not (threads := thread_count()):
        return None
    try:
        library = _opened()
    except (OSError, RuntimeError, ValueError) as reason:
        message = "jaxllm is slower, because its CPU kernel was not built: %s. Install a C++ compiler, or set CXX."
        logging.getLogger("jaxllm").warning(message, reason)
        return None
    library.jaxllm_start(threads)
    for name in TARGETS:
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(library, name)), platform="cpu")
    library.jaxllm_peak_flops.restype = ctypes.c_int64
    return library


def _opened() -> ctypes.CDLL:
    path = built()
    try:
        return ctypes.CDLL(str(path))
    except OSError:  # damaged, perhaps by a full disk
        path.unlink(missing_ok=True)
        return ctypes.CDLL(str(built()))


def built() -> Path:
    """The library for these sources, this JAX and this CPU. Machines of several kinds may share a home folder."""
    command = [
        *shlex.split(os.environ.get("CXX") or "c++"),
        *_FLAGS,
        *["-DJAXLLM_PAIRS"] * pairs_are_faster(),
        *shlex.split(os.environ.get("JAXLLM_CXXFLAGS", "")),
    ]
    if not any(flag.startswith(("-march=", "-mcpu=")) for flag in command):
        command.append(_THIS_CPU)
    sources = [path.read_text() for path in sorted(_SOURCES.iterdir()) if path.suffix in (".h", ".cc")]
    digest = hashlib.sha256(repr((command, sources, jax.__version__, _cpu_identity())).encode()).hexdigest()
    library = cache_folder("kernels") / f"{digest[:16]}.so"
    if not library.exists():
        if not shutil.which(command[0]):
            raise RuntimeError(f"{command[0]} was not found")
        print("Building jaxllm's kernel for this CPU, once.", file=sys.stderr)
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:  # so that no one loads half a file
            new = Path(folder) / library.name
            arguments = [*command, "-I", jax.ffi.include_dir(), str(_SOURCES / "calls.cc"), "-o", str(new)]
            result = subprocess.run(arguments, capture_output=True, text=True, errors="replace", check=False)
            if result.returncode:
                error = re.search(r".*error.*", result.stderr)
                raise RuntimeError(f"{command[0]} failed" + (f" with {error[0]!r}" if error else ""))
            new.replace(library)
    return library


def cpu_features() -> list[str]:
    return _cpu_says("flags|Features")


def _cpu_identity() -> list[list[str]]:
    """Machines share a library only if this is equal, since a CPU that lacks one of its instructions would crash."""
    if not cpu_features():  # as on macOS
        return [[platform.machine(), platform.node()]]
    # The model counts too: the compiler uses instructions that an older Linux does not list.
    model = ("vendor_id", "cpu family", "model", "CPU implementer", "CPU part")
    return [cpu_features(), *map(_cpu_says, model)]


def pairs_are_faster() -> bool:
    """Intel has the instruction that multiplies BF16 in pairs too, but runs it at half the rate of float32."""
    return "avx512_bf16" in cpu_features() and _cpu_says("vendor_id") == ["AuthenticAMD"]


@cache
def _cpu_says(key: str) -> list[str]:
    with suppress(OSError):
        if listed := re.search(rf"^(?:{key})\s*:(.*)", _CPUINFO.read_text(), re.MULTILINE):
            return listed[1].split()
    return []


def thread_count() -> int:
    """The cores that this process may really use. More threads than that would spin in each other's way."""
    if setting := os.environ.get("JAXLLM_CPU_THREADS"):
        if not setting.isdecimal() or int(setting) > 1024:
            raise JaxLLMError(f"JAXLLM_CPU_THREADS must be a number from 0 to 1024, not {setting!r}.")
        return int(setting)
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)
