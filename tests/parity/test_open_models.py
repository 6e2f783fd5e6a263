"""Gemma 3, Mistral, Mixtral, Qwen, gpt-oss, DeepSeek-V3 and Gemma 4 E2B and E4B against transformers."""

import json
import re

import jax
import numpy as np
import pytest

import jaxllm
from jaxllm.analysis.reference import run_reference
from jaxllm.checkpoints.opening import open_config, open_source
from tests.support import dense, routed, small_gemma
from tests.support.checkpoints import edit_tensors, random_ids, read_tensors
from tests.support.models import assert_close, cached_logits, load
from tests.support.peers import as_tensors, logits, plain_model, saved_gradients
from tests.support.quantized import ENCODED, FP8, write_encoded

pytestmark = pytest.mark.peer
IDS = random_ids(2, 24)


def write(folder, name):
    if name in dense.CONFIGS:
        return dense.write_dense(folder, dense.CONFIGS[name])
    if name in small_gemma.VARIANTS:
        return small_gemma.write_small_gemma(folder, **small_gemma.VARIANTS[name])
    return routed.write_routed(folder, routed.CONFIGS[name])


@pytest.mark.parametrize("name", [*dense.CONFIGS, *routed.CONFIGS, *small_gemma.VARIANTS])
def test_logits_of_the_model_its_reference_and_its_export(tmp_path, name):
    source = write(tmp_path / "source", name)
    model = plain_model(source)
    expected = logits(model, IDS)
    assert_close(load(source).logits(IDS), expected)

    model.save_pretrained(resaved := tmp_path / "resaved")  # in the newer spelling, and with every default
    assert open_config(resaved).spec == open_config(source).spec
    for folder in (source, resaved):
        assert_close(run_reference(folder, IDS).logits, expected)
    assert_close(logits(plain_model(jaxllm.export(resaved, tmp_path / "exported")), IDS), expected, 0)


@pytest.mark.exhaustive
@pytest.mark.parametrize("mesh", ["tp=1", "tp=8"])
@pytest.mark.parametrize("family", [*dense.FAMILIES, *routed.FAMILIES, "as E2B"])
def test_logits_through_the_cache_and_gradients(tmp_path, family, mesh):
    import torch

    source = write(tmp_path / "source", family)
    model, ours = plain_model(source), load(source, mesh=mesh).model
    ids = np.maximum(IDS, 1)  # torch gives the padding id no gradient
    expected = logits(model, ids)
    assert_close(ours(ids), expected)
    assert_close(cached_logits(ours, ids, prefilled=11), expected[:, 10:])

    loss = model(torch.tensor(ids), labels=torch.tensor(ids)).loss
    loss.backward()
    value, gradients = jax.value_and_grad(jaxllm.training.loss)(ours, ids)
    assert value == pytest.approx(loss.item(), rel=1e-4)
    actual, wanted = as_tensors(gradients.values(), source), saved_gradients(model, tmp_path / "gradients")
    assert actual.keys() == wanted.keys()
    for name, gradient in wanted.items():
        assert_close(actual[name], gradient, 1e-4 * np.abs(gradient).max())


@pytest.mark.parametrize("family", ENCODED)
def test_an_encoded_checkpoint_against_the_values_that_transformers_widens(tmp_path, family):
    """Its loader cannot widen a short block, so these divide every matrix."""
    import torch
    import transformers

    config = ENCODED[family]
    if family == "gpt_oss":
        widening = transformers.Mxfp4Config(dequantize=True)
    else:
        config = config | {"quantization_config": FP8["quantization_config"] | {"weight_block_size": [2, 4]}}
        widening = transformers.FineGrainedFP8Config(dequantize=True)
    source, _ = write_encoded(tmp_path, config)
    options = {"dtype": torch.float32, "quantization_config": widening}
    expected = logits(transformers.AutoModelForCausalLM.from_pretrained(source, **options).float(), IDS)
    assert_close(run_reference(source, IDS).logits, expected)
    assert_close(load(source, mesh="tp=8").logits(IDS), expected)


@pytest.mark.parametrize("form", ["FP8", "int8"])
def test_verify_gives_transformers_a_wide_copy_of_what_it_cannot_read(tmp_path, run, form):
    source, twin = write_encoded(tmp_path, ENCODED["qwen3_moe"] | {"num_hidden_layers": 1})
    source = source if form == "FP8" else jaxllm.convert(twin, tmp_path / "int8", quantize="int8")
    code, output, _ = run("verify", source, "--mesh", "tp=1", "--against", "transformers")
    assert not code
    assert re.search(r"transformers +ok", output)


def test_gemma3_saved_under_the_names_of_its_modules(tmp_path):
    model = plain_model(dense.write_dense(tmp_path / "source", dense.VARIANTS["gemma3 with a tower, untied"]))
    model.save_pretrained(saved := tmp_path / "saved", save_original_format=False)
    assert open_source(saved).stored_name("language_model.model.norm.weight") == "model.language_model.norm.weight"
    assert_close(load(saved).logits(IDS), logits(model, IDS))


@pytest.mark.parametrize("model_type", ["gemma3_text", "mistral", "ministral", "qwen2", "qwen3", *routed.FAMILIES])
def test_an_absent_key_means_what_it_does_in_transformers(model_type):
    import transformers

    stated = json.loads(transformers.AutoConfig.for_model(model_type).to_json_string(use_diff=False))
    sizes = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    bare = {key: stated[key] for key in ("model_type", *(() if model_type == "gemma3_text" else sizes))}
    assert open_config(bare).spec == open_config(stated).spec


def test_large_key_biases_cost_bfloat16_no_more_than_in_transformers(tmp_path):
    """They make every score large, so attention that rounds its scores to BF16, as "eager" does, fares worse."""
    import torch
    import transformers

    source = dense.write_dense(tmp_path, dense.QWEN2 | {"hidden_size": 256, "num_attention_heads": 4})
    name, ids = "model.layers.0.self_attn.k_proj.bias", random_ids(4, 64)
    bias = read_tensors(source)[name]
    bias.reshape(4, 32)[:, -3:] = 300  # in the lanes that RoPE hardly turns
    edit_tensors(source, {name: bias})
    exact = run_reference(source, ids).logits

    def error(actual):
        return np.linalg.norm(np.asarray(actual, np.float64) - exact) / np.linalg.norm(exact)

    errors = {"ours": error(load(source, dtype="bfloat16").logits(ids))}
    for attention in ("sdpa", "eager"):
        options = {"dtype": torch.bfloat16, "attn_implementation": attention}
        model = transformers.AutoModelForCausalLM.from_pretrained(source, **options)
        errors[attention] = error(model(torch.tensor(ids)).logits.detach().float())
    assert errors["ours"] < min(1.2 * errors["sdpa"], errors["eager"])
