"""Every way of dequantizing each form, against the formats' definitions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm.checkpoints.quantized_matrix import Grid, Matrix
from jaxllm.devices.sharding import build_mesh
from jaxllm.kernels import native
from jaxllm.kernels.choose import portable_backend, preferred_backend
from jaxllm.kernels.experts_dense import product_as_sum
from jaxllm.kernels.matmul import linear
from jaxllm.kernels.native import build
from jaxllm.kernels.quantized import Quantized
from jaxllm.spec.forms import Fp8Form, Int4Form, Int8Form, Mxfp4Form, Nvfp4Form
from tests.support.models import assert_close
from tests.support.quantized import FP4, check_matmul, random_stack

BYTES = np.arange(256, dtype=np.uint8)


def every_code(form):
    """A row for each byte, which has it in another place. In MXFP4, the last row's scale is NaN."""
    rows = np.arange(256)
    if form == "MXFP4":
        codes, exponents, values = np.zeros((256, 16), np.uint8), np.uint8(rows % 200 + 20), np.zeros((256, 32))
        codes[rows, rows % 16], exponents[-1] = BYTES, 255
        values[rows, rows % 16 * 2], values[rows, rows % 16 * 2 + 1] = FP4[BYTES % 16], FP4[BYTES // 16]
        scales = np.where(exponents == 255, np.nan, 2.0 ** (exponents - 127.0))
        return Quantized(Mxfp4Form(), codes, exponents[:, None]), np.float32(values * scales[:, None])
    if form == "INT4":
        codes, zero_points = np.repeat(BYTES[:, None], 16, axis=1), np.int8(rows % 16 - 8)[:, None]
        values = np.tile(np.stack([rows % 16, rows // 16], axis=1), 16) - 8 - zero_points
        scales = np.float32(1 / (rows + 3))[:, None]
        return Quantized(Int4Form(has_zero_points=True), codes, scales, zero_points), np.float32(values) * scales
    sign, exponent, fraction = rows >> 7, rows >> 3 & 15, (rows & 7) / 8
    sizes = np.where(exponent == 0, fraction * 2.0**-6, (1 + fraction) * 2.0 ** (exponent - 7))
    if form == "NVFP4":  # every scale, too
        codes, scales = np.repeat(BYTES[:, None], 16, axis=1), np.repeat(BYTES[::-1, None], 2, axis=1)
        factors = np.float32(np.where(rows & 127 == 127, np.nan, (-1.0) ** sign * sizes))[::-1, None] / 8
        values = np.tile(np.stack([FP4[BYTES % 16], FP4[BYTES // 16]], axis=1), 16)
        return Quantized(Nvfp4Form(), codes, scales, global_scale=np.float32([[8]])), values * factors
    codes, scales, values = np.zeros((256, 32), np.uint8), np.float32(1 / (rows + 3)), np.zeros((256, 32))
    codes[rows, rows % 32] = BYTES
    values[rows, rows % 32] = np.where(rows & 127 == 127, np.nan, (-1.0) ** sign * sizes)
    return Quantized(Fp8Form(), codes, scales[:, None]), np.float32(values * scales[:, None])


def on_host(matrix):
    grids = {name: Grid(part.__getitem__, matrix.block_of(name)) for name, part in matrix.parts.items()}
    return Matrix(matrix.form, grids).dequantized(tuple(slice(0, size) for size in matrix.shape), np.float32)


def natively(matrix, rows):
    assert build.available()
    stacks, products = [[x[None] for x in matrix.parts.values()]], jax.jit(native.quantized_products, static_argnums=1)
    return np.concatenate([products(x, matrix.form, stacks, 0)[0] for x in np.eye(32).reshape(-1, rows, 32)]).T


DECODERS = {
    "host": on_host,
    "as an array": jax.jit(lambda matrix: matrix.as_array(jnp.float32)),
    "by blocks": jax.jit(lambda matrix: matrix.matmul_by_blocks(jnp.eye(32)).T),
    "as a sum": jax.jit(lambda matrix: product_as_sum(jnp.eye(32)[:, None], matrix, jnp.asarray).T),
    "native": lambda matrix: natively(matrix, 32),
    "native, for few rows": lambda matrix: natively(matrix, 1),
}


@pytest.mark.parametrize("form", ["MXFP4", "FP8", "INT4", "NVFP4"])
@pytest.mark.parametrize("decoder", DECODERS)
def test_every_code_has_its_exact_value(form, decoder):
    matrix, expected = every_code(form)
    actual, has_nan = np.asarray(DECODERS[decoder](matrix)), np.isnan(expected).any(axis=1)
    np.testing.assert_array_equal(actual[~has_nan], expected[~has_nan])
    assert np.isnan(actual[np.isnan(expected)]).all()


@pytest.mark.parametrize("form", [Fp8Form(), Int8Form(), Int4Form(), Mxfp4Form()], ids=lambda form: form.name)
def test_short_floats_have_every_numbers_value(form):
    codes = BYTES[(BYTES & 127 != 127) | (form.name != "FP8")].view(form.code_dtype)
    for read in (form.short_floats, jax.jit(form.short_floats)):
        assert_close(np.float32(read(codes)).T.ravel() * form.unit, form.values(codes, np.float32), 0)


@pytest.mark.parametrize("form", ["FP8", "asymmetric INT4", "NVFP4"])
@pytest.mark.parametrize("rows", [1, 8, 9])
@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-5), (jnp.bfloat16, 3e-2)])
def test_few_rows_multiply_the_codes_and_more_the_dequantized_matrix(form, rows, dtype, tolerance):
    (matrix, values), backend = random_stack(form, (24, 64)), portable_backend(build_mesh({}, jax.devices()))
    x = np.random.default_rng(1).normal(size=(1, rows, 64)).astype(dtype)
    assert_close(jax.jit(linear, static_argnums=2)(x, matrix, backend), x.astype(float) @ values.T, tolerance)


@pytest.mark.accelerator
@pytest.mark.parametrize("tokens", [1, 20, 300])
@pytest.mark.parametrize(
    ("form", "block"), [("INT4", (1, 64)), ("asymmetric INT4", (1, 128)), ("NVFP4", None), ("FP8", (128, 128))], ids=str
)
def test_matmuls_on_this_accelerator(form, block, tokens):
    backend = preferred_backend(build_mesh({}, jax.devices()))
    assert backend.platform != "cpu", "JAX sees no TPU or GPU"
    check_matmul(backend, form, block, tokens)
