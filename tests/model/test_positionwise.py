"""An edit that mixes positions is refused wherever a KV cache is used, and runs as written elsewhere."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxllm
from jaxllm.devices.sharding import build_mesh
from jaxllm.kernels.choose import portable_backend
from jaxllm.model.positionwise import check_positionwise
from tests.support.checkpoints import PLAMO, random_ids
from tests.support.models import assert_close, cached_logits, refused
from tests.support.routed import DEEPSEEK
from tests.support.small_gemma import SHALLOW, SMALL_GEMMA

IDS = random_ids(1, 6)
CONFIG = PLAMO | {"num_hidden_layers": 1, "sliding_window_pattern": 1}


def shifted(x, lag=1):
    return x + 0.01 * jnp.pad(x, ((0, 0), (lag, 0), *[(0, 0)] * (x.ndim - 2)))[:, :-lag]


class Before(nnx.Module):
    """Applies a function to a module's input."""

    def __init__(self, function, inner):
        self.function, self.inner = function, inner

    def __call__(self, x, *others):
        return self.inner(self.function(x), *others)


def wrap(owner, name, function):
    setattr(owner, name, Before(function, getattr(owner, name)))


@pytest.fixture(scope="module")
def lm():
    return jaxllm.random_model(CONFIG, mesh="tp=1", dtype="float32", max_length=16, max_batch_size=1)


class ShiftedEmbedding(jaxllm.Decoder):
    def embed(self, tokens, dtype, **options):
        return shifted(super().embed(tokens, dtype, **options))


def on_the_mesh(model):
    sharding = jax.NamedSharding(build_mesh({"tp": 2}, jax.devices()), jax.P())
    model.backend = portable_backend(sharding.mesh)
    wrap(model.blocks[0], "mlp", lambda x: shifted(jax.lax.with_sharding_constraint(x, sharding)))


class RootOfWeight(jaxllm.MLP):
    def __call__(self, x, backend):
        return shifted(x) * jnp.sqrt(self.up[...][0])


FAR = ((0, 0, 0), (64, -64, 0), (0, 0, 0))
MIXING = {
    "on the model's own mesh": on_the_mesh,
    "with positive weights": lambda model: setattr(model.blocks[0].mlp, "__class__", RootOfWeight),
    "a long shift": lambda model: wrap(model.blocks[0], "mlp", lambda x: shifted(x, 40)),
    "a shift beyond the short trial": lambda model: wrap(model.blocks[0], "mlp", lambda x: shifted(x, 200)),
    "a roll": lambda model: wrap(model.blocks[0], "mlp", lambda x: jnp.roll(x, 128, axis=1)),
    "a shift in one step": lambda model: wrap(model.blocks[0], "mlp", lambda x: x + jax.lax.pad(x, 0.0, FAR)),
    "late positions": lambda model: wrap(model.blocks[0], "mlp", lambda x: x + (np.arange(x.shape[1]) > 99)[:, None]),
    "long rows": lambda model: wrap(model.blocks[0], "mlp", lambda x: 2 * x if x.shape[1] > 99 else x),
    "positions": lambda model: wrap(model.blocks[0], "mlp", lambda x: x + jnp.arange(x.shape[1])[:, None] / 5000),
    "the batch": lambda model: wrap(model.blocks[0], "pre_mlp_norm", lambda x: x - 0.1 * x.mean(axis=0)),
    "the queries": lambda model: wrap(model.blocks[0].attention, "query_norm", shifted),
    "a function": lambda model: setattr(model, "final_norm", lambda x: jnp.cumsum(x, axis=1)),
    "the embedding": lambda model: setattr(model, "__class__", ShiftedEmbedding),
}


@pytest.mark.parametrize("name", MIXING)
def test_each_way_to_mix_is_found(lm, name):
    model = nnx.clone(lm.model)
    MIXING[name](model)
    with refused("depends on other tokens"):
        check_positionwise(model, 256)


@pytest.mark.parametrize("config", [DEEPSEEK, SMALL_GEMMA | SHALLOW], ids=["latent attention", "shared caches"])
@pytest.mark.exhaustive
def test_other_families_are_tried_too(config):
    model = jaxllm.random_model(config, mesh="tp=1", dtype="float32", max_length=16).model
    last = len(model.blocks) - 1
    wrap(model.blocks[last], "attention", jnp.tanh)
    check_positionwise(model, 256)
    wrap(model.blocks[last], "attention", shifted)
    with refused(f"blocks.{last}.attention"):
        check_positionwise(model, 256)


def test_every_cached_call_refuses_and_the_plain_pass_runs(lm):
    edited = lm.with_weights(lm.model)
    model, cache = edited.model, jaxllm.init_cache(lm.model, 1, 8)
    wrap(model.blocks[0], "mlp", shifted)
    calls = [
        lambda: jaxllm.prefill(model, cache, IDS),
        lambda: jax.jit(jaxllm.decode)(model, cache, IDS[:, 0]),
        lambda: edited.generate([1, 2], max_new_tokens=1),
    ]
    for call in calls:
        with refused(r"With blocks\.0\.mlp, a token's result depends on other tokens"):
            call()
    assert np.abs(edited.logits(IDS) - lm.logits(IDS)).max() > 1e-4


def test_an_edit_that_rounds_and_mixes_nothing_decodes(lm):
    model = nnx.clone(lm.model)
    wrap(model.blocks[0], "post_mlp_norm", lambda x: jnp.tanh(x.astype("bfloat16")).astype(x.dtype))
    assert_close(cached_logits(model, IDS, 4), model(IDS)[:, 3:], 0.05)


def test_a_row_is_tried_as_long_as_the_cache(lm):
    model = nnx.clone(lm.model)
    wrap(model.blocks[0], "mlp", lambda x: shifted(x, 100))
    assert_close(cached_logits(model, IDS, 4), model(IDS)[:, 3:])
    with refused("depends on other tokens"):
        jaxllm.prefill(model, jaxllm.init_cache(model, 1, 128), IDS)


def test_an_ordinary_edit_needs_no_long_row(lm):
    model = nnx.clone(lm.model)
    wrap(model.blocks[0], "mlp", jax.nn.softmax)
    wrap(model, "final_norm", jnp.tanh)
    check_positionwise(model, 2**40)


def test_a_stock_model_is_never_tried(lm, monkeypatch):
    tried = []
    monkeypatch.setattr("jaxllm.model.positionwise._mixes_positions", lambda *arguments: tried.append(arguments))
    check_positionwise(lm.model, 256)
    assert not tried


def test_an_edit_that_cannot_be_tried_must_vouch_for_itself(lm):
    model = nnx.clone(lm.model)
    wrap(model.blocks[0], "mlp", lambda x: x.reshape(1, 1, 32))
    with refused("cannot be checked that blocks.0.mlp decodes.*needs_no_cache"):
        check_positionwise(model, 256)
    model.blocks[0].mlp.needs_no_cache = True
    check_positionwise(model, 256)


@pytest.mark.parametrize(("given", "tried"), [(20_000, 20_000), (None, 8192)])
def test_the_engine_tries_a_row_of_the_length_that_was_given(given, tried, monkeypatch):
    lengths = set()
    monkeypatch.setattr("jaxllm.engine.runner.check_positionwise", lambda _, length: lengths.add(length))
    config = PLAMO | {"max_position_embeddings": 32_768}
    jaxllm.random_model(config, mesh="tp=1", max_length=given, max_batch_size=1).generate([5], max_new_tokens=2)
    assert lengths == {tried}
