"""A Gemma 4 with experts, laid out as the multimodal releases are, from its files to its replies."""

import jax
import ml_dtypes
import numpy as np
import pytest

import jaxllm
from jaxllm.analysis.reference import run_reference
from tests.support import checkpoints
from tests.support.models import assert_close, cached_logits, load, refused

IDS = checkpoints.random_ids(2, 14)
TOWER = {"model.vision_tower.std_bias": (8,), "model.embed_vision.embedding_projection.weight": (32, 8)}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    text = checkpoints.GEMMA | checkpoints.EXPERTS | {"eos_token_id": 1}
    shapes = checkpoints.gemma_shapes(text, "model.language_model") | TOWER
    config = {"model_type": "gemma4", "text_config": text, "eos_token_id": [6]}
    tensors = checkpoints.random_tensors(shapes, 1.0, ml_dtypes.bfloat16)
    return checkpoints.write_checkpoint(tmp_path_factory.mktemp("gemma"), config, tensors, shards=2)


@pytest.mark.exhaustive
@pytest.mark.parametrize("mesh", ["tp=8", "fsdp=2,tp=2"])
def test_cached_and_sharded_equals_the_reference_past_the_window(source, mesh):
    model = load(source, mesh=mesh).model
    assert model.blocks[0].experts.down.get_value().addressable_shards[0].data.shape[1] == 8 // int(mesh[-1])
    assert_close(cached_logits(model, IDS, prefilled=7), run_reference(source, IDS).logits[:, 6:])


@pytest.mark.exhaustive
def test_the_engine_follows_the_reference_for_prompts_of_unlike_lengths(source):
    prompts, lm = [IDS[0, :9].tolist(), IDS[1, :2].tolist()], load(source, max_length=32, max_batch_size=2)
    for prompt, reply in zip(prompts, lm.generate(prompts, max_new_tokens=6, ignore_eos=True), strict=True):
        expected = run_reference(source, [prompt + reply.token_ids]).logits[0, len(prompt) - 1 : -1]
        assert reply.token_ids == expected.argmax(axis=-1).tolist()
    assert lm._engine.builder.defaults.stop_ids == {1, 6}


@pytest.mark.exhaustive
def test_gradients_reach_every_parameter_but_the_constants_in_bfloat16(source):
    gradients = jax.jit(jax.grad(lambda model: model(IDS).var()))(load(source, dtype="bfloat16").model)
    largest = {path: np.abs(np.asarray(value, "f")).max() for path, value in gradients.values().items()}
    assert np.isfinite(list(largest.values())).all()
    assert {path for path, size in largest.items() if size == 0} == {"blocks.0.scale", "blocks.1.scale"}


def test_the_vision_tower_travels_bit_for_bit(source, tmp_path):
    exported = jaxllm.export(jaxllm.convert(source, tmp_path / "orbax"), tmp_path / "exported")
    assert checkpoints.bits(checkpoints.read_tensors(exported)) == checkpoints.bits(checkpoints.read_tensors(source))


def test_nvfp4_named_only_beside_the_config_is_refused_without_weights(tmp_path):
    checkpoints.edit_json(tmp_path / "config.json", **checkpoints.GEMMA)
    checkpoints.edit_json(tmp_path / "hf_quant_config.json", quantization={"quant_algo": "NVFP4"})
    with refused("NVFP4"):
        load(tmp_path)
