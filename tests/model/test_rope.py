import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm.devices.ring_shape import ring_capacity
from jaxllm.families.rope import rope_spec
from jaxllm.model.rope import Rotation


@pytest.mark.parametrize("position", [257, 4095, 262143])
def test_bfloat16_input_turns_by_float32_phases(position):
    x = np.random.default_rng(0).normal(size=128).astype(jnp.bfloat16)
    powers = (1e6 ** (np.arange(64) / 64)).astype(np.float32)
    phases = (np.float32(position) * (1 / powers)).astype(np.float64)
    turned = (x[:64].astype(float) + 1j * x[64:].astype(float)) * np.exp(1j * phases)
    actual = Rotation.at(jnp.array([[position]]), rope_spec({"rope_theta": 1e6}, 128, "test"))(x[None, None, None])
    expected = np.concatenate([turned.real, turned.imag])
    np.testing.assert_allclose(np.asarray(actual, float).ravel(), expected, rtol=2**-8, atol=1e-6)


@pytest.mark.parametrize(("keys", "capacity"), [(4, 4), (129, 256), (2048, 2048), (2049, 2304), (262144, 262144)])
def test_ring_capacity(keys, capacity):
    assert ring_capacity(keys) == capacity
