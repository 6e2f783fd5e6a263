import json
import shutil

import jax
import numpy as np
import pytest

import jaxllm
from jaxllm.analysis.rungs import Rung
from jaxllm.analysis.verify_vision import TowerCheck
from jaxllm.analysis.witnesses import Witness
from jaxllm.checkpoints.opening import open_source
from jaxllm.devices.sharding import build_mesh
from jaxllm.kernels import native
from jaxllm.kernels.choose import portable_backend, preferred_backend
from jaxllm.model import vision
from tests.support import checkpoints

ONE_LAYER = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
BLOCK_1 = "model.vision_tower.encoder.layers.1"


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return checkpoints.write_seeing_gemma(tmp_path_factory.mktemp("seeing"), **ONE_LAYER)


@pytest.fixture
def copy(seeing, tmp_path):
    return shutil.copytree(seeing, tmp_path / "copy")


@pytest.fixture
def retraced():
    """So that a planted fault is traced, and no later test meets it."""
    jax.clear_caches()
    yield
    jax.clear_caches()


def failure(model, original=None, tp=1):
    """Of the vision rung alone."""
    source, rung, mesh = open_source(model), Rung("vision"), build_mesh({"tp": tp}, jax.devices()[:tp])
    check = TowerCheck(rung, source, source.description.tower, Witness.of(source, original, None))
    check.run(portable_backend(mesh), preferred_backend(mesh))
    assert rung.error is not None
    return (rung.where, *rung.notes) if rung.failed else None


@pytest.mark.slow
def test_the_command_passes_a_sound_tower_and_fails_a_damaged_one(run, seeing, copy, tmp_path):
    code, out, _ = run("verify", jaxllm.convert(seeing, tmp_path / "orbax"), "--mesh", "tp=1")
    assert code == 0
    assert ["vision", "ok"] in [line.split()[:2] for line in out.splitlines()]
    checkpoints.edit_tensors(copy, {f"{BLOCK_1}.self_attn.q_norm.weight": np.full(12, np.nan, np.float32)})
    code, out, _ = run("verify", copy, "--mesh", "tp=1", "--json")
    found = json.loads(out)["first_failure"]
    assert (code, found["rung"], found["where"]) == (1, "vision", "tower block 1")


def test_a_sound_tower_passes_on_a_mesh_without_its_original(tmp_path):
    variant = {"standardize": False, "num_key_value_heads": 2, "rope_parameters": {"rope_theta": 30.0}}
    source = checkpoints.write_seeing_gemma(tmp_path / "source", variant, **ONE_LAYER)
    assert failure(jaxllm.convert(source, tmp_path / "int8", quantize="int8"), tp=4) is None


@pytest.mark.parametrize(
    ("name", "where"),
    [
        ("model.vision_tower.patch_embedder.position_embedding_table", "the tower's embedding"),
        (f"{BLOCK_1}.mlp.up_proj.linear.weight", "tower block 1"),
        ("model.vision_tower.std_scale", "the tower's projection"),
    ],
)
def test_one_damaged_value_is_located(seeing, copy, name, where):
    tensor = checkpoints.read_tensors(copy)[name].copy()
    tensor.flat[-1] = np.inf  # the picture is too small to reach this position
    checkpoints.edit_tensors(copy, {name: tensor})
    assert failure(copy) == (where, f"Not finite: {name}.")
    assert failure(copy, original=seeing) == (where, f"Unlike the original: {name}.")


def test_a_missing_tensor_is_named_on_either_side(seeing, copy):
    checkpoints.edit_tensors(copy, {"model.vision_tower.std_bias": None})
    for where, note in (failure(copy), failure(seeing, original=copy)):
        assert where == "the tower"
        assert "missing tensors: model.vision_tower.std_bias" in note


def test_a_config_that_differs_from_the_original_is_located(seeing, copy):
    checkpoints.edit_json(
        copy / "config.json", vision_config=checkpoints.VISION | {"rope_parameters": {"rope_theta": 99}}
    )
    assert failure(copy, original=seeing) == ("tower block 0",)


@pytest.mark.slow
def test_a_deep_tower_may_grow_rounding_errors_but_not_skip_a_layer(tmp_path, monkeypatch, retraced):
    deep = checkpoints.write_seeing_gemma(tmp_path, {"num_hidden_layers": 27, "head_dim": 72}, **ONE_LAYER)
    assert failure(deep) is None

    def without_the_last_layer(body, x, stack, *rest):
        return scan(body, x, jax.tree.map(lambda values: values[:26], stack), *rest)

    scan = vision.scan_stacks
    monkeypatch.setattr(vision, "scan_stacks", without_the_last_layer)
    jax.clear_caches()
    assert failure(deep) == ("the whole tower",)


@pytest.mark.slow
def test_swapped_axes_are_located(seeing, monkeypatch, retraced):
    rotation = vision.GridRotation
    monkeypatch.setattr(vision, "GridRotation", lambda by_column, by_row: rotation(by_row, by_column))
    assert failure(seeing) == ("tower block 0",)


@pytest.mark.slow
def test_a_kernel_that_sees_the_padding_is_located(seeing, monkeypatch, retraced):
    def faulty(queries, ring, layer, span, key_ends, *options):
        return attend(queries, ring, layer, span._replace(ahead=span.ahead + 1), key_ends + 1, *options)

    attend = native.attend
    monkeypatch.setattr(native, "attend", faulty)
    assert failure(seeing) == ("tower block 0 with this device's kernels",)
