import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec

import jaxllm
from jaxllm.analysis.reference import run_reference
from jaxllm.devices.costs import Workload
from jaxllm.devices.mesh_rules import spell_sizes
from jaxllm.devices.meshes import candidate_meshes
from jaxllm.families import describe
from tests.support.checkpoints import LLAMA, PLAMO, random_ids, write_plamo
from tests.support.models import assert_close, load, refused, with_kernels

IDS = random_ids(4, 12)
NINE_HEADS = describe(LLAMA | {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 8}, "test").spec


def meshes(spec, request):
    return [spell_sizes(mesh.shape) for mesh in candidate_meshes(spec, request, Workload(1, 16))]


def check_cached(model, source, batch):
    expected, lengths = run_reference(source, IDS).logits[:batch], np.array([11, 3, 7, 1])[:batch]
    rows = np.arange(batch)
    logits, cache = jaxllm.prefill(model, jaxllm.init_cache(model, batch, 16), IDS[:batch], lengths, chunk_size=6)
    assert_close(logits, expected[rows, lengths - 1])
    assert_close(jaxllm.decode(model, cache, IDS[rows, lengths])[0], expected[rows, lengths])


@pytest.mark.parametrize(
    ("mesh", "batch", "changes"),
    [
        ("tp=8", 4, {"num_key_value_heads": 4}),
        ("tp=8", 2, {"num_key_value_heads": 1, "vocab_size": 203, "tie_word_embeddings": False}),
        ("dp=2,fsdp=2,tp=2", 4, {}),
        ("dp=2,tp=4", 1, {}),
        ("tp=4", 2, {"num_attention_heads": 12, "num_key_value_heads": 3}),
    ],
)
def test_several_devices_equal_the_reference(tmp_path, mesh, batch, changes):
    source = write_plamo(tmp_path, **changes)
    check_cached(load(source, mesh=mesh).model, source, batch)


def test_pallas_kernels_on_a_mesh(plamo):
    check_cached(with_kernels(load(plamo, mesh="dp=2,tp=2").model, attention=("pallas",)), plamo, 4)


def test_a_mesh_with_explicit_axes_in_any_order(plamo):
    lm = load(plamo, mesh=jax.make_mesh((4, 2), ("tp", "dp")))
    assert spell_sizes(lm.mesh.shape) == "dp=2,tp=4"
    assert_close(lm.logits(IDS), run_reference(plamo, IDS).logits)


@pytest.mark.slow
def test_under_the_users_ambient_mesh(plamo):
    mesh, expected = jax.make_mesh((2, 4), ("dp", "tp")), run_reference(plamo, IDS).logits
    with jax.set_mesh(mesh):
        lm = load(plamo, mesh=mesh, max_length=16, max_batch_size=1)
        assert_close(lm.logits(IDS), expected)
        assert lm.generate(IDS[0, :5], max_new_tokens=1).token_ids == [expected[0, 4, :277].argmax()]
        tokens = jax.device_put(IDS, PartitionSpec("dp"))
        logits, cache = jaxllm.prefill(lm.model, jaxllm.init_cache(lm.model, 4, 16), tokens[:, :11])
        assert np.array_equal(logits.argmax(axis=-1), expected[:, 10].argmax(axis=-1))
        step = jax.jit(lambda *arguments: jaxllm.decode(*arguments)[0].max(axis=-1))
        assert_close(step(lm.model, cache, tokens[:, 11]), expected[:, 11].max(axis=-1))


@pytest.mark.parametrize("converted", [False, True])
def test_each_device_gets_only_its_shard(plamo, tmp_path, monkeypatch, converted):
    source = jaxllm.convert(plamo, tmp_path / "orbax") if converted else plamo
    sent, device_put = [], jax.device_put
    monkeypatch.setattr(jax, "device_put", lambda x, *rest: sent.append(x.size) or device_put(x, *rest))
    model = load(source, mesh="fsdp=2,tp=4").model
    assert max(sent) == model.embedding.get_value().size // 8
    for sharded, whole in zip(jax.tree.leaves(model), jax.tree.leaves(load(plamo).model), strict=True):
        assert np.array_equal(sharded, whole)


def test_default_mesh():
    assert meshes(describe(PLAMO, "test").spec, None)[0] == "tp=8"
    assert meshes(NINE_HEADS, None)[::3] == ["dp=8", "fsdp=8"]


@pytest.mark.parametrize(
    ("mesh", "message"),
    [
        ("tp=2", "does not divide the 9 query heads. These can: dp=2 "),
        ("fsdp=3", "does not divide the model width 64"),
        ("dp=16", "needs 16 devices and there are 8. These can: dp=8"),
        ("model=2", "'model' is not"),
        ("tp=0", "Cannot read"),
        ("tp=3,tp=3", "Cannot read"),
        ("8", "Cannot read"),
        (8, "must be a jax.sharding.Mesh or a string"),
    ],
)
def test_an_impossible_mesh_is_refused(mesh, message):
    with refused(message):
        meshes(NINE_HEADS, mesh)
