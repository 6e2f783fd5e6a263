"""From a base model to a chat model, and on from an earlier run."""

import json

import numpy as np
import optax
import pytest

import jaxllm
from tests.support import checkpoints
from tests.support.chats import TEMPLATES, assistant, user
from tests.support.jobs import examples, job_for, write_jsonl
from tests.support.models import assert_close, load, refused

CHAT = {"messages": [user("a"), assistant("野家")]}
IDS = checkpoints.random_ids(2, 12)


@pytest.fixture
def base(tmp_path):
    """It has no template, and no spare row."""
    folder = checkpoints.write_plamo(tmp_path / "base", tokenizer=True, num_hidden_layers=2, vocab_size=277)
    checkpoints.edit_json(folder / "tokenizer_config.json", chat_template=None)
    return folder


@pytest.fixture
def train(run, tmp_path):
    data = write_jsonl(tmp_path / "chats.jsonl", CHAT)

    def train(output, *flags):
        usual = ["--data", data, "--batch-size", 1, "--seq-length", 40, "--mesh", "tp=1"]
        code, _, err = run("train", "--output", tmp_path / output, *usual, *flags)
        assert code == 0, err
        return [json.loads(line) for line in (tmp_path / output / "metrics.jsonl").read_text().splitlines()]

    return train


def template_file(tmp_path, name):
    (tmp_path / "chat.jinja").write_text(TEMPLATES[name])
    return tmp_path / "chat.jinja"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "flags"),
    [("stable", ["--add-token", "<turn|>"]), ("stable", ["--add-token", "<turn|>", "--lora-rank", 4]), ("marker", [])],
)
def test_a_base_learns_an_answer_and_stops_after_it(base, train, run, tmp_path, template, flags):
    flags = ["--model", base, "--chat-template", template_file(tmp_path, template), "--learning-rate", 0.02, *flags]
    if "--lora-rank" in flags:  # its token rows must also be restored
        train("run", *flags, "--steps", 30)
    train("run", *flags, "--steps", 60)
    folders = [tmp_path / "run", jaxllm.export(tmp_path / "run", tmp_path / "exported")]
    if "--lora-rank" in flags:
        folders.append(jaxllm.export(tmp_path / "run", tmp_path / "adapter", adapter=True))
    for folder in folders:
        reply = load(folder, max_length=64, max_batch_size=1).chat([user("a")], max_new_tokens=16)
        assert (reply.text, reply.finish_reason) == ("野家", "stop")
    assert run("chat", folders[1], "--mesh", "tp=1", "--max-length", 64, stdin="a\n")[:2] == (0, "野家\n")


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--lora-rank", 2]])
def test_a_new_run_goes_on_from_where_another_ended(base, train, tmp_path, flags):
    flags = ["--model", base, "--chat-template", template_file(tmp_path, "stable"), "--add-token", "<turn|>", *flags]
    first = train("first", *flags, "--learning-rate", 0.02, "--steps", 6)
    wider = ["--lora-rank", 3, "--lora-alpha", 1] * ("--lora-rank" in flags)
    gentle = ["--init-from", tmp_path / "first", "--learning-rate", 1e-9, "--steps", 1]
    second, third = train("second", *flags, *gentle), train("third", *gentle, *wider, "--add-token", "<|turn>")
    assert second[0]["loss"] < first[-1]["loss"] < first[0]["loss"]
    assert (second[0]["learning_rate"], third[0]["step"]) == (pytest.approx(1e-9), 1)
    expected = load(tmp_path / "first").logits(IDS)
    for name in ("second", "third"):
        assert_close(load(tmp_path / name).logits(IDS)[..., :278], expected)


@pytest.mark.parametrize(("vocab_size", "tied", "grown"), [(277, True, 279), (277, False, 279), (304, False, 304)])
def test_a_new_row_is_the_mean_of_those_that_spelled_its_text(tmp_path, vocab_size, tied, grown):
    changes = {"vocab_size": vocab_size, "tie_word_embeddings": tied}
    base = checkpoints.write_plamo(tmp_path / "base", tokenizer=True, **changes)
    options = {"add_token": ["<turn|>", "cd", "<|plamo:msg|>"], "chat_template": template_file(tmp_path, "stable")}
    job = job_for(base, tmp_path, CHAT, lora_rank=2, **options)
    assert (job.origin.description.spec.vocab_size, job.lora.tokens) == (grown, (5, 277, 278))
    # Only the one that the template writes is guarded.
    assert [x for x in job.tokenizer.encode_chat([user("cd<turn|>")]) if x >= 277] == [278, 277]
    weights, before = job.beginning.weights.open_weights(), checkpoints.read_tensors(base)
    for name in ["model.embed_tokens.weight", *["lm_head.weight"] * (not tied)]:
        rows = weights.read_tensor(name, (slice(0, 279), slice(0, 32)))
        assert np.array_equal(rows[:277], before[name][:277])
        assert_close(rows[278], rows[[264, 265]].mean(axis=0), 1e-7)


def test_a_word_that_the_template_holds_is_still_a_token_in_messages(base, tmp_path):
    options = {"add_token": ["user", "content", "<|call>"], "chat_template": template_file(tmp_path, "stable")}
    job = job_for(base, tmp_path, {"messages": [user("a"), assistant("usercontent<|call>")]}, **options)
    assert examples(job.data.rows)[0][1][:3] == [277, 278, 279]


def test_a_marker_that_ends_completions_is_a_stop_unless_one_goes_on_after_it(base, tmp_path):
    records = ({"prompt": "a", "completion": text} for text in ("b<|end|>\n", "b<|call|>", "<|call|>b", "東京都", ""))
    assert job_for(base, tmp_path, *records, add_token=["<|end|>", "<|call|>", "東京都"]).data.stops == [1, 277]


def test_the_stops_of_a_run_keep_the_settings_of_its_source(folder, tmp_path):
    checkpoints.edit_json(folder / "generation_config.json", eos_token_id=2, temperature=0.5, stop_strings="x")
    job = job_for(folder, tmp_path, CHAT, chat_template=template_file(tmp_path, "marker"))
    expected = {"eos_token_id": [2, 1], "temperature": 0.5, "stop_strings": ["x", "\n### End"]}
    assert job.origin.side_json("generation_config.json") == expected


def test_bad_templates_and_tokens(base, tmp_path):
    (tmp_path / "bad.jinja").write_text("a\n{% for m in messages %}{{ m. }}{% endfor %}")
    for options, message in (
        ({}, "no chat template.*--chat-template"),
        ({"chat_template": tmp_path / "absent"}, "Cannot read.*absent"),
        ({"chat_template": base / "config.json"}, "is not a chat template"),
        ({"chat_template": tmp_path / "bad.jinja"}, "bad.jinja: .*line 2"),
        ({"add_token": " "}, "visible character"),
    ):
        with refused(message):
            job_for(base, tmp_path, CHAT, **options)


@pytest.mark.parametrize(("mesh", "tokens"), [("tp=2", (5,)), ("dp=2,tp=2", (5, 6))])
def test_token_rows_begin_as_the_embeddings_with_one_for_each_group_of_devices(plamo, mesh, tokens):
    lm = load(plamo, mesh=mesh)
    state = jaxllm.training.init_state(lm, optax.sgd(0.1), lora=jaxllm.training.Lora(2, tokens=tokens))
    (rows,) = (value for path, value in state.params.items() if path.startswith("embedding"))
    assert_close(rows, np.asarray(lm.model.embedding.get_value())[list(tokens)], 0)
