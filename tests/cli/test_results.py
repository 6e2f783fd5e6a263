"""Batch inference from a JSONL file to a JSONL file."""

import json

import pytest

from jaxllm.cli.results import open_results
from tests.support.checkpoints import edit_tensors, read_tensors
from tests.support.models import load, refused

FLAGS = ["--mesh", "tp=1", "--max-length", "64", "--max-batch-size", "1", "--max-new-tokens", "6"]
RECORDS = [
    {"id": "野", "prompt": "abc"},
    {"prompt": [1, 42, 7], "max_new_tokens": 2},
    {"messages": [{"role": "user", "content": "ab"}], "temperature": 1, "seed": 3},
]


@pytest.fixture
def generate(run, folder, tmp_path):
    def generate(records, *flags):
        (tmp_path / "in.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        files = ["--prompt-file", tmp_path / "in.jsonl", "--output", tmp_path / "out.jsonl"]
        return run("generate", folder, *FLAGS, *files, *flags)

    return generate


def test_an_interrupted_run_goes_on_to_the_same_file(generate, plamo, folder, tmp_path):
    code, _, err = generate(RECORDS)
    whole = (tmp_path / "out.jsonl").read_bytes()
    results, lm = list(map(json.loads, whole.splitlines())), load(plamo, max_length=64, max_batch_size=1)
    assert (code, results[0]["id"], "100% of 3 prompts" in err) == (0, "野", True)
    assert [result["token_ids"] for result in results] == [
        lm.generate("abc", max_new_tokens=6).token_ids,
        lm.generate([1, 42, 7], max_new_tokens=2).token_ids,
        lm.chat(RECORDS[2]["messages"], max_new_tokens=6, temperature=1, seed=3).token_ids,
    ]
    for kept, done in ((whole.index(b"\n") + 30, 1), (len(whole), 3)):
        (tmp_path / "out.jsonl").write_bytes(whole[:kept])
        assert f"holds {done} of 3" in generate(RECORDS)[2]
        assert (tmp_path / "out.jsonl").read_bytes() == whole
    for records, flags, message in (
        (RECORDS[::-1], [], "line 1, does not answer"),
        (RECORDS[:2], [], "line 3, does not answer"),
        (RECORDS, ["--seed", 1], "was made with"),
    ):
        assert message in generate(records, *flags)[0]
        assert (tmp_path / "out.jsonl").read_bytes() == whole
    name = "model.layers.layers.0.mlp.down_proj.weight"
    edit_tensors(folder, {name: -read_tensors(folder)[name]})
    assert "was made with" in generate(RECORDS)[0]


@pytest.mark.parametrize("text", ["my notes", '{"prompt": "abc"}\n'])
def test_another_file_is_left_alone(generate, tmp_path, text):
    (tmp_path / "out.jsonl").write_text(text)
    assert "not a result" in generate(RECORDS)[0]
    assert (tmp_path / "out.jsonl").read_text() == text


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": [5] * 64}, "64 tokens, but max_length is 64"),
        ({"prompt": [304]}, "304 is out of range"),
        ({"prompt": "a", "top_p": 2}, "top_p"),
        ({"prompt": "a", "max_tokens": 2}, "max_new_tokens"),
        ({"prompt": "a", "text": "b"}, "key of the result"),
        ({"prompt": "a", "messages": [{"role": "user", "content": "a"}]}, "one of"),
        ({"messages": [{"content": "a"}]}, "role"),
    ],
)
def test_a_bad_line_is_named_before_the_weights_load(generate, tmp_path, monkeypatch, record, message):
    monkeypatch.setattr("jaxllm.api.load", None)
    code = generate([*RECORDS, record])[0]
    assert "in.jsonl, line 4" in code
    assert message in code
    assert not (tmp_path / "out.jsonl").exists()


def test_two_runs_cannot_share_a_file(tmp_path):
    path = tmp_path / "out.jsonl"
    with open_results(path, {}, {}), refused("Another process"), open_results(path, {}, {}):
        pass
