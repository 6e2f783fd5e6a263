"""The measuring of rates. Where there is a clock, only a pretended device moves it."""

from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

from jaxllm.devices.sharding import build_mesh
from jaxllm.kernels import rates
from jaxllm.kernels.choose import preferred_backend
from jaxllm.kernels.native import build


@pytest.mark.parametrize(("fastest", "slow_spell"), [(0.01, 0), (0.01, 1.5), (1, 6)])
def test_neither_compiling_nor_a_slow_spell_lowers_the_rate(monkeypatch, fastest, slow_spell):
    now, compiled = -120, set()

    def call(seconds):
        nonlocal now
        now += seconds * (2 if now < slow_spell else 1) if seconds in compiled else 60
        compiled.add(seconds)
        return 7

    monkeypatch.setattr(rates, "time", SimpleNamespace(perf_counter=lambda: now))
    assert rates._best_rate([partial(call, fastest), partial(call, 1.5 * fastest)]) == pytest.approx(7 / fastest)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_the_cpu_ceiling_counts_each_multiply_add_on_every_lane_and_thread(monkeypatch, dtype):
    monkeypatch.setattr(rates, "_best_rate", lambda bursts: bursts[-1]())
    features = build.cpu_features()
    lanes, registers = (16, 24) if "avx512f" in features else (8, 12) if "avx2" in features else (4, 12)
    in_a_lane = 2 if dtype == jnp.bfloat16 and build.pairs_are_faster() else 1
    steps = build.thread_count() * 64 * 2**14
    backend = preferred_backend(build_mesh({}, jax.devices()[:1]))
    assert rates.flop_rate(backend, dtype) == 2 * in_a_lane * lanes * registers * steps
