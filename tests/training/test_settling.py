"""Recipes, and what is refused before any weight is read."""

import shutil

import pytest

from jaxllm.training.recipe import read_recipe
from tests.support.checkpoints import write_plamo
from tests.support.jobs import job_for
from tests.support.models import refused


def test_a_checkpoint_named_like_a_preset_is_not_trained_from_scratch(plamo, tmp_path, monkeypatch):
    shutil.copytree(plamo, tmp_path / "plamo3-tiny")
    monkeypatch.chdir(tmp_path)
    assert job_for("plamo3-tiny", tmp_path, {"text": "a"}).origin.source.name == str(tmp_path / "plamo3-tiny")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("learning_rte = 1", "Did you mean learning_rate"),
        ("[lora]\nrank = 1", "not a recipe key"),
        ("steps = 0", "steps is 0"),
        ("steps = true", "steps is True"),
        ("steps =", "not valid TOML"),
        ("lora_alpha = 4", "no effect without lora_rank"),
        ('encoding = "sjis9"', "not known"),
        ('chat_template_kwargs = "think"', "not valid JSON"),
        ("accumulation = 3", "must divide"),
    ],
)
def test_bad_recipes(tmp_path, text, message):
    (tmp_path / "recipe.toml").write_text(text)
    with refused(message):
        read_recipe(tmp_path / "recipe.toml", {"model": "a", "data": ["b"]})


def test_the_shipped_recipes_parse_and_flags_win(request):
    paths = list((request.config.rootpath / "configs").glob("*.toml"))
    assert [read_recipe(path, {"data": "a", "steps": 7}).steps for path in paths] == [7] * 4


def test_what_cannot_work_is_refused_before_any_weight_is_read(plamo, tmp_path):
    bare = shutil.copytree(plamo, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    for model, options, message in (
        (bare, {"seq_length": 2000}, "context is 1024"),
        (bare, {"lora_rank": 2, "lora_targets": "nothing"}, "matches no matrix"),
        (bare, {"tokenizer": str(bare)}, "from scratch"),
        ("plamo3-tiny", {"lora_rank": 2}, "needs a checkpoint"),
        ("plamo3-tiny", {"teacher": str(bare)}, "another vocabulary"),
        ("llama3.1-405b", {}, "does not fit.*lora_rank"),
    ):
        with refused(message):
            job_for(model, tmp_path, {"text": "a"}, **options).placement()


def test_a_teacher_may_have_spare_rows_only_if_it_has_the_students_tokenizer(plamo, tmp_path):
    padded = write_plamo(tmp_path / "padded", tokenizer=True, vocab_size=320)
    assert job_for(plamo, tmp_path, {"text": "a"}, teacher=padded).teacher.description.spec.vocab_size == 320
    for student, teacher in ((padded, plamo), (plamo, write_plamo(tmp_path / "unknown", vocab_size=320))):
        with refused("another vocabulary"):
            job_for(student, tmp_path, {"text": "a"}, teacher=teacher)
