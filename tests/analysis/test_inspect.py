import json

import ml_dtypes
import numpy as np
import pytest

import jaxllm
from jaxllm.analysis import inspection
from jaxllm.analysis.reference import run_reference
from jaxllm.analysis.tensor_statistics import QUANTILES, count_values, statistics
from tests.support import checkpoints
from tests.support.models import assert_close

QKV, DOWN = (f"model.layers.layers.1.{name}_proj.weight" for name in ("mixer.qkv", "mlp.down"))


def check(row, tensor):
    with np.errstate(invalid="ignore"):
        whole = tensor.astype(np.float64).ravel()
    x = whole[np.isfinite(whole)]
    assert (row["count"], row["nan"], row["inf"]) == (whole.size, np.isnan(whole).sum(), np.isinf(whole).sum())
    assert list(row["quantiles"].values()) == np.quantile(x, QUANTILES, method="inverted_cdf").tolist()
    assert row["mean"] == pytest.approx(x.mean(), abs=1e-12 * np.abs(x).max())
    assert (row["std"], row["rms"]) == pytest.approx((x.std(), np.sqrt((x**2).mean())), rel=1e-11)
    assert row["kurtosis"] == (
        pytest.approx(((x - x.mean()) ** 4).mean() / x.var() ** 2 - 3, rel=1e-9) if x.var() else None
    )


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32])
def test_statistics_equal_numpy_in_float64(dtype):
    rng = np.random.default_rng(0)
    every_pattern = rng.integers(256, size=40_000, dtype=np.uint8).view(dtype)
    hidden_nan = np.array([0x7F800001, 0x7F800000, 0x80000000, 0], np.uint32).view(np.float32)
    cases = (
        rng.standard_t(3, 10_001),
        1000 + rng.normal(size=4000) * 5,
        -rng.random(1000),
        [0.25] * 9,
        [3.0],
        hidden_nan,
    )
    with np.errstate(invalid="ignore"):
        tensors = [every_pattern, *(np.array(case).astype(dtype) for case in cases)]
    for tensor in tensors:
        blocks = np.array_split(tensor, 3).__iter__
        check(statistics(count_values(blocks), tensor.dtype, blocks), tensor)


def test_the_report(run, plamo, tmp_path, monkeypatch):
    monkeypatch.setattr(inspection, "_BLOCK_VALUES", 500)
    other, tensors = checkpoints.write_plamo(tmp_path / "other", num_hidden_layers=2), checkpoints.read_tensors(plamo)
    flags = ("--prompt", "1,42,7", "--token-ids", "--compare", other, "--plot", tmp_path / "figures")
    code, out, _ = run("inspect", jaxllm.convert(plamo, tmp_path / "orbax"), *flags, "--json")
    report = json.loads(out)
    rows = {row["name"]: row for row in report["tensors"]}
    assert (code, rows.keys()) == (0, tensors.keys())
    for name, row in rows.items():
        check(row, tensors[name])
    queries, keys = (
        checkpoints.PLAMO[f"num_{x}_heads"] * checkpoints.PLAMO["head_dim"] for x in ("attention", "key_value")
    )
    for part, tensor in zip(rows[QKV]["parts"], np.split(tensors[QKV], [queries, queries + keys]), strict=True):
        check(part, tensor)
    wide = {name: tensor.astype(float) for name, tensor in tensors.items()}
    assert report["norm_gains"]["post_mlp_norm"][3]["mean"] == pytest.approx(
        5**-1.5 + wide["model.layers.layers.3.post_mlp_norm.weight"].mean()
    )
    gains = 1 + np.array([wide[f"model.layers.layers.{layer}.mixer.q_norm.weight"] for layer in range(4)])
    assert report["rotary_gains"][0]["mean_by_pair"][1] == pytest.approx(gains[:, [1, 1 + gains.shape[1] // 2]].mean())
    last = run_reference(plamo, [[1, 42, 7]]).block_outputs[:, 0, -1]
    assert_close([row["last"] for row in report["residual_rms"][1:]], np.sqrt((last**2).mean(axis=-1)))
    cosines, theirs = (
        {x["name"]: x["cosine"] for x in report["similarity"]},
        checkpoints.read_tensors(other)["model.norm.weight"],
    )
    ours, theirs = wide["model.norm.weight"], theirs.astype(float)
    assert cosines["model.norm.weight"] == pytest.approx(ours @ theirs / np.linalg.norm(ours) / np.linalg.norm(theirs))
    assert cosines["model.layers.layers.3.mlp.down_proj.weight"] is None
    assert len(list((tmp_path / "figures").glob("*.png"))) == 6


def test_gemmas_layer_scalars_and_fused_experts(run, tmp_path):
    tensors = checkpoints.read_tensors(checkpoints.write_gemma(tmp_path, **checkpoints.EXPERTS))
    report = json.loads(run("inspect", tmp_path, "--json")[1])
    assert [x["value"] for x in report["layer_scalars"]] == [
        float(tensors[f"model.layers.{n}.layer_scalar"][0]) for n in range(4)
    ]
    fused = next(row for row in report["tensors"] if "parts" in row)
    check(fused["parts"][1], np.split(tensors[fused["name"]], 2, axis=1)[1])
    assert "layer scalar" in run("inspect", tmp_path)[1]


def test_damage_is_reported_and_passed_over(run, folder, tmp_path):
    def damaged(model):
        code, out, _ = run("inspect", model, "--json")
        report = json.loads(out)
        assert (code, len(report["tensors"])) == (1, count)
        assert "Damaged: " in run("inspect", model)[1]
        return report["damaged"]

    count, converted = len(checkpoints.read_tensors(folder)), jaxllm.convert(folder, tmp_path / "orbax")
    (converted / "params.blocks.1.mlp.down/c/0/0/0").write_bytes(b"junk")
    (converted / "params.final_norm.weight/zarr.json").unlink()
    assert damaged(converted) == [DOWN, "model.norm.weight"]
    changes = {QKV: None, DOWN: np.zeros((3, 3), "f4"), "model.norm.weight": np.full(32, np.nan, "f4")}
    checkpoints.edit_tensors(folder, changes)
    assert damaged(folder) == list(changes)
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-2])
    assert len(damaged(folder)) == 4
    count = len(checkpoints.read_tensors(seeing := checkpoints.write_seeing_gemma(tmp_path / "seeing")))
    checkpoints.edit_tensors(seeing, {"model.vision_tower.std_bias": None})
    assert damaged(seeing) == ["model.vision_tower.std_bias"]
