"""A family is only a description: one that no other code knows of loads, converts, runs and trains."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxllm
from jaxllm import training
from jaxllm.analysis.layerwise import Layerwise
from jaxllm.analysis.reference import open_reference, run_reference
from jaxllm.checkpoints.mapping import leaves_by_path
from jaxllm.checkpoints.opening import open_config, open_source
from jaxllm.devices import costs
from tests.support import made_up
from tests.support.checkpoints import bits, random_ids, read_tensors, write_checkpoint
from tests.support.full_size import abstract_tpus, placed, trace_decode
from tests.support.models import assert_close, cached_logits, load, refused

IDS = random_ids(2, 12)


class Ones(nnx.Module):
    def __call__(self, x, backend):
        return jnp.ones_like(x)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    made_up.register(monkeypatch)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return made_up.write_made_up(tmp_path_factory.mktemp("made_up"))


def test_each_layer_equals_the_reference(source):
    lm = load(source)
    assert [list(stack.layers) for stack in lm.model.spec.stacks] == [[0, 1], [2, 4], [3, 5]]
    assert_close(lm.block_outputs(IDS), run_reference(source, IDS).block_outputs)


@pytest.mark.exhaustive
def test_a_converted_checkpoint_decodes_on_a_mesh_as_the_reference_does(source, tmp_path):
    model = load(jaxllm.convert(source, tmp_path / "orbax"), mesh="dp=2,tp=4").model
    assert_close(cached_logits(model, IDS, prefilled=7), run_reference(source, IDS).logits[:, 6:])


def test_tensors_come_back_bit_for_bit_from_orbax_and_from_the_devices(source, tmp_path):
    converted = jaxllm.convert(source, tmp_path / "orbax")
    loaded = load(converted, dtype="bfloat16", mesh="fsdp=2,tp=4", unstacked=True)
    for name, origin in (("converted", converted), ("loaded", loaded)):
        assert bits(read_tensors(jaxllm.export(origin, tmp_path / name))) == bits(read_tensors(source))


def test_int8_has_a_scale_for_each_output_however_the_tensor_is_stored(source, tmp_path):
    quantized = jaxllm.convert(source, tmp_path / "int8", quantize="int8")
    rounded = read_tensors(jaxllm.export(quantized, tmp_path / "exported", dtype="float32"))
    for name, inputs in (("2.experts.3.down.weight", -1), ("5.experts.gate_up", -2), ("3.experts.down", -2)):
        exact = read_tensors(source)[f"model.layers.{name}"].astype(np.float32)
        scales = np.abs(exact).max(axis=inputs, keepdims=True) / 127
        assert_close(rounded[f"model.layers.{name}"], np.rint(exact / scales) * scales, 0)


def test_a_fault_in_one_experts_tensor_is_named(source, tmp_path):
    name, tensors = "model.layers.4.experts.2.up.weight", read_tensors(source)
    tensors[name][5, 6] = np.nan
    with refused(f"Tensor {name} holds NaN"):
        jaxllm.convert(write_checkpoint(tmp_path / "nan", made_up.CONFIG, tensors), tmp_path / "int8", quantize="int8")
    del tensors[name]
    with refused(f"missing tensors: {name}"):
        load(write_checkpoint(tmp_path / "short", made_up.CONFIG, tensors))


def test_inspect_finds_each_tensors_layer_and_parts(run, source):
    rows = {row["name"]: row for row in json.loads(run("inspect", source, "--json")[1])["tensors"]}
    one_expert = rows["model.layers.4.experts.1.up.weight"]
    assert (one_expert["layer"], one_expert["role"]) == (4, "experts.up")
    fused = read_tensors(source)["model.layers.5.experts.gate_up"].astype(np.float64)
    means = {part["role"]: part["mean"] for part in rows["model.layers.5.experts.gate_up"]["parts"]}
    assert means == pytest.approx({"experts.gate": fused[..., 0::2].mean(), "experts.up": fused[..., 1::2].mean()})


def test_the_cost_model_counts_every_tensor_and_only_the_chosen_experts(source):
    spec, tensors = open_source(source).description.spec, read_tensors(source)
    total = sum(tensor.size for tensor in tensors.values())
    in_experts = sum(tensor.size for name, tensor in tensors.items() if ".experts." in name)
    assert (costs.parameter_count(spec), costs.active_parameter_count(spec)) == (total, total - in_experts // 2)


def test_equal_leaves_share_their_names_so_that_comparing_them_does_not_follow_the_experts():
    first, second = (leaves_by_path(open_config(made_up.CONFIG))["blocks.1.experts.up"] for _ in range(2))
    assert first.tensors is second.tensors


@pytest.mark.exhaustive
def test_an_mlp_can_be_added_to_a_layer_that_has_only_experts(source):
    model = load(source).model
    model.blocks[1].mlp = Ones()
    x = run_reference(source, IDS).block_outputs
    assert_close(model.layer(2)(x[1].astype(np.float32)), x[2] + 1)


def test_an_mlp_replaces_the_experts_once_those_are_deleted(source):
    model = load(source).model
    model.blocks[1].mlp = Ones()
    del model.blocks[1].experts
    x = run_reference(source, IDS).block_outputs[1]
    assert_close(model.layer(2)(x.astype(np.float32)), x + open_reference(source).attention(2, x) + 1)


def test_the_layers_after_the_dense_ones_are_scanned_too():
    model = placed(made_up.CONFIG | {"dense_layers": 3, "num_hidden_layers": 61}, abstract_tpus(tp=4))
    scans = [step for step in trace_decode(model).jaxpr.eqns if step.primitive.name == "scan"]
    assert [scan.params["length"] for scan in scans] == [3, 29]


@pytest.mark.exhaustive
@pytest.mark.parametrize("lora", [None, training.Lora(2)], ids=["full", "lora"])
def test_a_trained_run_exports_in_the_familys_layout(source, tmp_path, lora):
    optimizer, lm = optax.sgd(0.3), load(source)
    state, _ = training.make_step(optimizer)(training.init_state(lm, optimizer, lora=lora), IDS)
    training.save(state, tmp_path / "run")
    exported = jaxllm.export(tmp_path / "run", tmp_path / "exported")
    assert_close(jax.jit(lambda model: model(IDS))(state.model), run_reference(exported, IDS).logits)

    before, after = read_tensors(source), read_tensors(exported)
    changed = {name for name in before if (before[name] != after[name]).any()}
    assert changed == {name for name in before if "_proj" in name or not lora}


def test_verify_reads_the_tensors_of_all_a_layers_experts(source):
    names = Layerwise(open_source(source)).tensor_names(4)
    assert set(names) == {name for name in read_tensors(source) if name.startswith("model.layers.4.")}
