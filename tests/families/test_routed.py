"""What the families with experts share, and what is particular to Mixtral, Qwen3's experts and gpt-oss.

tests/parity compares their logits with transformers'.
"""

import json

import numpy as np
import optax
import pytest

import jaxllm
from jaxllm import training
from jaxllm.analysis.reference import run_reference
from jaxllm.checkpoints.opening import open_config
from jaxllm.devices.costs import Workload, active_parameter_count, held_bytes
from jaxllm.families import describe
from tests.support.adapters import write_lora_run
from tests.support.checkpoints import bits, changed, random_ids, read_tensors
from tests.support.engine import check_engine
from tests.support.jobs import job_for
from tests.support.models import assert_close, cached_logits, load, refused
from tests.support.routed import FAMILIES, GPT_OSS, MIXTRAL, QWEN3, write_routed

IDS = random_ids(2, 12)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (MIXTRAL | {"num_experts_per_tok": 9}, "num_experts_per_tok is 9, which is more than the 8 experts"),
        (QWEN3 | {"num_local_experts": 8}, "num_experts is 16, but num_local_experts is 8"),
        (QWEN3 | {"attention_bias": True}, "attention_bias is True"),
        (QWEN3 | {"decoder_sparse_step": 0}, "decoder_sparse_step is 0"),
        (QWEN3 | {"model_type": "qwen2_moe"}, "model_type is 'qwen2_moe'"),
        (GPT_OSS | {"sliding_window": None}, "no sliding_window is in use"),
    ],
)
def test_what_is_not_built_is_named(config, message):
    with refused(f"config.json.*{message}"):
        describe(config, "config.json")


@pytest.mark.parametrize("family", FAMILIES)
def test_tensors_and_config_come_back_bit_for_bit(tmp_path, family):
    source = write_routed(tmp_path / "source", FAMILIES[family], shards=2)
    converted = jaxllm.convert(source, tmp_path / "orbax")
    for name, origin in (("converted", converted), ("loaded", load(converted, dtype="bfloat16", mesh="tp=4"))):
        exported = jaxllm.export(origin, tmp_path / name)
        assert bits(read_tensors(exported)) == bits(read_tensors(source))
    assert json.loads((tmp_path / "converted/config.json").read_text()) == FAMILIES[family]


@pytest.mark.parametrize(
    ("preset", "billions"), [("mixtral-8x7b", 12.9), ("qwen3-235b-a22b", 22.2), ("gpt-oss-20b", 4.2)]
)
def test_a_token_is_charged_for_its_own_experts(preset, billions):
    assert active_parameter_count(open_config(preset).spec) / 1e9 == pytest.approx(billions, abs=0.05)


def test_mixtrals_experts_are_split_over_more_devices_than_there_are_experts():
    held = held_bytes(open_config("mixtral-8x7b").spec, {"dp": 1, "fsdp": 1, "tp": 16}, Workload(1, 1))
    assert held == pytest.approx(2 * 46.7e9 / 16, rel=0.01)


def test_sinks_and_biases_get_no_weight_decay_no_muon_and_no_rounding():
    model = jaxllm.random_model(GPT_OSS, mesh="tp=2", quantize="int8", dtype="float32").model
    decays, turns = training.decay_mask(model).blocks[0], training.matrix_axes(model).blocks[0]
    for part, name in (("attention", "sinks"), ("attention", "output_bias"), ("experts", "gate_bias")):
        own, is_decayed, axes = (getattr(getattr(block, part), name) for block in (model.blocks[0], decays, turns))
        assert (own.dtype, is_decayed, axes) == (np.float32, False, None)


def test_lora_adapts_attention_alone_by_default_and_refuses_an_mlp_that_is_named():
    spec = open_config(MIXTRAL).spec
    assert {path.split(".")[2] for path in training.Lora().adapted(spec)} == {"attention"}
    with refused(r"'mlp\.\*' matches no matrix.*experts\.router"):
        training.Lora(targets="mlp.*").adapted(spec)


def test_an_adapter_of_gpt_oss_router_is_only_exported_merged(tmp_path):
    write_lora_run(write_routed(tmp_path / "base", GPT_OSS), tmp_path / "run", rank=2, targets="experts.router")
    with refused("adapts model.layers.0.mlp.router.weight, which PEFT cannot"):
        jaxllm.export(tmp_path / "run", tmp_path / "adapter", adapter=True)


@pytest.mark.parametrize(("key", "value"), [("output_router_logits", True), ("router_jitter_noise", 0.1)])
def test_a_run_says_that_it_does_not_balance_the_experts(tmp_path, key, value):
    source = write_routed(tmp_path / "source", MIXTRAL | {key: value})
    assert any(key in line for line in job_for(source, tmp_path, {"input_ids": [1, 2]}).report)


@pytest.mark.exhaustive
def test_the_engine_batches_reuses_and_speculates_as_the_reference_decodes(tmp_path):
    source = write_routed(tmp_path, GPT_OSS | {"num_hidden_layers": 2})
    check_engine(source)


@pytest.mark.exhaustive
@pytest.mark.parametrize("config", [MIXTRAL, changed(GPT_OSS, {"num_hidden_layers": 2})], ids=["mixtral", "gpt_oss"])
def test_an_int8_model_computes_what_its_export_does(tmp_path, config):
    converted = jaxllm.convert(write_routed(tmp_path / "source", config), tmp_path / "orbax", quantize="int8")
    expected = run_reference(jaxllm.export(converted, tmp_path / "exported", dtype="float32"), IDS).logits
    assert_close(cached_logits(load(converted, mesh="tp=2").model, IDS, prefilled=8), expected[:, 7:])


@pytest.mark.exhaustive
def test_a_step_trains_every_tensor_and_the_run_exports_them(tmp_path):
    source, optimizer = write_routed(tmp_path / "source", GPT_OSS | {"num_hidden_layers": 2}), optax.sgd(0.3)
    state, _ = training.make_step(optimizer)(training.init_state(load(source, mesh="fsdp=2,tp=2"), optimizer), IDS)
    training.save(state, tmp_path / "run")
    exported = jaxllm.export(tmp_path / "run", tmp_path / "exported")
    assert_close(state.model(IDS), run_reference(exported, IDS).logits)
    before, after = read_tensors(source), read_tensors(exported)
    assert not [name for name in before if (before[name] == after[name]).all()]
