"""The engine and training on a real TPU or GPU, with small models whose heads have the real sizes.

Both are held to float32 on the portable path. The error that is allowed follows that path's own error in BF16.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxllm
from jaxllm import api, training
from jaxllm.analysis.gpu_compile import compile_for_card
from jaxllm.kernels.choose import portable_backend
from jaxllm.model.initialisation import fill_randomly
from tests.support.checkpoints import EXPERTS, GEMMA, PLAMO
from tests.support.dense import QWEN2
from tests.support.full_size import trace_engine, trace_step
from tests.support.routed import DEEPSEEK, GPT_OSS
from tests.support.small_gemma import SHALLOW, SMALL_GEMMA

pytestmark = [pytest.mark.accelerator, pytest.mark.filterwarnings("error:Using a slower path")]

SMALL = {"vocab_size": 1024, "hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 2}
GEMMA_HEADS = {"head_dim": 256, "global_head_dim": 512, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA_REST = {"sliding_window": 256, "max_position_embeddings": 1024, "final_logit_softcapping": 30.0}
QWEN_HEADS = {"head_dim": 128, "num_attention_heads": 7, "num_key_value_heads": 1}
LATENT_HEADS = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
PER_LAYER = {"hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 1024, "num_key_value_heads": 1}
CONFIGS = {
    "plamo": PLAMO | SMALL | {"head_dim": 128, "window_size": 256},
    "gemma": GEMMA | SMALL | GEMMA_HEADS | GEMMA_REST | EXPERTS | {"moe_intermediate_size": 192},
    "gemma_e2b": SMALL_GEMMA | SMALL | GEMMA_HEADS | GEMMA_REST | SHALLOW | PER_LAYER,
    "qwen2": QWEN2 | SMALL | QWEN_HEADS | {"max_position_embeddings": 1024},
    "gpt_oss": GPT_OSS | SMALL | {"head_dim": 64, "sliding_window": 128, "max_position_embeddings": 1024},
    "deepseek_v3": DEEPSEEK | SMALL | LATENT_HEADS | {"moe_intermediate_size": 128, "max_position_embeddings": 1024},
}
CONFIGS["mxfp4"] = CONFIGS["gpt_oss"] | {"quantization_config": {"quant_method": "mxfp4"}}
CONFIGS["fp8"] = CONFIGS["deepseek_v3"] | {
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128] * 2}
}
MAX_LENGTH = 1024
# More requests than slots. Replies cross the window and a bound, and the longest prompt takes several chunks.
PROMPT_LENGTHS = (900, 5, 245, 60, 500, 33)
NEW_TOKENS = 24


@pytest.fixture(autouse=True)
def mild_attention(monkeypatch):
    """Gemma does not scale its scores. Random gains near 1 would make them so large that rounding hides any fault."""

    def fill(model, seed):
        fill_randomly(model, seed)
        for block in (block for block in model.blocks if getattr(block.spec.attention, "qk_norm", None)):
            gain, spec = block.attention.query_norm.weight, block.spec.attention
            gain.set_value(gain.get_value() / (spec.scale * spec.head_dim**0.5))

    monkeypatch.setattr(api, "fill_randomly", fill)


def random_model(name, **options):
    lm = jaxllm.random_model(CONFIGS[name], dtype="bfloat16", mesh="tp=1", max_length=MAX_LENGTH, **options)
    assert lm.model.backend.platform != "cpu", "JAX sees no TPU or GPU"
    return lm


def portable_logprobs(model, ids, dtype):
    plain = nnx.clone(model)
    plain.backend = portable_backend(model.backend.mesh)
    run = jax.jit(lambda model, ids: jax.nn.log_softmax(model.logits(model.forward(ids, dtype=dtype).hidden)))
    return np.asarray(run(plain, ids))


@pytest.mark.parametrize("storage", [{}, {"quantize": "int8", "kv_dtype": "int8"}], ids=["bfloat16", "int8"])
@pytest.mark.parametrize("name", CONFIGS)
def test_the_engine_agrees_with_float32(name, storage):
    if storage and "quantization_config" in CONFIGS[name]:  # whose weights are narrow already
        storage = {"kv_dtype": "int8"}
    lm, rng = random_model(name, max_batch_size=4, **storage), np.random.default_rng(0)
    prompts = [rng.integers(2, SMALL["vocab_size"], length).tolist() for length in PROMPT_LENGTHS]
    options = {"max_new_tokens": NEW_TOKENS, "ignore_eos": True, "logprobs": 20}
    # A random model's greedy reply repeats one token, which would hide a key in the wrong slot.
    replies = lm.generate(prompts, temperature=50.0, top_p=0.99, seed=0, **options)
    replies.append(lm.generate(prompts[2], temperature=0, **options))
    prompts.append(prompts[2])
    assert replies[-1].token_ids == [max(top, key=top.get) for top in replies[-1].top_logprobs]

    rows = [prompt + reply.token_ids for prompt, reply in zip(prompts, replies, strict=True)]
    ids = np.array([row + [0] * (MAX_LENGTH - len(row)) for row in rows])
    exact, rounded = (portable_logprobs(lm.model, ids, dtype) for dtype in (jnp.float32, jnp.bfloat16))
    typical = np.median if name == "gemma" else np.mean  # rounding makes a few tokens choose other experts
    errors, roundings = [], []
    for row, (prompt, reply) in enumerate(zip(prompts, replies, strict=True)):
        positions = len(prompt) - 1 + np.arange(NEW_TOKENS)[:, None]
        places = (row, positions, [list(top) for top in reply.top_logprobs])
        errors.append(typical(np.abs([list(top.values()) for top in reply.top_logprobs] - exact[places])))
        roundings.append(typical(np.abs(rounded[places] - exact[places])))
    print(f"{name}: errors {np.round(errors, 4)}, and the portable path's {np.round(roundings, 4)}")
    assert max(errors) < (4 if storage else 2) * max(roundings)  # the reference has no cache to round to int8


@pytest.mark.parametrize(("quantize", "most"), [("fp8", 16), ("w8a8", 8), ("int4", 2)])
@pytest.mark.parametrize("name", ["plamo", "gemma"])
def test_quantized_matmuls_agree_with_float32(name, quantize, most):
    """`most` is how much more coarsely than BF16 a matmul rounds. A trial that fails would warn, and so fail this."""
    lm = random_model(name, max_batch_size=4, quantize=quantize)
    prompt = np.random.default_rng(0).integers(2, SMALL["vocab_size"], 300).tolist()
    reply = lm.generate(prompt, temperature=50.0, seed=0, max_new_tokens=NEW_TOKENS, ignore_eos=True, logprobs=20)
    ids = np.array([prompt + reply.token_ids])
    places = (0, len(prompt) - 1 + np.arange(NEW_TOKENS)[:, None], [list(top) for top in reply.top_logprobs])
    exact, rounded = (portable_logprobs(lm.model, ids, dtype)[places] for dtype in (jnp.float32, jnp.bfloat16))
    errors = np.abs([list(top.values()) for top in reply.top_logprobs] - exact)
    assert np.median(errors) < most * np.median(np.abs(rounded - exact))


def test_a_decode_step_is_one_graph_on_a_card():
    """With a card the compiler has more choices than without one, such as a library's sort for a large vocabulary."""
    if jax.default_backend() != "gpu":
        pytest.skip("CUDA graphs need a GPU")
    config = CONFIGS["plamo"] | {"vocab_size": 131072}
    model = jaxllm.random_model(config, dtype="bfloat16", mesh="tp=1", max_length=MAX_LENGTH).model
    for traced in (trace_step(model, 8, max_length=MAX_LENGTH), trace_engine(model, "sample", 8)):
        program = compile_for_card(traced.lower, model.backend)
        assert (program.cuda_graphs, program.outside_graphs) == (1, [])


@pytest.mark.parametrize("lora", [None, training.Lora(8)], ids=["all weights", "adapters"])
@pytest.mark.parametrize("name", CONFIGS)
def test_training_agrees_with_float32_and_learns(name, lora):
    lm, optimizer = random_model(name, max_batch_size=1), optax.adam(1e-3)
    ids = np.random.default_rng(0).integers(2, SMALL["vocab_size"], (2, 512))
    batch = {"input_ids": ids, "segment_ids": np.arange(512) // np.array([[400], [150]])}

    def first_gradient(state, step):
        state, metrics = step(state, batch)
        return state, metrics["loss"], np.concatenate([np.ravel(x) for x in jax.tree.leaves(state.opt_state[0].mu)])

    def portable_gradient(dtype):
        state = training.init_state(lm, optimizer, lora=lora)
        state = replace(state, backend=portable_backend(lm.mesh))
        return first_gradient(state, training.make_step(optimizer, dtype=dtype))[2]

    step = training.make_step(optimizer)
    state, first_loss, gradient = first_gradient(training.init_state(lm, optimizer, lora=lora), step)
    exact, rounded = portable_gradient("float32"), portable_gradient("bfloat16")
    error, rounding = (np.linalg.norm(x - exact) / np.linalg.norm(exact) for x in (gradient, rounded))
    for _ in range(5):
        state, metrics = step(state, batch)
    print(f"{name}: error {error:.4f}, and the portable path's {rounding:.4f}; loss {first_loss} to {metrics['loss']}")
    assert error < 2 * rounding
    assert metrics["finite"]
    assert metrics["loss"] < first_loss


def test_a_saved_state_comes_back_bit_for_bit(tmp_path):
    lm, optimizer = random_model("plamo", max_batch_size=1), optax.adam(1e-3)
    ids = np.random.default_rng(0).integers(2, SMALL["vocab_size"], (1, 64))
    state, _ = training.make_step(optimizer)(training.init_state(lm, optimizer), ids)
    training.save(state, tmp_path / "run")
    restored = training.restore(training.init_state(lm, optimizer), tmp_path / "run")
    jax.tree.map(np.testing.assert_array_equal, *((x.step, x.params, x.opt_state) for x in (restored, state)))
