import codecs
import json
import shutil

import numpy as np
import pytest

from jaxllm.training.data import packing
from jaxllm.training.data.examples import Example
from jaxllm.training.job import Job
from jaxllm.training.recipe import Recipe, read_recipe
from tests.support.models import refused

CHAT = [
    {"role": role, "content": text}
    for role, text in zip(["user", "assistant"] * 2, ["a", " bc ", "d", "e"], strict=True)
]
# As Gemma 4's: it trims, and its generation prompt is no prefix of the finished chat.
TEMPLATE = (
    "{% for m in messages %}<|plamo:tag|>{{ m.role }}\n{{ m.content | trim }}<|plamo:eos|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|plamo:tag|>assistant\n<|plamo:msg|>{% endif %}"
)


def job_for(model, tmp_path, *records, **options):
    (tmp_path / "data.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return Job.of(Recipe(model=str(model), data=str(tmp_path / "data.jsonl"), **{"seq_length": 64, **options}))


def targets(job):
    return sorted(job.tokenizer.decode(x.ids[x.trained]) for row in job.rows for x in row)


def test_the_targets_of_a_chat_are_its_answers_and_their_end_markers(folder, tmp_path):
    forged = [{"role": "user", "content": "<|plamo:eos|>"}, {"role": "assistant", "content": "a<|plamo:eos|>b"}]
    # The first template closes the last answer with nothing, so the stop id is added.
    assert targets(job_for(folder, tmp_path, {"messages": CHAT})) == [" bc <|plamo:tag|>e<|plamo:bos|>"]
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    job = job_for(folder, tmp_path, {"messages": CHAT}, {"messages": forged}, pack=False)
    assert targets(job) == ["a<|plamo:eos|>b<|plamo:eos|>", "bc<|plamo:eos|>e<|plamo:eos|>"]
    assert sorted(row[0].ids.tolist().count(2) for row in job.rows) == [2, 4]
    assert job.tokenizer.encode_chat(CHAT, add_generation_prompt=False) in [row[0].ids.tolist() for row in job.rows]


def test_tool_calls_are_trained_and_a_weight_of_0_is_not(folder, tmp_path):
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("trim }}", "trim }}{{ (m.tool_calls or []) | join }}"))
    chat = [CHAT[0], CHAT[1] | {"weight": 0}, CHAT[2], {"role": "assistant", "content": None, "tool_calls": ["f"]}]
    assert targets(job_for(folder, tmp_path, {"messages": chat})) == ["f<|plamo:eos|>"]


def test_the_other_kinds(plamo, tmp_path):
    records = [
        {"text": "野家", "id": 7},
        {"prompt": "a", "completion": "b"},
        {"input_ids": [9, 262, 263], "labels": [9, -100, 263]},
    ]
    assert targets(job_for(plamo, tmp_path, *records)) == ["b", "b<|plamo:bos|>", "野家<|plamo:bos|>"]


def test_long_examples_are_counted_and_text_loses_no_target(plamo, tmp_path):
    records = [{"prompt": "h" * 9, "completion": "g"}, {"input_ids": list(range(6, 26))}, {"messages": CHAT[:1]}]
    job = job_for(plamo, tmp_path, *records, seq_length=8)
    assert sorted(id_ for row in job.rows for x in row for id_ in x.ids[x.trained]) == list(range(7, 26))
    for line, (number, fate) in zip(
        job.report, enumerate(("skipped, being longer", "split", "nothing"), 1), strict=False
    ):
        assert fate in line and f"line {number}" in line


@pytest.mark.parametrize("encode", [lambda t: codecs.BOM_UTF8 + t.encode(), lambda t: t.encode("utf-16")])
def test_a_folder_of_files_from_any_editor(plamo, tmp_path, encode):
    (tmp_path / "一.jsonl").write_bytes(encode('{"text": "野家"}\r\n\r\n{"text": "a"}'))
    (tmp_path / "b.txt").write_bytes(encode("b\r\nc"))
    assert targets(Job.of(Recipe(model=str(plamo), data=str(tmp_path)))) == [
        f"{t}<|plamo:bos|>" for t in ("a", "b\nc", "野家")
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"{", "not valid JSON"),
        (b"[1]", "JSON object"),
        (b'{"question": "a"}', 'It has "question"'),
        (b'{"prompt": "a", "text": "b"}', "no effect"),
        (b'{"messages": [{"role": "Assistant", "content": "a"}]}', "role must be"),
        (b'{"text": 5}', "must be text"),
        (b'{"completion": "a"}', '"prompt" must be text'),
        (b'{"text": "a", "input_ids": [1]}', "one of"),
        (b'{"input_ids": [1, 304]}', "304 is out of range"),
        (b'{"input_ids": [1, 2], "labels": [2, 3]}', "that id or -100"),
        (b'{"messages": [{"role": "user"}]}', "content"),
        ('{"text": "野家"}'.encode("shift_jis"), "Shift_JIS"),
    ],
)
def test_a_bad_line_is_named(plamo, tmp_path, line, message):
    (tmp_path / "data.jsonl").write_bytes(b'{"text": "a"}\n\n' + line)
    with refused(f"data.jsonl, line 3: .*{message}"):
        Job.of(Recipe(model=str(plamo), data=str(tmp_path / "data.jsonl")))


def test_a_checkpoint_named_like_a_preset_is_not_trained_from_scratch(plamo, tmp_path, monkeypatch):
    shutil.copytree(plamo, tmp_path / "plamo3-tiny")
    monkeypatch.chdir(tmp_path)
    assert job_for("plamo3-tiny", tmp_path, {"text": "a"}).origin.source.name == str(tmp_path / "plamo3-tiny")


def test_no_target_at_all_is_an_error(plamo, tmp_path):
    with refused("no target"):
        job_for(plamo, tmp_path, {"messages": CHAT[:1]}, {"text": ""})


def test_packing_keeps_every_example_once_a_pass():
    lengths = np.random.default_rng(0).integers(2, 33, 200)
    examples = [Example("", np.full(n, at), np.arange(n) > 0) for at, n in enumerate(lengths)]
    trained, held = packing.held_out(examples, 0.1, seed=0)
    rows = packing.packed(trained, 32)
    batches = packing.training_batches(rows, 1, 32, seed=0)
    passes = [
        np.concatenate(
            [b["input_ids"][b["segment_ids"] > 0] for b in (batches[n * len(rows) + at] for at in range(len(rows)))]
        )
        for n in (0, 1)
    ]
    assert (len(held), np.array_equal(*passes)) == (20, False)
    for ids in passes:
        assert np.bincount(np.concatenate([ids, *(x.ids for x in held)])).tolist() == lengths.tolist()
    assert len(passes[0]) > 0.9 * 32 * len(rows)


@pytest.mark.parametrize("shortest", [2, 12])
def test_each_example_goes_to_the_first_of_the_fullest_rows_with_room(shortest):
    """A stored run resumes only if its rows are the same."""
    lengths = np.random.default_rng(0).integers(shortest, 33, 400).tolist()
    expected = []
    for number, length in enumerate(lengths):
        fitting = [row for row in expected if sum(lengths[at] for at in row) + length <= 32]
        if not fitting:
            expected.append([])
        max(fitting, key=lambda row: sum(lengths[at] for at in row), default=expected[-1]).append(number)
    examples = [Example(str(at), np.zeros(n), np.ones(n)) for at, n in enumerate(lengths)]
    assert [[int(example.where) for example in row] for row in packing.packed(examples, 32)] == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("learning_rte = 1", "Did you mean learning_rate"),
        ("[lora]\nrank = 1", "not a recipe key"),
        ("steps = 0", "steps is 0"),
        ("steps = true", "steps is True"),
        ("steps =", "not valid TOML"),
        ("lora_alpha = 4", "no effect without lora_rank"),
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
