"""The CPU kernel's tests again, in other processes: built for other CPUs, and built with AddressSanitizer."""

import os
import platform
import shlex
import subprocess
import sys

import pytest

from jaxllm.kernels.native import build

KERNEL_TESTS = "every_tile or several_threads or (native and (seeded or bfloat16_at or image or latent or every_code))"
# --capture=no, or a sanitizer's report would be lost with the process.
PYTEST = ["-m", "pytest", "-qx", "--capture=no", "-k", KERNEL_TESTS, "tests/kernels"]
OVERRUN = """
import jax, numpy as np
from jaxllm.kernels.native import build

assert build.available()
one_too_few = jax.ShapeDtypeStruct((1, 48), np.float32)
x, stack = np.ones((1, 8), np.float32), np.ones((1, 49, 8), np.float32)
jax.ffi.ffi_call("jaxllm_products", one_too_few)(x, np.int32(0), stack, activation="").block_until_ready()
"""


def other_builds():
    """The flags of each that this CPU can run, besides its own."""
    if platform.machine() != "x86_64":
        return ["-mcpu=generic"]
    flip = "-UJAXLLM_PAIRS" if build.pairs_are_faster() else "-DJAXLLM_PAIRS"
    needs = {"-march=x86-64-v2": "sse4_2", "-march=x86-64-v3": "avx2", flip: "avx512_bf16"}
    needs["-march=x86-64-v3 -mavxvnni"] = "avx_vnni"
    return [flags for flags, feature in needs.items() if feature in build.cpu_features()]


def python(arguments, **variables):
    return subprocess.run([sys.executable, *arguments], env=os.environ | variables, capture_output=True, text=True)


def sanitized_python(arguments, flags=""):
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    # Python itself is not sanitized, so the runtime must load first. It needs the C++ library to follow exceptions.
    libraries = [
        subprocess.check_output([*compiler, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    assert all(map(os.path.isabs, libraries)), "These tests need GCC with its AddressSanitizer library."
    return python(
        arguments,
        JAXLLM_CXXFLAGS=f"{flags} -fsanitize=address -O1 -g1",
        LD_PRELOAD=" ".join(libraries),
        ASAN_OPTIONS="detect_leaks=0",  # Python frees little as it exits
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("flags", other_builds())
def test_the_kernels_for_other_cpus(flags):
    result = python(PYTEST, JAXLLM_CXXFLAGS=flags)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.asan
@pytest.mark.parametrize("flags", ["", *other_builds()])
def test_the_kernels_stay_inside_their_arrays(flags):
    result = sanitized_python(PYTEST, flags)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.asan
def test_the_sanitizer_reports_a_write_one_past_the_end():
    report = sanitized_python(["-c", OVERRUN]).stderr
    assert "heap-buffer-overflow" in report
    assert "store_block" in report
