"""Matmuls that quantize their inputs, against the definition in float64."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from jaxllm.checkpoints.opening import open_config
from jaxllm.devices.sharding import build_mesh
from jaxllm.kernels import choose, eight_bit
from jaxllm.kernels.backend import left_out
from jaxllm.kernels.matmul import gated_matmul, in_place, linear
from jaxllm.kernels.native import build
from jaxllm.kernels.quantized import Quantized
from jaxllm.kernels.trials import checked_backend
from jaxllm.model.mlp import gated
from jaxllm.spec.storage import RECIPES
from tests.support.checkpoints import PLAMO
from tests.support.full_size import abstract_tpus
from tests.support.models import assert_close

WAYS = ["fp8", "w8a8", "native w8a8"]
in_float32 = jax.jit(partial(linear, dtype=jnp.float32), static_argnums=2)


def backend_for(way, **sizes):
    mesh = build_mesh(sizes, jax.devices())
    if not way.startswith("native"):
        return replace(choose.portable_backend(mesh), matmuls=("fp8", "int8"))
    if not build.has_vnni():
        pytest.skip("This CPU has no VNNI.")
    return choose.preferred_backend(mesh)


def operands(way, tokens, inputs, outputs, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(1, tokens, inputs)) * rng.uniform(0.2, 1, (tokens, 1)) + rng.normal(size=(tokens, 1))
    matrix = np.float32(rng.normal(size=(outputs, inputs)) / inputs**0.5)
    return x.astype(jnp.bfloat16), jax.jit(Quantized.of, static_argnums=1)(matrix, RECIPES[way.split()[-1]].form)


def values_of(weight):
    return np.asarray(weight.codes).view(weight.form.number_dtype).astype(float) * np.asarray(weight.scales)[:, :1]


def rounded(x, way):
    """The scales and the quotients are float32, which settles the ties."""
    x = np.float32(x)
    if way == "fp8":
        scales = np.abs(x).max(axis=-1, keepdims=True) / 448
        return (x / scales).astype(ml_dtypes.float8_e4m3fn).astype(float) * scales
    lowest, highest = np.minimum(x.min(axis=-1, keepdims=True), 0), np.maximum(x.max(axis=-1, keepdims=True), 0)
    scales = (highest - lowest) / 255
    first = np.round(lowest / scales)
    return np.clip(np.round(x / scales), first, first + 255).astype(float) * scales


def assert_rounded_so(actual, expected, exact):
    """XLA may divide by a reciprocal, and so break a tie the other way. That must be a small part of the rounding."""
    assert np.linalg.norm(actual - expected) < 0.25 * np.linalg.norm(exact - expected)
    assert np.median(np.abs(actual - expected)) < 1e-5


def test_native_int8_matmuls_at_the_edges_of_every_tile():
    backend = backend_for("native w8a8")
    sizes = zip((1, 2, 3, 4, 5, 6, 7, 8, 9, 16, 17, 47, 64, 131), (64, 4, 52, 200) * 4, strict=False)
    for tokens, inputs in (*sizes, (5, 4100), (70, 8260)):  # the last takes the inputs in several parts
        x, weight = operands("w8a8", tokens, inputs, 115, seed=tokens)
        assert_close(in_float32(x, weight, backend), rounded(x, "w8a8") @ values_of(weight).T, 1e-5)


@pytest.mark.parametrize("way", ["fp8", "w8a8"])
@pytest.mark.parametrize("tp", [1, 4])
def test_each_device_rounds_its_share_of_each_token(way, tp):
    x, weight = operands(way, 40, 256, 48)
    actual = in_float32(x, weight.in_blocks((1, 256 // tp)), backend_for(way, dp=2, tp=tp))
    shares = rounded(x.reshape(1, 40, tp, -1), way).reshape(x.shape)
    assert_rounded_so(actual, shares @ values_of(weight).T, x.astype(float) @ values_of(weight).T)


@pytest.mark.parametrize("way", WAYS)
def test_a_token_does_not_depend_on_the_others(way):
    (x, weight), backend = operands(way, 20, 64, 48), backend_for(way)
    x[0, 1], x[0, 2, 5], x[0, 3, 5], x[0, 4, 5], x[0, 5], x[0, 6] = 0, np.nan, np.inf, -np.inf, 1e-38, 1e30
    together = np.asarray(in_float32(x, weight, backend))[0]
    assert not together[1].any()
    assert not np.isfinite(together[2:5]).any()
    assert np.isfinite(together[5:]).all()
    for token in (0, 19):
        assert_close(in_float32(x[:, token : token + 1], weight, backend)[0, 0], together[token], 1e-6)


@pytest.mark.parametrize("way", ["w8a8", "native w8a8"])
@pytest.mark.parametrize("inputs", [2**16, 2**16 + 1024])
def test_the_largest_sums_do_not_overflow(way, inputs):
    codes, scales = jnp.full((2, inputs), -128, jnp.int8), jnp.full((2, 1), 1 / inputs)
    weight = Quantized(RECIPES["w8a8"].form, codes, scales).with_row_sums()
    x = np.array([[[1], [-1]]], jnp.bfloat16).repeat(inputs, axis=-1)
    assert_close(in_float32(x, weight, backend_for(way))[0], [[-128] * 2, [128] * 2], 1e-4)


@pytest.mark.parametrize("way", WAYS)
def test_inputs_stay_as_they_are_in_float32_and_without_the_kernel(way):
    (x, weight), backend = operands(way, 5, 64, 48), backend_for(way)
    exact = x.astype(float) @ values_of(weight).T
    assert np.abs(in_float32(x, weight, backend) - exact).max() > 1e-3
    assert_close(in_float32(np.float32(x), weight, backend), exact, 1e-5)
    assert_close(in_float32(x, weight, backend.without({"fp8", "int8"})), exact, 1e-5)
    assert_close(in_float32(x, replace(weight, form=type(weight.form)()), backend), exact, 1e-5)
    with left_out(("fp8", "int8")):
        assert_close(in_float32(x, weight, backend), exact, 1e-5)


@pytest.mark.parametrize("way", WAYS)
def test_the_gradient_passes_straight_through_the_rounding(way):
    (x, weight), backend = operands(way, 5, 64, 48), backend_for(way)
    y, pull_back = jax.vjp(lambda x: in_float32(x, weight, backend), x)
    assert_close(y, in_float32(x, weight, backend), 0)
    assert_close(pull_back(y)[0], np.asarray(y, float) @ values_of(weight), 5e-2)


@pytest.mark.parametrize("way", RECIPES)
@pytest.mark.parametrize("tokens", [1, 70])
def test_the_native_gated_matmul_equals_its_parts(way, tokens):
    backend = choose.preferred_backend(build_mesh({}, jax.devices()))
    (x, gate), (_, up) = (operands(way, tokens, 64, 115, seed) for seed in (0, 1))
    gate, up = in_place([gate, up], backend)
    expected = gated("silu", linear(x, gate, backend), linear(x, up, backend))
    actual = gated_matmul(x, gate, up, "silu", backend)
    np.testing.assert_allclose(np.float32(actual), np.float32(expected), rtol=2**-7, atol=1e-4)


@pytest.mark.parametrize(
    ("chip", "kernels"), [("v4", ()), ("v5e", ("int8",)), ("v5p", ("int8",)), ("v6e", ("int8",)), ("v7x", ("fp8",))]
)
def test_what_each_tpu_multiplies_in(chip, kernels):
    assert choose.tpu_backend(abstract_tpus(chip, tp=4)).matmuls == kernels


def test_what_each_gpu_multiplies_in():
    mesh = build_mesh({}, jax.devices())
    kernels = [choose.gpu_backend(mesh, capability).matmuls for capability in (7.5, 8.0, 8.6, 8.9, 9.0, 10.0)]
    assert kernels == [(), ("int8",), ("int8",), ("fp8", "int8"), ("fp8", "int8", "dequant"), ("fp8", "int8")]


def test_a_matmul_with_wrong_answers_fails_its_trial(monkeypatch):
    spec, backend = open_config(PLAMO).spec, backend_for("fp8")
    assert checked_backend(backend, spec, jnp.bfloat16).matmuls == ("fp8", "int8")
    right = eight_bit._fp8_matmul
    monkeypatch.setattr(eight_bit, "_fp8_matmul", lambda *arguments: 1.1 * right(*arguments))
    with pytest.warns(RuntimeWarning, match="the fp8 kernel failed"):
        assert checked_backend(backend, spec, jnp.bfloat16).matmuls == ("int8",)
