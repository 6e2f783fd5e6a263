"""Whole runs, and what they store."""

import json
import os
import shutil
import signal
from dataclasses import replace

import ml_dtypes
import numpy as np
import optax
import pytest

import jaxllm
from checkpoints_convert.locks import exclusive
from jaxllm import training
from jaxllm.analysis.reference import run_reference
from jaxllm.checkpoints.manifest import saved_steps
from jaxllm.training.step import Step
from tests.support import checkpoints
from tests.support.adapters import write_lora_run
from tests.support.jobs import job_for
from tests.support.models import assert_close, load, refused

pytestmark = pytest.mark.slow
IDS = checkpoints.random_ids(2, 12)
SMALL = {"num_hidden_layers": 2, "tokenizer": True}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return checkpoints.write_plamo(tmp_path_factory.mktemp("small"), **SMALL)


@pytest.fixture
def train(run, source, tmp_path):
    lines = (json.dumps({"input_ids": ids.tolist()}) for ids in checkpoints.random_ids(20, 7))
    (tmp_path / "data.jsonl").write_text("\n".join(lines))
    recipe = f"model = '{source}'\nsteps = 6\nbatch_size = 2\nseq_length = 16\nlearning_rate = 0.01\nmesh = 'tp=1'\n"
    (tmp_path / "recipe.toml").write_text(recipe + "validation_split = 0.1\nsave_every = 2\n")

    def train(output, *flags):
        return run(
            "train", tmp_path / "recipe.toml", "--data", tmp_path / "data.jsonl", "--output", tmp_path / output, *flags
        )

    return train


def at_step(monkeypatch, number, action):
    def call(self, state, batch, real=Step.__call__):
        if int(state.step) == number - 1:
            action(state)
        return real(self, state, batch)

    monkeypatch.setattr(Step, "__call__", call)


def logged(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def test_six_steps_equal_three_a_sigterm_and_three_on_another_mesh(train, run, tmp_path, monkeypatch):
    assert train("whole")[:2] == (0, f"{tmp_path / 'whole'}\n")
    with monkeypatch.context() as patch:
        at_step(patch, 3, lambda _: os.kill(os.getpid(), signal.SIGTERM))
        assert train("parts")[0] == 143
    # What a kill during the next save would leave.
    assert saved_steps(tmp_path / "parts") == [2, 3]
    (tmp_path / "parts/checkpoints/4.orbax-checkpoint-tmp/state").mkdir(parents=True)
    with (tmp_path / "parts/metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "loss": 0}\n{"st')
    assert "Steps 4 to 6" in train("parts", "--mesh", "fsdp=2,tp=2")[2]

    whole, parts = logged(tmp_path / "whole"), logged(tmp_path / "parts")
    assert [line["step"] for line in parts] == [1, 2, 3, 4, 5, 6]
    assert_close([line["loss"] for line in parts], [line["loss"] for line in whole], 1e-5)
    assert_close(parts[-1]["validation_loss"], whole[-1]["validation_loss"], 1e-5)
    assert whole[-1]["mfu"] > 0 < whole[-1]["tokens_per_second"]
    assert sorted(path.name for path in (tmp_path / "parts/checkpoints").iterdir()) == ["4", "6"]
    assert any(b"validation_loss" in path.read_bytes() for path in (tmp_path / "whole/tensorboard").iterdir())

    (tmp_path / "whole/private.jsonl").write_text("{}")
    assert run("export", tmp_path / "whole", tmp_path / "exported")[0] == 0
    expected = run_reference(tmp_path / "exported", IDS).logits
    assert_close(load(tmp_path / "parts").logits(IDS), expected)
    assert np.abs(load(tmp_path / "parts", revision="4").logits(IDS) - expected).max() > 1e-2
    assert [path.name for path in (tmp_path / "exported").glob("*.jsonl")] == ["tokenizer.jsonl"]

    before = (tmp_path / "whole/metrics.jsonl").read_bytes()
    assert "already at step 6" in train("whole")[2]
    assert "another run, which differs in seed" in train("whole", "--seed", 1)[0].replace("data, ", "")
    assert "not a run" in train("exported")[0]
    assert (tmp_path / "whole/metrics.jsonl").read_bytes() == before


def test_a_loss_that_is_not_finite_keeps_the_last_good_checkpoint(train, tmp_path, monkeypatch):
    at_step(monkeypatch, 4, lambda state: state.params.update(embedding=state.params["embedding"] * np.nan))
    assert "Step 4 gave a loss or weights that are not finite. Step 2 is kept" in train("run")[0]
    assert saved_steps(tmp_path / "run") == [2]
    assert np.isfinite(load(tmp_path / "run").logits(IDS)).all()


def test_finite_weights_that_cannot_run_are_not_saved(train, tmp_path):
    assert "No step was saved" in train("run", "--learning-rate", 1e15, "--save-every", 1)[0]
    assert saved_steps(tmp_path / "run") == []


def test_a_failed_save_ends_the_run_before_the_next(train, tmp_path, monkeypatch):
    def no_space(_):
        raise OSError("No space left")

    monkeypatch.setattr("jaxllm.training.saver.write_copies", no_space)
    assert "Step 30 was not saved" in train("run", "--steps", 90, "--save-every", 30)[0]
    assert (saved_steps(tmp_path / "run"), len(logged(tmp_path / "run")) < 60) == ([], True)


def test_a_run_of_the_first_release_resumes_with_the_tie_that_it_began_with(train, tmp_path, monkeypatch):
    base, *_ = checkpoints.write_tied(checkpoints.write_llama, tmp_path / "base", "differs")
    with monkeypatch.context() as patch:
        patch.setattr("jaxllm.checkpoints.opening._with_stored_head", lambda opened: opened)
        assert train("run", "--model", base, "--steps", 1)[0] == 0
    assert train("run", "--model", base, "--steps", 2)[0] == 0
    assert saved_steps(tmp_path / "run") == [1, 2]


def test_a_second_process_is_refused_while_the_first_runs(train, tmp_path):
    with exclusive(tmp_path / "run"):
        assert "Another process" in train("run")[0]


def test_show_masks_trains_nothing(train, tmp_path):
    (tmp_path / "data.jsonl").write_text('{"prompt": "野家", "completion": "c"}')
    assert train("run", "--show-masks")[1].splitlines()[1:] == [
        '  context  "<|plamo:bos|>野家"',
        '  trained  "c<|plamo:bos|>"',
    ]
    assert not (tmp_path / "run").exists()


def test_a_teacher_with_merged_adapters_stays_in_float32_beside_a_bf16_step(source, tmp_path):
    write_lora_run(source, tmp_path / "run", rank=2)
    merged, mesh = jaxllm.export(tmp_path / "run", tmp_path / "merged"), load(source).mesh
    for teacher, dtype in ((source, "bfloat16"), (merged, "float32")):
        state, step = job_for(source, tmp_path, {"text": "a"}, teacher=teacher).start(mesh, np.dtype("bfloat16"))
        assert step._teacher.model.dtype == dtype
    assert step(state, IDS)[1]["finite"]


def test_from_scratch_with_muon_and_a_teacher_then_generate(train, run, source, tmp_path):
    (tmp_path / "small.json").write_bytes((source / "config.json").read_bytes())
    flags = ["--model", tmp_path / "small.json", "--tokenizer", source, "--teacher", source, "--optimizer", "muon"]
    assert train("run", *flags)[0] == 0
    losses = [line["loss"] for line in logged(tmp_path / "run")]
    assert losses[-1] < losses[0]
    manifest = tmp_path / "run/jaxllm.json"
    recipe = json.loads(manifest.read_text())["recipe"]
    for whole, message in (("of another teacher", "differs in teacher_weights"), (None, "already at step 6")):
        checkpoints.edit_json(manifest, recipe=checkpoints.changed(recipe, {"teacher_weights": whole}))
        assert message in str(train("run", *flags))  # the first release stored none
    code, out, _ = run(
        "generate", tmp_path / "run", "abc", "--mesh", "tp=1", "--max-length", 8, "--ignore-eos", "--json"
    )
    assert (code, len(json.loads(out)["completions"][0]["token_ids"])) == (0, 5)


def test_adapters_are_saved_alone_and_merge(source, tmp_path):
    base, optimizer = shutil.copytree(source, tmp_path / "base"), optax.adam(0.01)
    fresh = lambda: training.init_state(load(base), optimizer, lora=training.Lora(2))  # noqa: E731
    state, _ = training.make_step(optimizer)(fresh(), IDS)
    training.save(state, run := tmp_path / "run")
    assert all("lora_" in path.name for path in run.glob("checkpoints/1/state/params.*"))
    expected = run_reference(jaxllm.export(run, tmp_path / "merged"), IDS).logits
    assert np.abs(expected - run_reference(base, IDS).logits).max() > 0.1
    restored = training.restore(fresh(), run).model
    assert_close(jaxllm.prefill(restored, jaxllm.init_cache(restored, 2, 12), IDS)[0], expected[:, -1])
    assert_close(load(run, mesh="tp=2").logits(IDS), expected)
    narrow = checkpoints.read_tensors(jaxllm.export(run, tmp_path / "narrow", dtype="bfloat16"))
    merged = {name: x.astype(ml_dtypes.bfloat16) for name, x in checkpoints.read_tensors(tmp_path / "merged").items()}
    assert checkpoints.bits(narrow) == checkpoints.bits(merged)

    with refused("already holds step 1"):
        training.save(state, run)
    with refused("another run"):
        training.save(replace(fresh(), step=state.step + 1), run)
    with refused("not a checkpoint"):
        jaxllm.export(base, run, overwrite=True)
    with refused("not a run or random"):
        training.save(training.init_state(load(run), optimizer, lora=training.Lora(2)), tmp_path / "stacked")
    with refused("another kind of optimizer"):
        training.restore(training.init_state(load(base), optax.sgd(1), lora=training.Lora(2)), run)
    with refused("other adapters"):
        training.restore(training.init_state(load(base), optimizer), run)
    with refused("would replace the source"):
        jaxllm.export(run, base, overwrite=True)
    shutil.rmtree(base)
    with refused("base does not open"):
        load(run)
    assert_close(load(run, base=source).logits(IDS), expected)
    shutil.copytree(tmp_path / "merged", base)
    with refused("has changed"):
        load(run)
    with refused("trained on other weights"):
        training.restore(fresh(), run)
    with refused("would replace the source"):
        jaxllm.export(run, tmp_path / "merged", base=tmp_path / "merged", overwrite=True)


@pytest.mark.parametrize(
    ("name", "lora", "optimizer", "loss_when_saved"),
    [("run", None, optax.sgd(0.1), 2.722558), ("lora", training.Lora(1, targets="mlp.up"), optax.adam(0.1), 2.735036)],
)
def test_runs_written_by_format_1_still_open(request, monkeypatch, name, lora, optimizer, loss_when_saved):
    monkeypatch.chdir(request.config.rootpath / "tests/checkpoints/format_1")  # where the adapters' base is found
    state = training.restore(training.init_state(load("safetensors"), optimizer, lora=lora), name)
    assert [state.step, *(part.count for part in state.opt_state if "mu" in part._fields)] == [1] * (1 + bool(lora))
    for model in (state.model, load(name).model):
        assert_close(training.loss(model, checkpoints.random_ids(1, 9, vocab=16)), loss_when_saved)


def test_a_text_fine_tune_exports_the_vision_tower_untouched_and_no_stale_head(tmp_path):
    tower = {"model.vision_tower.std_bias": (8,)}
    shapes = checkpoints.gemma_shapes(checkpoints.GEMMA, "model.language_model") | tower
    tensors = checkpoints.random_tensors(shapes, 1.0, ml_dtypes.bfloat16)
    tensors["lm_head.weight"] = tensors["model.language_model.embed_tokens.weight"].copy()
    source = checkpoints.write_checkpoint(
        tmp_path / "source", {"model_type": "gemma4", "text_config": checkpoints.GEMMA}, tensors
    )
    state = training.init_state(load(source), optax.sgd(1))
    assert sorted(state.frozen) == ["blocks.0.scale", "blocks.1.scale"]
    training.save(state, tmp_path / "run")
    shutil.rmtree(source)
    exported = checkpoints.read_tensors(jaxllm.export(tmp_path / "run", tmp_path / "exported"))
    del tensors["lm_head.weight"]
    assert checkpoints.bits(exported) == checkpoints.bits(
        {k: x if k in tower else x.astype("f") for k, x in tensors.items()}
    )
