"""Against transformers: Llama and Gemma 4 directly, and PLaMo 3 as a Gemma 3 with remapped weights."""

import json
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxllm
from jaxllm.analysis.peer import as_gemma3
from jaxllm.families import describe
from jaxllm.families.presets import config_path
from jaxllm.model.rope import Rotation
from tests.support import checkpoints
from tests.support.models import assert_close, cached_logits, load
from tests.support.peers import as_tensors, plain_model

pytestmark = pytest.mark.peer
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
IDS = checkpoints.random_ids(2, 40)


@pytest.fixture(scope="module")
def torch():
    import torch

    with torch.inference_mode():
        yield torch


@pytest.fixture(scope="module")
def transformers():
    import transformers

    return transformers


@pytest.fixture(scope="module")
def peer(torch):
    return plain_model


@pytest.mark.parametrize("variant", checkpoints.PLAMO_VARIANTS)
def test_plamo3(tmp_path, torch, peer, variant):
    source = checkpoints.write_plamo(tmp_path / "plamo", **checkpoints.PLAMO_VARIANTS[variant])
    model = peer(as_gemma3(source, tmp_path / "gemma"))
    assert_close(load(source).logits(IDS), model(torch.tensor(IDS)).logits.numpy())


@pytest.mark.parametrize("saving", checkpoints.HEAD_SAVINGS)
@pytest.mark.parametrize("write", [checkpoints.write_llama, checkpoints.write_gemma])
def test_a_stored_head_that_the_config_ties(tmp_path, torch, peer, write, saving):
    source, *_ = checkpoints.write_tied(write, tmp_path / "source", saving)
    logits = load(source).logits(IDS)
    for folder in (source, jaxllm.export(source, tmp_path / "exported")):
        assert_close(logits, peer(folder)(torch.tensor(IDS)).logits.numpy())


@pytest.mark.parametrize("variant", checkpoints.LLAMA_VARIANTS)
def test_llama_and_its_export(tmp_path, torch, peer, variant):
    source = checkpoints.write_llama(tmp_path / "llama", **checkpoints.LLAMA_VARIANTS[variant])
    exported = jaxllm.export(jaxllm.convert(source, tmp_path / "orbax"), tmp_path / "exported")
    logits = load(source).logits(IDS)
    for folder in (source, exported):
        assert_close(logits, peer(folder)(torch.tensor(IDS)).logits.numpy())


@pytest.mark.parametrize("variant", checkpoints.GEMMA_VARIANTS)
def test_gemma4_with_and_without_the_cache_on_1_and_8_devices(tmp_path, torch, peer, variant):
    source = checkpoints.write_gemma(tmp_path / "gemma", **checkpoints.GEMMA_VARIANTS[variant])
    model = peer(source)
    expected = model(torch.tensor(IDS)).logits.numpy()
    model.save_pretrained(tmp_path / "resaved")  # in the newer spelling
    for folder, mesh in ((source, "tp=1"), (tmp_path / "resaved", "tp=8")):
        lm = load(folder, mesh=mesh)
        assert_close(lm.logits(IDS), expected)
        assert_close(cached_logits(lm.model, IDS, prefilled=19), expected[:, 18:])


def test_gemma4_saved_with_its_vision_tower_converts_and_exports_bit_for_bit(tmp_path, torch, transformers):
    heads = dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 2)
    vision = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "head_dim": 8, **heads}
    config = transformers.Gemma4Config(
        text_config=checkpoints.GEMMA | checkpoints.EXPERTS,
        vision_config=vision | {"standardize": True, "position_embedding_size": 16},
    )
    torch.manual_seed(0)
    model = transformers.Gemma4ForConditionalGeneration(config).eval()
    for value in model.state_dict().values():
        value.normal_(*((1, 0.2) if value.ndim < 2 else (0, value.shape[-1] ** -0.5)))
    model.save_pretrained(source := tmp_path / "source")
    converted = jaxllm.convert(source, tmp_path / "orbax")
    assert_close(load(converted).logits(IDS), model(torch.tensor(IDS)).logits.numpy())
    tensors = checkpoints.read_tensors(jaxllm.export(converted, tmp_path / "exported"))
    assert checkpoints.bits(tensors) == checkpoints.bits(checkpoints.read_tensors(source))
    assert any("vision_tower" in name for name in tensors)


@pytest.mark.parametrize("family", ["llama", "gemma", "gemma with experts", "plamo"])
def test_loss_and_gradients_match_autograd(tmp_path, torch, peer, family):
    write = getattr(checkpoints, f"write_{family.split()[0]}")
    changes = {"gemma with experts": checkpoints.EXPERTS, "plamo": {"tie_word_embeddings": False}}.get(family, {})
    source, mask = write(tmp_path / "source", **changes), checkpoints.random_ids(2, 40, vocab=3) > 0
    ids = np.maximum(IDS, 1)  # torch gives the padding id no gradient
    with torch.inference_mode(False), torch.enable_grad():
        model = peer(as_gemma3(source, tmp_path / "gemma") if family == "plamo" else source)
        expected = model(torch.tensor(ids), labels=torch.tensor(np.where(mask, ids, -100))).loss
        expected.backward()
    wanted = {name: parameter.grad.numpy() for name, parameter in model.named_parameters()}
    batch = {"input_ids": ids, "loss_mask": mask}
    value, gradients = jax.value_and_grad(jaxllm.training.loss)(load(source).model, batch)
    actual = as_tensors(gradients.values(), source)
    if family == "plamo":  # the remapping is linear, apart from its constants, so it carries gradients too
        config = json.loads((source / "config.json").read_text())
        remapped = [
            checkpoints.read_tensors(
                as_gemma3(checkpoints.write_checkpoint(tmp_path / n, config, t), tmp_path / f"{n}3")
            )
            for n, t in (("g", actual), ("zero", jax.tree.map(np.zeros_like, actual)))
        ]
        actual = jax.tree.map(np.subtract, *remapped)
        actual["model.embed_tokens.weight"] *= config["hidden_size"]  # a gradient scales the other way
    assert value == pytest.approx(expected.item(), rel=1e-4)
    for name, gradient in wanted.items():
        assert_close(actual[name], gradient, 1e-4 * np.abs(gradient).max())


def test_dpo_loss_and_gradients_match_autograd(tmp_path, torch, peer):
    """The step runs in two parts, so each pair's rows are in different ones."""
    source, ids = checkpoints.write_llama(tmp_path), np.maximum(checkpoints.random_ids(4, 20), 1)
    mask = np.arange(20) >= np.array([[3], [3], [9], [9]])
    reference = np.float32([-80, -75, -52, -58])

    with torch.inference_mode(False), torch.enable_grad():
        model, tokens = peer(source), torch.tensor(ids)
        logprobs = model(tokens).logits[:, :-1].log_softmax(-1).gather(2, tokens[:, 1:, None])[..., 0]
        rewards = 0.1 * ((logprobs * torch.tensor(mask[:, 1:])).sum(1) - torch.tensor(reference))
        expected = -torch.nn.functional.logsigmoid(rewards[0::2] - rewards[1::2]).mean()
        expected.backward()

    def dpo(model, batch):
        totals = (jaxllm.training.token_logprobs(model, batch) * batch["loss_mask"]).sum(axis=1)
        rewards = 0.1 * (totals - batch["reference"])
        return -jax.nn.log_sigmoid(rewards[0::2] - rewards[1::2]).mean(), {}

    keeper = optax.trace(decay=0)  # its state is the last gradient
    step = jaxllm.training.make_step(keeper, loss=dpo, accumulation=2)
    batch = {"input_ids": ids, "loss_mask": mask, "reference": reference}
    state, metrics = step(jaxllm.training.init_state(load(source), keeper), batch)
    assert metrics["loss"] == pytest.approx(expected.item(), rel=1e-4)
    actual, worst = as_tensors(state.opt_state.trace, source), 0
    for name, parameter in model.named_parameters():
        gradient = parameter.grad.numpy()
        worst = max(worst, np.abs(actual[name] - gradient).max() / np.abs(gradient).max())
    print(f"The losses differ by {abs(metrics['loss'] / expected.item() - 1):.1g}, and the gradients by {worst:.1g}.")
    assert worst < 1e-4


def test_rope_far_into_the_context_matches_to_bfloat16_rounding(torch, transformers):
    config = json.loads(config_path("llama3.1-8b").read_text())
    rope = describe(config, "preset").spec.layers[0].attention.rope
    theirs = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(transformers.LlamaConfig(**config))
    positions = [[257, 4095, 131071]]
    rotation = Rotation.at(jnp.array(positions), rope)
    for actual, expected in zip(rotation, theirs(torch.zeros(1), torch.tensor(positions)), strict=True):
        assert_close(actual[:, :, 0], expected[..., :64].numpy(), 2**-9)


def test_smollm2_logits(torch, peer):
    lm = load(SMOLLM, max_batch_size=1, max_length=512)
    ids = np.array([lm.tokenizer.encode(topics[name])[:512] for name in ("class", "import", "try")])
    expected = peer(SMOLLM)(torch.tensor(ids)).logits.numpy()
    difference, largest = np.abs(np.asarray(lm.logits(ids)) - expected).max(), np.abs(expected).max()
    print(f"The logits differ by at most {difference:.2g}, and the largest is {largest:.0f}.")
    # Rounding grows with the logits, and these are far larger than a tiny model's.
    assert difference < 1e-5 * largest


def test_smollm2_greedy_output_token_for_token(tmp_path, torch, transformers, peer):
    lm = load(jaxllm.convert(SMOLLM, tmp_path / "orbax"), max_batch_size=2, max_length=256)
    model, tokenizer = peer(SMOLLM), transformers.AutoTokenizer.from_pretrained(SMOLLM)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    texts = ["Once upon a time", "def fibonacci(n):\n", "吉野家の牛丼は🍣"]
    prompts = [tokenizer(text).input_ids for text in texts]
    prompts.append(tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False))
    ours = [*lm.generate(texts, max_new_tokens=32), lm.chat(messages, max_new_tokens=32)]
    for prompt, completion in zip(prompts, ours, strict=True):
        ids = torch.tensor([prompt])
        output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=32, do_sample=False)
        expected = output[0, len(prompt) :].tolist()
        assert completion.token_ids == expected
        assert completion.text == tokenizer.decode(expected, skip_special_tokens=True)
    assert ours[-1].finish_reason == "stop"
