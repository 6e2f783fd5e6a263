"""Every way of decoding MXFP4 and FP8, against the formats' definitions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm.checkpoints.encoded_matrix import EncodedMatrix
from jaxllm.devices.sharding import build_mesh
from jaxllm.kernels import native
from jaxllm.kernels.choose import portable_backend
from jaxllm.kernels.encoded import Encoded, product_as_sum, product_by_blocks
from jaxllm.kernels.matmul import linear
from jaxllm.kernels.native import build
from jaxllm.spec.encoding import MXFP4, Encoding
from tests.support.encoded import FP4, random_stack
from tests.support.models import assert_close

BYTES = np.arange(256, dtype=np.uint8)


def every_code(form):
    """A row for each byte, which has it in another place. In MXFP4, the last row's scale is NaN."""
    rows = np.arange(256)
    if form == "MXFP4":
        codes, exponents, values = np.zeros((256, 16), np.uint8), np.uint8(rows % 200 + 20), np.zeros((256, 32))
        codes[rows, rows % 16], exponents[-1] = BYTES, 255
        values[rows, rows % 16 * 2], values[rows, rows % 16 * 2 + 1] = FP4[BYTES % 16], FP4[BYTES // 16]
        scales = np.where(exponents == 255, np.nan, 2.0 ** (exponents - 127.0))
        return Encoded(codes, exponents[:, None]), np.float32(values * scales[:, None])
    sign, exponent, fraction = rows >> 7, rows >> 3 & 15, (rows & 7) / 8
    sizes = np.where(exponent == 0, fraction * 2.0**-6, (1 + fraction) * 2.0 ** (exponent - 7))
    codes, scales, values = np.zeros((256, 32), np.uint8), np.float32(1 / (rows + 3)), np.zeros((256, 32))
    codes[rows, rows % 32] = BYTES
    values[rows, rows % 32] = np.where(rows & 127 == 127, np.nan, (-1.0) ** sign * sizes)
    return Encoded(codes, scales[:, None]), np.float32(values * scales[:, None])


def on_host(matrix):
    encoding = MXFP4 if matrix.is_mxfp4 else Encoding("FP8", matrix.block)
    whole = tuple(slice(0, size) for size in matrix.shape)
    return EncodedMatrix(encoding, *(part.__getitem__ for part in matrix)).widened(whole, np.float32)


def natively(matrix):
    assert build.available()
    return jax.jit(native.encoded_product)(jnp.eye(32), jax.tree.map(lambda x: x[None], matrix), np.int32(0)).T


DECODERS = {
    "host": on_host,
    "widened": jax.jit(lambda matrix: matrix.widened(jnp.float32)),
    "by blocks": jax.jit(lambda matrix: product_by_blocks(jnp.eye(32), matrix).T),
    "as a sum": jax.jit(lambda matrix: product_as_sum(jnp.eye(32)[:, None], matrix, jnp.asarray).T),
    "native": natively,
}


@pytest.mark.parametrize("form", ["MXFP4", "FP8"])
@pytest.mark.parametrize("decoder", DECODERS)
def test_every_code_has_its_exact_value(form, decoder):
    matrix, expected = every_code(form)
    actual, has_nan = np.asarray(DECODERS[decoder](matrix)), np.isnan(expected).any(axis=1)
    np.testing.assert_array_equal(actual[~has_nan], expected[~has_nan])
    assert np.isnan(actual[np.isnan(expected)]).all()


@pytest.mark.parametrize("rows", [1, 8, 9])
@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-5), (jnp.bfloat16, 3e-2)])
def test_few_rows_multiply_the_codes_and_more_the_widened_matrix(rows, dtype, tolerance):
    (matrix, values), backend = random_stack("FP8", (24, 64)), portable_backend(build_mesh({}, jax.devices()))
    x = np.random.default_rng(1).normal(size=(1, rows, 64)).astype(dtype)
    assert_close(jax.jit(linear, static_argnums=2)(x, matrix, backend), x.astype(float) @ values.T, tolerance)
