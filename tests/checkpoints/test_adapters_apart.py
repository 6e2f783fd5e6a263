"""An adapter stays apart from its base wherever a merge would round."""

import json
from dataclasses import replace

import jax
import numpy as np
import optax
import pytest

import jaxllm
from jaxllm import training
from jaxllm.checkpoints.fill import fill_from
from jaxllm.checkpoints.opening import open_source
from jaxllm.engine import placement
from jaxllm.kernels.low_rank import LowRank, base_of
from jaxllm.kernels.matmul import as_array
from tests.support.adapters import kept_apart, random_factors, write_lora_run, write_peft
from tests.support.checkpoints import random_ids, write_llama
from tests.support.models import assert_close, cached_logits, load, refused, with_kernels
from tests.support.routed import DEEPSEEK, MIXTRAL, write_routed

IDS = random_ids(2, 6)
SGD = optax.sgd(0.1)
GATE_UP = "model.layers.layers.1.mlp.gate_up_proj"


def dora(module, outputs, inputs, rank=2):
    lengths = np.linspace(0.5, 1.5, outputs, dtype=np.float32)
    return random_factors(module, outputs, inputs, rank) | {f"{module}.lora_magnitude_vector": lengths}


def assert_same_weights(model, expected, tolerance=1e-6):
    for path, value in expected.values().items():
        assert_close(as_array(model.values()[path]), as_array(value), tolerance)


@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"quantize": "int8"}], ids=["bfloat16", "int8"])
def test_an_update_too_small_for_the_weights_survives(plamo, tmp_path, options):
    state = write_lora_run(plamo, tmp_path / "large", rank=2)
    state = replace(state, params=jax.tree.map(lambda x: x / 100, state.params), run_id="small")
    training.save(state, tmp_path / "run")
    trained = state.model.blocks[0].mlp.gate.get_value()
    update = trained.b @ trained.a
    assert np.abs(update).mean() < np.abs(trained.base).mean() / 2**10
    adapter = jaxllm.export(tmp_path / "run", tmp_path / "peft", adapter=True)
    for lm in (load(tmp_path / "run", **options), load(adapter, **options), load(plamo, **options).with_weights(state)):
        gate = lm.model.blocks[0].mlp.gate.get_value()
        before = np.float32(as_array(base_of(gate)))
        assert_close(before, trained.base, 0.005)
        merged = load(jaxllm.convert(lm, tmp_path / "merged", overwrite=True)).model.blocks[0].mlp.gate[...]
        for after in (as_array(gate), merged):
            assert np.linalg.norm(after - before - update) < 0.01 * np.linalg.norm(update)


def test_one_int8_weight_can_be_read_alone(plamo):
    model, source, path = load(plamo, quantize="int8").model, open_source(plamo), "blocks.1.mlp.up"
    fresh = jaxllm.Decoder(model.spec, model.backend, model.dtype, model.storage)
    fill_from(fresh, source.open_weights(), source.description, only=path)
    jax.tree.map(np.testing.assert_array_equal, fresh.values()[path], model.values()[path])


def test_an_adapted_weight_is_not_taken_for_a_tuple(plamo, tmp_path):
    gate = write_lora_run(plamo, tmp_path / "run", rank=2).model.blocks[0].mlp.gate
    for use in (lambda: gate[0], lambda: gate * 0):
        with refused("has an adapter, so it is no array"):
            use()


def test_float32_weights_take_the_adapter_in(plamo, tmp_path):
    state = write_lora_run(plamo, tmp_path / "run", rank=2)
    for lm in (load(tmp_path / "run"), load(plamo).with_weights(state)):
        assert all(isinstance(value, jax.Array) for value in lm.model.values().values())


def test_merged_adapters_load_in_float32_where_the_default_is_bf16(plamo, tmp_path, monkeypatch, run):
    state = write_lora_run(plamo, tmp_path / "run", rank=2)
    merged = [
        jaxllm.export(tmp_path / "run", tmp_path / "export"),
        jaxllm.convert(tmp_path / "export", tmp_path / "converted"),
        jaxllm.export(load(tmp_path / "run", dtype="bfloat16"), tmp_path / "from apart"),
        jaxllm.export(load(plamo).with_weights(state), tmp_path / "from merged"),
        jaxllm.export(load(plamo).with_weights(load(tmp_path / "run")), tmp_path / "handed over"),
    ]
    write_lora_run(merged[0], tmp_path / "on top", rank=2)
    merged += [tmp_path / "on top", jaxllm.export(tmp_path / "on top", tmp_path / "peft", adapter=True)]
    others = [
        tmp_path / "run",
        jaxllm.export(tmp_path / "export", tmp_path / "rounded", dtype="bfloat16"),
        jaxllm.export(load(plamo), tmp_path / "base"),
    ]
    monkeypatch.setattr(placement, "_default_dtypes", lambda *_: [np.dtype("bfloat16")])
    assert [load(source, dtype=None).model.dtype for source in merged] == ["float32"] * 7
    assert [load(source, dtype=None).model.dtype for source in others] == ["bfloat16"] * 3
    assert load(merged[0], dtype="bfloat16").model.dtype == "bfloat16"
    plans = json.loads(run("plan", merged[0], others[0], "--json", "--hardware", "h100")[1])
    assert [plan["dtype"] for plan in plans] == ["float32", "bfloat16"]


def test_trained_weights_are_not_taken_for_bf16(tmp_path):
    base = write_llama(tmp_path / "base", torch_dtype="bfloat16")
    write_lora_run(base, tmp_path / "lora", rank=2)
    training.save(training.init_state(load(base), SGD), tmp_path / "full")
    exports = [jaxllm.export(tmp_path / name, tmp_path / f"{name} export") for name in ("lora", "full")]
    sources = [base, tmp_path / "lora", tmp_path / "full", *exports]
    assert [open_source(source).is_bfloat16 for source in sources] == [True, True, False, False, False]
    assert json.loads((exports[0] / "config.json").read_text())["dtype"] == "float32"


def test_an_adapter_of_some_layers_goes_between_stackings_and_meshes(plamo, tmp_path):
    state = write_lora_run(plamo, tmp_path / "run", rank=2, layers=[0, 1], tokens=[3])
    expected = load(tmp_path / "run").model
    with kept_apart():
        unstacked = load(tmp_path / "run", unstacked=True, mesh="fsdp=2,tp=4")
        assert isinstance(unstacked.model.blocks[0].mlp.gate.get_value(), LowRank)
        assert isinstance(unstacked.model.blocks[2].mlp.gate.get_value(), jax.Array)
        assert_same_weights(load(plamo).with_weights(unstacked).model, expected)
        assert_same_weights(load(plamo).with_weights(unstacked.with_weights(state)).model, expected)
    for path, value in training.init_state(unstacked, SGD).params.items():
        assert_close(value, expected.values()[path], 1e-6)


def test_adapters_on_a_loaded_adapter_train_save_and_load(plamo, tmp_path):
    embedding = {"model.embed_tokens.lora_embedding_A": np.full((2, 300), 0.1, np.float32)}
    embedding["model.embed_tokens.lora_embedding_B"] = np.full((32, 2), 0.1, np.float32)
    first = write_peft(tmp_path / "first", plamo, random_factors(GATE_UP, 96, 32) | embedding)
    second = write_peft(tmp_path / "second", plamo, dora(GATE_UP, 96, 32), use_dora=True)
    for base in (first, second):
        run = base.with_name(f"{base.name} run")
        with kept_apart():
            state = write_lora_run(base, run, rank=2, tokens=[3])
            apart = load(run).model
        assert state.changed == ()
        for model in (state.model, apart):
            assert_same_weights(model, load(run).model)
    with kept_apart():
        apart = load(first).logits(IDS)
    assert_close(apart, load(first).logits(IDS))


@pytest.mark.parametrize("released", [False, True], ids=["today's", "with the first adapter merged"])
def test_a_run_on_weights_with_an_adapter_of_no_checkpoint_restores(plamo, tmp_path, released):
    lm = load(plamo, dtype="bfloat16").with_weights(write_lora_run(plamo, tmp_path / "first", rank=2))
    saved = lm.model
    if released:
        saved = saved.with_values({path: as_array(x).astype(base_of(x).dtype) for path, x in saved.values().items()})
    state = training.init_state(lm.with_weights(saved), SGD, lora=training.Lora(2))
    training.save(state, tmp_path / "run")
    restored = training.restore(training.init_state(lm, SGD, lora=training.Lora(2), seed=1), tmp_path / "run")
    assert state.changed
    jax.tree.map(np.testing.assert_array_equal, (restored.params, restored.frozen), (state.params, state.frozen))


def test_latent_attention_decodes_with_its_adapter(tmp_path):
    base = write_routed(tmp_path / "base", DEEPSEEK | {"num_hidden_layers": 1})
    factors = dora("model.layers.0.self_attn.kv_b_proj", 128, 28)
    adapter = write_peft(tmp_path / "adapter", base, factors, use_dora=True)
    with kept_apart():
        model = load(adapter).model
    assert_close(cached_logits(model, IDS, 4), load(adapter).logits(IDS)[:, 3:])


@pytest.mark.parametrize(
    ("mesh", "kernel"),
    [
        ("tp=1", "xla"),
        *(pytest.param("fsdp=2,tp=2", x, marks=pytest.mark.exhaustive) for x in ("chosen", "all", "xla")),
    ],
)
def test_experts_run_with_their_adapters(tmp_path, mesh, kernel):
    base = write_routed(tmp_path / "base", MIXTRAL | {"num_hidden_layers": 1})
    experts, factors = "model.layers.0.block_sparse_moe.experts", {}
    for expert in range(0, 8, 2):
        factors |= dora(f"{experts}.{expert}.w1", 48, 32) | dora(f"{experts}.{expert}.w2", 32, 48)
    adapter = write_peft(tmp_path / "adapter", base, factors, use_dora=True)
    with kept_apart():
        model = with_kernels(load(adapter, mesh=mesh).model, experts=() if kernel == "xla" else (kernel,))
    assert isinstance(model.blocks[0].experts.down.get_value(), LowRank)
    assert_close(cached_logits(model, IDS, 4), load(adapter).logits(IDS)[:, 3:])
