"""Building the CPU kernels with the system's compiler, once, and handing them to XLA."""

import ctypes
import hashlib
import logging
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
import loky
import psutil

from jaxllm.errors import JaxLLMError
from jaxllm.files import cache_folder, scratch_folder

TARGETS = ("products", "quantized_products", "attention", "write", "summary", "zeros")
_SOURCES = Path(__file__).parent
_CPUINFO = Path("/proc/cpuinfo")
_FLAGS = ("-std=c++17", "-O3", "-shared", "-fPIC", "-pthread", "-ffp-contract=fast", "-fno-strict-aliasing", "-w")
_THIS_CPU = "-march=native" if platform.machine() in ("x86_64", "AMD64") else "-mcpu=native"


def available() -> bool:
    """Whether the kernels can be called."""
    return started() is not None


def has_vnni() -> bool:
    """Whether they can multiply in int8."""
    library = started()
    return bool(library and library.jaxllm_has_vnni())


@cache
def started() -> ctypes.CDLL | None:
    """The library, with its threads running and its kernels known to XLA. If it cannot be built, one line says why."""
    if not (threads := thread_count()):
        return None
    try:
        library = _opened()
    except (OSError, RuntimeError, ValueError) as reason:
        message = "jaxllm is slower, because its CPU kernel was not built: %s."
        logging.getLogger("jaxllm").warning(message, reason)
        return None
    library.jaxllm_start(threads)
    for name in (f"jaxllm_{target}" for target in TARGETS):
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(library, name)), platform="cpu")
    library.jaxllm_peak_flops.restype = ctypes.c_int64
    return library


def _opened() -> ctypes.CDLL:
    path = built()
    try:
        return ctypes.CDLL(str(path))
    except OSError:  # as where the home folder is mounted noexec, or is shared with another version of Linux
        return ctypes.CDLL(str(_compiled(_command())))


def built() -> Path:
    """The library for these sources, this JAX and this CPU. Machines of several kinds may share a home folder."""
    command = _command()
    sources = [path.read_text() for path in sorted(_SOURCES.iterdir()) if path.suffix in (".h", ".cc")]
    key = _digest(repr((command, sources, jax.__version__, _cpu_identity(), platform.libc_ver())).encode())
    with suppress(OSError, RuntimeError):
        for kept in cache_folder("kernels").glob(f"{key}-*.so"):
            if kept.name == _name(key, kept):  # loading a damaged library would crash the process
                return kept
            kept.unlink()
    library = _compiled(command)
    try:
        return _keep(library, cache_folder("kernels") / _name(key, library))
    except (OSError, RuntimeError) as reason:
        message = "jaxllm's CPU kernel cannot be kept for the next run: %s. Set XDG_CACHE_HOME to a writable folder."
        logging.getLogger("jaxllm").warning(message, reason)
        return library


def _command() -> list[str]:
    command = [
        *shlex.split(os.environ.get("CXX") or "c++"),
        *_FLAGS,
        *["-DJAXLLM_PAIRS"] * pairs_are_faster(),
        *shlex.split(os.environ.get("JAXLLM_CXXFLAGS", "")),
    ]
    if not any(flag.startswith(("-march=", "-mcpu=")) for flag in command):
        command.append(_THIS_CPU)
    return command


def _compiled(command: list[str]) -> Path:
    """A new library, in a private folder that lasts as long as this process."""
    if not shutil.which(command[0]):
        raise RuntimeError(f"{command[0]} was not found. Install a C++ compiler, or set CXX")
    print("Building jaxllm's kernel for this CPU, once.", file=sys.stderr)
    library = Path(scratch_folder(), "kernel.so")
    arguments = [*command, "-I", jax.ffi.include_dir(), str(_SOURCES / "calls.cc"), "-o", str(library)]
    result = subprocess.run(arguments, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        # A linker gives its reason first, and then an error that says only that it failed.
        found = re.search(r".*error:(?! ld returned| linker).*", result.stderr) or re.search(r".+", result.stderr)
        raise RuntimeError(f"{command[0]} failed with " + (repr(found[0]) if found else f"status {result.returncode}"))
    return library


def _keep(library: Path, target: Path) -> Path:
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:  # so that no one finds half a file
        return Path(shutil.copy(library, folder)).replace(target)


def _name(key: str, library: Path) -> str:
    """A kept library is named by what it was built for, and by the checksum of its bytes."""
    return f"{key}-{_digest(library.read_bytes())}.so"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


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
    # loky knows of affinity and of containers' quotas. Asked for physical cores, it prints a traceback on ARM.
    usable = loky.cpu_count()
    return min(usable, psutil.cpu_count(logical=False) or usable)
