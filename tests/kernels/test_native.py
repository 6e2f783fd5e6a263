import itertools
import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm.kernels import native
from jaxllm.kernels.native import build
from tests.support.models import assert_close, refused


def operands(seed, rows, inputs, outputs, dtype, stored):
    rng = np.random.default_rng(seed)
    stacks = [rng.uniform(-127, 127, (3, count, inputs)).astype(stored) for count in outputs]
    return (rng.normal(size=(rows, inputs)) / 127 / inputs**0.5).astype(dtype), stacks


def check(x, stacks):
    assert build.available()
    for actual, stack in zip(jax.jit(native.products)(x, stacks, np.int32(2)), stacks, strict=True):
        assert_close(actual, x.astype(float) @ stack[2].astype(float).T, 1e-5)


@pytest.mark.parametrize("stored", [jnp.float32, jnp.bfloat16, jnp.int8])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_products_at_the_edges_of_every_tile(dtype, stored):
    sizes = zip((1, 2, 3, 4, 5, 16, 17, 47, 64, 131), itertools.cycle((64, 7, 50)))
    for rows, inputs in (*sizes, (5, 1025), (70, 4130)):  # the last two take the inputs in several parts
        check(*operands(rows, rows, inputs, (1, 48, 115), dtype, stored))


def test_callers_on_several_threads():
    cases = [operands(seed, 1 + seed % 2 * 20, 256, (999,), jnp.bfloat16, jnp.int8) for seed in range(60)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda case: check(*case), cases))


def test_a_bad_thread_count_is_refused(monkeypatch):
    monkeypatch.setenv("JAXLLM_CPU_THREADS", "-1")
    with refused("JAXLLM_CPU_THREADS"):
        build.thread_count()


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_compiler_one_line_says_why(monkeypatch, caplog, compiler):
    monkeypatch.setenv("CXX", compiler)
    assert not build.available.__wrapped__()
    (line,) = caplog.messages
    assert compiler in line
    assert "slower" in line
    assert "\n" not in line


@pytest.mark.parametrize(("vendor", "paired"), [("AuthenticAMD", True), ("GenuineIntel", False)])
def test_bfloat16_is_multiplied_in_pairs_only_where_that_is_faster(monkeypatch, vendor, paired):
    monkeypatch.setattr(build, "_cpu_says", lambda key: [vendor] if key == "vendor_id" else ["avx512_bf16"])
    assert build.pairs_are_faster() == paired


def other_builds():
    """Each that this CPU can run, besides its own."""
    if platform.machine() != "x86_64":
        return ["-mcpu=generic"]
    flip = "-UJAXLLM_PAIRS" if build.pairs_are_faster() else "-DJAXLLM_PAIRS"
    needs = {"-march=x86-64-v2": "sse4_2", "-march=x86-64-v3": "avx2", flip: "avx512_bf16"}
    return [flags for flags, feature in needs.items() if feature in build.cpu_features()]


@pytest.mark.exhaustive
@pytest.mark.parametrize("flags", other_builds())
def test_the_kernels_for_other_cpus(flags):
    cases = ("-k", "every_tile or (native and (seeded or bfloat16_at))", "tests/kernels")
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-qx", *cases], env=os.environ | {"JAXLLM_CXXFLAGS": flags}
    )
    assert result.returncode == 0
