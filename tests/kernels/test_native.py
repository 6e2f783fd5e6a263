import itertools
import os
import platform
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import loky
import numpy as np
import pytest

from jaxllm.kernels import native
from jaxllm.kernels.native import build
from jaxllm.kernels.ring import Ring, Span
from jaxllm.model.mlp import gated
from tests.support.models import assert_close, refused
from tests.support.quantized import random_stack


def operands(seed, rows, inputs, outputs, dtype, stored):
    rng = np.random.default_rng(seed)
    stacks = [rng.uniform(-127, 127, (3, count, inputs)).astype(stored) for count in outputs]
    return (rng.normal(size=(rows, inputs)) / 127 / inputs**0.5).astype(dtype), stacks


def check(x, stacks):
    """Codes get a scale for each row, except that the second stack has one for each matrix."""
    assert build.available()
    given, scales, factors = stacks, [], [1] * len(stacks)
    if stacks[0].itemsize == 1:
        rng, rows = np.random.default_rng(0), [1 if at == 1 else stack.shape[1] for at, stack in enumerate(stacks)]
        scales = [rng.uniform(0.5, 1, (3, count, 1)).astype(np.float32) for count in rows]
        given, factors = [x if x.dtype == np.int8 else x.view(np.uint8) for x in stacks], [x[2] for x in scales]
    results = jax.jit(native.products)(x, given, np.int32(2), scales=scales)
    for actual, stack, own in zip(results, stacks, factors, strict=True):
        assert_close(actual, x.astype(float) @ (stack[2].astype(float) * own).T, 1e-5)


@pytest.mark.parametrize("stored", [jnp.float32, jnp.bfloat16, jnp.int8, jnp.float8_e4m3fn])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_products_at_the_edges_of_every_tile(dtype, stored):
    sizes = zip((1, 2, 3, 4, 5, 6, 7, 8, 9, 16, 17, 47, 64, 131), itertools.cycle((64, 7, 50)))
    for rows, inputs in (*sizes, (5, 1025), (70, 4130)):  # the last two take the inputs in several parts
        check(*operands(rows, rows, inputs, (1, 48, 115), dtype, stored))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(
    ("form", "inputs", "block"),
    [
        ("MXFP4", 32, None),
        ("MXFP4", 1056, None),
        ("FP8", 21, (5, 7)),
        ("FP8", 1152, (1, 128)),
        ("NVFP4", 48, None),
        ("INT4", 1152, (1, 128)),
        ("INT4", 960, (1, 32)),
        ("INT4", 1024, (1, 256)),
        ("asymmetric INT4", 30, (1, 6)),
        ("asymmetric INT4", 136, (1, 8)),
        ("asymmetric INT4", 200, (1, 200)),
    ],
)
def test_quantized_products_at_the_edges_of_every_tile(dtype, form, inputs, block):
    stack, values = random_stack(form, (3, 115, inputs), block=block)
    assert build.available()
    for rows in (1, 4, 7, 13, 70):
        x = (np.random.default_rng(rows).normal(size=(rows, inputs)) / 8).astype(dtype)
        (actual,) = jax.jit(native.quantized_products, static_argnums=1)(
            x, stack.form, [[*stack.parts.values()]], np.int32(2)
        )
        # A CPU that multiplies pairs of BF16 may round the weights to the inputs' dtype.
        expected = (x.astype(float) @ own.astype(float).T for own in (values[2], values[2].astype(dtype)))
        assert min(np.abs(actual - own).max() for own in expected) < 1e-5


@pytest.mark.parametrize("form", ["INT4", "asymmetric INT4", "NVFP4"])
def test_four_bit_products_of_extreme_inputs_at_every_tile(form):
    stack, values = random_stack(form, (1, 20, 96))
    x = np.random.default_rng(0).normal(size=(6, 96)) * [[1e-25], [1e30], [1], [1], [1], [1]]
    x[2, ::8], x[3, 5], x[4, 90], x[5, :48] = -255, np.nan, np.inf, 0
    x = x.astype(jnp.bfloat16)
    assert build.available()
    (actual,) = map(np.asarray, native.quantized_products(x, stack.form, [[*stack.parts.values()]], np.int32(0)))
    assert not np.isfinite(actual[3:5]).any()
    for row in (0, 1, 2, 5):
        expected = x[row].astype(float) @ values[0].astype(float).T
        assert_close(actual[row], expected, 2**-12 * np.abs(expected).max())  # an eighth of BF16's rounding


@pytest.mark.parametrize("rows", [1, 70])
def test_quantized_matrices_together_give_what_each_does_at_every_tile(rows):
    stacks = [random_stack("asymmetric INT4", (3, n, 96), seed)[0] for seed, n in enumerate((115, 115, 7))]
    x, parts = np.random.default_rng(0).normal(size=(rows, 96)).astype("f"), [[*x.parts.values()] for x in stacks]
    assert build.available()
    products = partial(native.quantized_products, x, stacks[0].form, layer=np.int32(1))
    alone = [products([own])[0] for own in parts]
    assert all(map(np.array_equal, products(parts), alone))
    assert_close(products(parts[:2], activation="silu")[0], np.asarray(gated("silu", *alone[:2])), 1e-5)


@pytest.mark.parametrize("stored", [jnp.float32, jnp.bfloat16, jnp.int8])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(
    ("time", "group", "dim", "capacity", "window", "end"),
    [
        (1, 1, 2, 1, None, 1),
        (1, 3, 6, 37, None, 37),
        (5, 7, 50, 131, 127, 393),
        (67, 3, 34, 263, None, 263),
        (1, 3, 64, 137, None, 137),
        (2, 4, 32, 131, 127, 393),
        (1, 1, 96, 17, 17, 40),
    ],
)
def test_attention_at_the_edges_of_every_tile(dtype, stored, time, group, dim, capacity, window, end):
    """It reads the ring up to its last slot, where a read that goes too far leaves the array."""
    rng, shape = np.random.default_rng(0), (2, 1, 2, capacity, dim)
    queries = rng.normal(size=(1, time, 2 * group, dim)).astype(dtype)
    halves = [rng.uniform(-127, 127, shape).astype(stored) for _ in "kv"]
    scales = [rng.uniform(0.5, 1, shape[:-1]).astype(np.float32) for _ in "kv" if stored == jnp.int8]
    row, start, length, key_end = (np.array([n], np.int32) for n in (0, end - time, time, end))
    scale = 1 / 127 / dim**0.5
    assert build.available()
    arguments = (queries, Ring(*halves, tuple(scales)), np.int32(1), Span(row, start, length), key_end, window, scale)
    actual = jax.jit(native.attend, static_argnums=(5, 6))(*arguments).output

    wide = [half * scale[..., None] for half, scale in zip(halves, scales, strict=True)] if scales else halves
    keys, values = (half[1, 0].astype(float)[:, np.arange(end) % capacity].repeat(group, axis=0) for half in wide)
    distance = np.arange(end - time, end)[:, None] - np.arange(end)
    weights = np.exp(np.einsum("qhd,hkd->hqk", queries[0].astype(float), keys) * scale)
    weights *= (distance >= 0) & (distance < (window or end))
    expected = np.einsum("hqk,hkd->qhd", weights / weights.sum(axis=-1, keepdims=True), values)
    assert_close(actual[0] / 127, expected / 127, 1e-5 if dtype == jnp.float32 else 1e-2)


@pytest.mark.parametrize("rows", [3, 7, 70])
def test_products_are_rounded_as_jax_rounds_them(rows):
    x, stacks = operands(0, rows, 64, (115,), jnp.bfloat16, jnp.bfloat16)
    x[0, 0], x[1, 0] = np.nan, np.inf
    assert build.available()
    products = jax.jit(native.products, static_argnums=3)
    (wide,), (narrow,) = (products(x, stacks, np.int32(2), dtype) for dtype in (jnp.float32, jnp.bfloat16))
    np.testing.assert_array_equal(np.float32(narrow), np.float32(wide.astype(jnp.bfloat16)))


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_the_gated_product_equals_its_parts(dtype, activation):
    assert build.available()
    for rows in (1, 7, 70):
        x, stacks = operands(rows, rows, 50, (115, 115), dtype, dtype)
        x, layer = np.pad(x * dtype(30), ((0, 2), (0, 0))), np.int32(2)
        (actual,) = jax.jit(partial(native.products, dtype=dtype, activation=activation))(x, stacks, layer)
        expected = gated(activation, *(y.astype(dtype) for y in native.products(x, stacks, layer)))
        step = 2**-7 if dtype == jnp.bfloat16 else 1e-5
        np.testing.assert_allclose(np.float32(actual), np.float32(expected), rtol=step, atol=1e-4)


@pytest.mark.parametrize("size", [1, 15, 16, 1024, 5003, 262144])
def test_the_summary_of_logits(size):
    logits = np.random.default_rng(size).normal(size=(7, size)).astype(np.float32) * 3
    logits[1, -1], logits[2, size // 2 :], logits[3, :-1] = 99, 20, -np.inf
    logits[4, 0], logits[5, -1], logits[6] = np.nan, np.nan, -np.inf
    assert build.available()
    best, log_total = map(np.asarray, jax.jit(native.summary)(logits))
    assert best[:4].tolist() == logits[:4].argmax(axis=1).tolist()
    assert_close(log_total[:4], np.logaddexp.reduce(logits[:4].astype(float), axis=1), 1e-5)
    assert not np.isfinite(log_total[4:]).any()
    assert set(best) <= set(range(size))


@pytest.mark.parametrize("size", [1, 2**19 + 3, 3 * 2**20 + 5])
def test_zeros_hold_nothing_of_the_memory_before_them(size):
    assert build.available()
    zeros = jax.jit(native.zeros, static_argnums=(0, 1))
    for _ in range(3):
        jnp.ones(size).block_until_ready()
        assert not np.asarray(zeros((size,), jnp.float32)).any()


def test_callers_on_several_threads():
    cases = [operands(seed, 1 + seed % 2 * 20, 256, (999,), jnp.bfloat16, jnp.int8) for seed in range(60)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda case: check(*case), cases))


def test_a_bad_thread_count_is_refused(monkeypatch):
    monkeypatch.setenv("JAXLLM_CPU_THREADS", "-1")
    with refused("JAXLLM_CPU_THREADS"):
        build.thread_count()


def test_the_threads_keep_to_the_cores_that_loky_counts(monkeypatch):
    monkeypatch.delenv("JAXLLM_CPU_THREADS", raising=False)
    monkeypatch.setattr(build.psutil, "cpu_count", lambda logical: 48)
    for usable, threads in ((3, 3), (96, 48)):
        monkeypatch.setattr(loky, "cpu_count", lambda usable=usable: usable)
        assert build.thread_count() == threads


@pytest.mark.parametrize(
    ("compiler", "reason"),
    [
        ("no-such-compiler", "no-such-compiler was not found. Install a C++ compiler"),
        ("false", "false failed with status 1"),
        ("sh -c 'echo In file x >&2; echo a.h: error: no such type >&2; false'", "a.h: error: no such type"),
        ("sh -c 'echo ld: No space left >&2; echo collect2: error: ld returned 1 >&2; false'", "ld: No space left"),
    ],
)
def test_if_the_build_fails_one_line_says_why(monkeypatch, caplog, compiler, reason):
    monkeypatch.setenv("CXX", compiler)
    assert build.started.__wrapped__() is None
    (line,) = caplog.messages
    assert reason in line
    assert ("Install" in line) == ("not found" in line)
    assert "slower" in line
    assert "\n" not in line


@pytest.mark.parametrize(("vendor", "paired"), [("AuthenticAMD", True), ("GenuineIntel", False)])
def test_bfloat16_is_multiplied_in_pairs_only_where_that_is_faster(monkeypatch, vendor, paired):
    monkeypatch.setattr(build, "_cpu_says", lambda key: [vendor] if key == "vendor_id" else ["avx512_bf16"])
    assert build.pairs_are_faster() == paired


@pytest.fixture
def library_on(monkeypatch, tmp_path):
    """The file that a machine would load from a shared home. Its compiler only creates that file."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", """sh -c 'for last; do :; done; echo library > "$last"'""")

    def library_on(host, cpuinfo):
        monkeypatch.setattr(platform, "node", lambda: host)
        monkeypatch.setattr(build, "_CPUINFO", tmp_path / host)
        if cpuinfo:
            (tmp_path / host).write_text(cpuinfo)
        build._cpu_says.cache_clear()
        return build.built()

    yield library_on
    build._cpu_says.cache_clear()


@pytest.mark.parametrize("damaged", ["", "lib", "librarx\n"])
def test_a_damaged_library_is_built_again(library_on, capsys, damaged):
    library_on("host", None).write_text(damaged)
    library = library_on("host", None)
    assert (library.read_text(), [*library.parent.iterdir()]) == ("library\n", [library])
    assert library_on("host", None) == library
    assert capsys.readouterr().err.count("Building") == 2


def test_without_a_cache_folder_the_library_is_built_in_a_private_one(library_on, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    library = library_on("host", None)
    assert (library.read_text(), library.parent.stat().st_mode & 0o777) == ("library\n", 0o700)
    assert "cannot be kept" in caplog.text


def test_a_kept_library_that_does_not_load_gives_way_to_a_new_one(library_on, monkeypatch):
    kept = library_on("host", None)

    def load_library(path):
        if path == str(kept):
            raise OSError("failed to map segment from shared object")
        return path

    monkeypatch.setattr(build.ctypes, "CDLL", load_library)
    assert build._opened() != str(kept)


def test_only_machines_with_the_same_cpu_share_a_library(library_on):
    x86 = "vendor_id\t: GenuineIntel\nmodel\t\t: {}\nmodel name\t: Xeon\ncpu MHz\t\t: {}\nflags\t\t: {}\n".format
    arm = "Features\t: {}\nCPU part\t: {}\n".format
    machines = [
        x86(85, 2000, "avx2 avx512f"),
        x86(85, 2000, "avx2"),
        x86(143, 2000, "avx2 avx512f"),
        arm("asimd sve", "0xd40"),
        arm("asimd", "0xd40"),
        arm("asimd", "0xd0c"),
        None,
        None,
    ]
    libraries = [library_on(f"host{number}", cpuinfo) for number, cpuinfo in enumerate(machines)]
    assert len(set(libraries)) == len(machines)
    assert library_on("twin", x86(85, 3100, "avx2 avx512f")) == libraries[0]
