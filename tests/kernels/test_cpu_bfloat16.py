import jax
import numpy as np
import pytest

import jaxllm
from jaxllm.devices.sharding import build_mesh
from jaxllm.families import describe
from jaxllm.kernels.choose import preferred_backend
from jaxllm.kernels.cpu_bfloat16 import take_rows, take_rows_in_loop
from jaxllm.model.cache import cache_shapes
from jaxllm.model.decoder import Decoder
from tests.support.checkpoints import PLAMO, random_ids
from tests.support.full_size import pools_of, trace_step
from tests.support.models import load, shard_bytes, with_kernels
from tests.support.small_gemma import SMALL_GEMMA


@pytest.mark.parametrize(("step", "shape"), [(jaxllm.decode, (1,)), (jaxllm.prefill, (1, 16))])
@pytest.mark.parametrize("kernels", [{}, {"attention": (), "products": "xla"}])
def test_no_step_widens_or_copies_the_stacked_weights_or_the_cache(step, shape, kernels):
    config = PLAMO | {"num_hidden_layers": 1024, "hidden_size": 256, "window_size": 512, "vocab_size": 2**16}
    model = Decoder(describe(config, "test").spec, preferred_backend(build_mesh({}, jax.devices())), "bfloat16")
    cache = cache_shapes(with_kernels(model, **kernels), 1, 1024)
    compiled = jax.jit(step, donate_argnums=1).lower(model, cache, np.zeros(shape, np.int32)).compile()
    assert compiled.memory_analysis().alias_size_in_bytes >= shard_bytes(cache)
    smallest_stack = model.blocks[0].attention.key.get_value()
    assert compiled.memory_analysis().temp_size_in_bytes < shard_bytes(smallest_stack)


@pytest.mark.parametrize("tokens", [1, 8])
def test_no_step_copies_a_shared_cache_or_widens_the_per_layer_table(tokens):
    sizes = {"vocab_size": 2**16, "vocab_size_per_layer_input": 2**16, "hidden_size_per_layer_input": 64}
    config = SMALL_GEMMA | sizes | {"sliding_window": 2**14, "max_position_embeddings": 2**15}
    model = Decoder(describe(config, "test").spec, preferred_backend(build_mesh({}, jax.devices())), "bfloat16")
    compiled = trace_step(model, tokens, frames=2048).lower().compile()
    pools = pools_of(model, 2048)
    assert compiled.memory_analysis().temp_size_in_bytes < min(shard_bytes(pool.keys) for pool in pools) / 2


def test_a_step_does_not_widen_the_embedding():
    spec = describe(PLAMO | {"hidden_size": 256, "vocab_size": 2**16}, "test").spec
    model = Decoder(spec, preferred_backend(build_mesh({}, jax.devices())), "bfloat16")
    compiled = trace_step(model, 1).lower().compile()
    assert compiled.memory_analysis().temp_size_in_bytes < shard_bytes(model.embedding) / 4


def test_a_lookup_of_bits_has_the_gradient_of_a_plain_one():
    table, ids = jax.random.normal(jax.random.key(0), (5, 3), "bfloat16"), np.array([[4, 1, 4]])
    gradients = [
        jax.grad(lambda x, take=take: (take(x, ids) ** 2).sum())(table) for take in (take_rows_in_loop, take_rows)
    ]
    assert gradients[0].any()
    assert np.array_equal(*gradients)


def test_gradients_pass_through_the_bit_casts(plamo):
    def gradient(dtype):
        loss = jax.jit(jax.grad(lambda model: jax.nn.logsumexp(model(random_ids(1, 12)), axis=-1).sum()))
        return np.asarray(loss(load(plamo, dtype=dtype).model).blocks[0].attention.query.get_value(), np.float32)

    narrow, wide = gradient("bfloat16"), gradient("float32")
    assert np.linalg.norm(narrow - wide) < 0.1 * np.linalg.norm(wide)
