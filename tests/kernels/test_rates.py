"""The measuring of rates, against a clock that only a pretended device moves."""

from functools import partial
from types import SimpleNamespace

import pytest

from jaxllm.kernels import rates


@pytest.mark.parametrize(("fastest", "slow_spell"), [(0.01, 0), (0.01, 1.5), (1, 6)])
def test_neither_compiling_nor_a_slow_spell_lowers_the_rate(monkeypatch, fastest, slow_spell):
    now, compiled = -120, set()

    def call(seconds):
        nonlocal now
        now += seconds * (2 if now < slow_spell else 1) if seconds in compiled else 60
        compiled.add(seconds)
        return SimpleNamespace(block_until_ready=lambda: None)

    monkeypatch.setattr(rates, "time", SimpleNamespace(perf_counter=lambda: now))
    programs = [partial(call, fastest), partial(call, 1.5 * fastest)]
    assert rates._best_seconds(programs, calls=2) == pytest.approx(fastest)
