"""Each kernel's on-chip memory, by arithmetic. Lowering would accept a kernel of any size."""

import jax.numpy as jnp
import pytest

from jaxllm.spec.storage import Storage
from tests.support.full_size import (
    abstract_tpus,
    placed,
    trace_decode,
    trace_step,
    trace_tower,
    trace_training_step,
)
from tests.support.vmem import estimated_bytes, pallas_calls, scalar_bytes

VMEM_BYTES = 16 * 2**20  # all that a v4 core has, and the least of any chip
SMEM_BYTES = 2**20  # of scalar memory, from v4 on
# Between them: the widest heads, the most KV heads, the most queries to a KV head, an odd number, and experts.
# A single chip is the worst case, because it holds every head.
PRESETS = ["plamo3-31b", "gemma4-31b", "gemma4-26b-a4b", "llama2-7b", "llama3.1-405b", "qwen2.5-7b", "gpt-oss-20b"]
PRESETS += ["deepseek-v3"]  # whose 128 heads share one latent

pytestmark = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])


def assert_fits(traced):
    sizes = [(estimated_bytes(call), call.params["name"] or "megablox") for call in pallas_calls(traced.jaxpr.jaxpr)]
    size, kernel = max(sizes)
    assert size <= VMEM_BYTES, kernel


@pytest.mark.parametrize("int8_cache", [False, True])
@pytest.mark.parametrize("preset", PRESETS)
def test_decode_and_prefill(preset, dtype, int8_cache):
    model = placed(preset, abstract_tpus(), dtype, Storage(int8_cache=int8_cache))
    assert_fits(trace_decode(model))
    assert_fits(trace_step(model, 2048, images=preset.startswith("gemma4")))


@pytest.mark.parametrize("int8_cache", [False, True])
@pytest.mark.parametrize("preset", ["plamo3-31b", "gemma4-31b", "llama2-7b", "deepseek-v3"])
def test_pages(preset, dtype, int8_cache):
    """With the largest tables, which list over 2 million tokens."""
    model = placed(preset, abstract_tpus(), dtype, Storage(int8_cache=int8_cache))
    for options in ({"images": preset.startswith("gemma4")}, {"draft_tokens": 15, "slots": 32}):
        traced = trace_step(model, 2048, max_length=2**18, **options)
        assert_fits(traced)
        assert max(map(scalar_bytes, pallas_calls(traced.jaxpr.jaxpr))) <= SMEM_BYTES


@pytest.mark.exhaustive
@pytest.mark.parametrize("preset", ["plamo3-31b", "gemma4-26b-a4b", "gpt-oss-20b", "mixtral-8x7b", "deepseek-v3"])
def test_training(preset, dtype):
    assert_fits(trace_training_step(placed(preset, abstract_tpus(), dtype), preset))


def test_the_vision_tower(dtype):
    assert_fits(trace_tower(placed("gemma4-31b", abstract_tpus(), dtype), "gemma4-31b"))
