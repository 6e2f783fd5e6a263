"""Batch inference from a JSONL file to a JSONL file."""

import json
import os
import shutil
import sys

import pytest

import jaxllm
from checkpoints_convert.locks import take_lock
from tests.support.checkpoints import edit_json, edit_tensors, read_tensors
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
        (RECORDS, ["--seed", 1], 'was made with {"seed": null}'),
        (RECORDS, ["--max-length", 63], 'was made with {"max_length": 64}'),
    ):
        assert message in generate(records, *flags)[0]
        assert (tmp_path / "out.jsonl").read_bytes() == whole
    for name, change, key in (
        ("generation_config.json", {"do_sample": True}, "generation_config"),
        ("config.json", {"rms_norm_eps": 0.1}, "config"),
        ("tokenizer_config.json", {"add_bos_token": False}, "tokenizer"),
    ):
        edit_json(folder / name, **change)
        assert f'"{key}":' in generate(RECORDS)[0]
    name = "model.layers.layers.2.mlp.down_proj.weight"
    edit_tensors(folder, {name: -read_tensors(folder)[name]})
    assert '"weights":' in generate(RECORDS)[0]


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
    monkeypatch.setattr("jaxllm.batch.job.load", None)
    code = generate([*RECORDS, record])[0]
    assert "in.jsonl, line 4" in code
    assert message in code
    assert not (tmp_path / "out.jsonl").exists()


def test_two_runs_cannot_share_a_file(generate, tmp_path):
    with (tmp_path / "out.jsonl").open("ab") as file:
        assert take_lock(file)
        assert "Another process" in generate(RECORDS)[0]


def test_results_of_format_1_go_on_and_newer_ones_are_refused(run, request, tmp_path, monkeypatch):
    monkeypatch.chdir(
        shutil.copytree(
            request.config.rootpath / "tests/checkpoints/format_1/safetensors", tmp_path / "safetensors"
        ).parent
    )
    lines = (request.config.rootpath / "tests/checkpoints/format_1/results.jsonl").read_text().splitlines(True)
    (tmp_path / "in.txt").write_text("1,2,3\n4,5\n")
    (output := tmp_path / "out.jsonl").write_text(lines[0])
    command = ["generate", "safetensors", "--token-ids", "--prompt-file", "in.txt", "--output", output, *FLAGS]
    command += ["--max-new-tokens", 3, "--dtype", "float32"]
    assert ["holds 1 of 2" in run(*command)[2], "holds 2 of 2" in run(*command)[2]] == [True, True]
    kept, added = output.read_text().splitlines(True)
    assert (kept, json.loads(added)["token_ids"]) == (lines[0], json.loads(lines[1])["token_ids"])
    assert '"token_ids": true' in added
    output.write_text(kept + added.replace('"format_version": 4', '"format_version": 5'))
    assert "line 2, has format version 5" in run(*command)[0]
    # That release copied `n` to the result, and gave one reply.
    old = json.loads(kept) | {"n": 2}
    output.write_text(json.dumps(old) + "\n")
    (tmp_path / "in.jsonl").write_text(json.dumps({"prompt": old["prompt"], "n": 2}))
    with pytest.warns(UserWarning, match="ignored their prompts' n"):
        assert "holds 1 of 1" in run(*command, "--prompt-file", "in.jsonl")[2]
    (tmp_path / "in.jsonl").write_text(json.dumps({"prompt": old["prompt"], "row": 2}))  # it was only a note
    assert "holds 1 of 1" in run(*command, "--prompt-file", "in.jsonl")[2]


@pytest.mark.parametrize("named", [True, False])
def test_a_pipe_is_only_written_to(generate, tmp_path, monkeypatch, named):
    os.mkfifo(pipe := tmp_path / "pipe")
    assert "nothing reads from it" in generate(RECORDS, "--output", pipe)[0]
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader, pipe.open("w") as writer:
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", writer)
            assert generate(RECORDS, "--output", pipe if named else "/dev/stdout")[0] == 0
        piped = reader.read()
    assert [json.loads(line)["finish_reason"] for line in piped.splitlines()] == ["length", "length", "stop"]
    assert generate(RECORDS)[0] == 0
    assert piped == (tmp_path / "out.jsonl").read_bytes()


def test_the_standard_output_may_be_a_log(generate, tmp_path, monkeypatch):
    with (tmp_path / "job.log").open("w") as log, monkeypatch.context() as patch:
        print("started", file=log, flush=True)
        patch.setattr(sys, "stdout", log)
        assert generate(RECORDS, "--output", "/dev/stdout")[0] == 0
    assert [line[:7] for line in (tmp_path / "job.log").read_text().splitlines()] == ["started", *['{"setti'] * 3]


def test_a_script_goes_on_with_a_job_of_the_command_line(generate, folder, tmp_path):
    records = [{"prompt": "abc", "n": 2, "seed": 0, "choices": ["mine"]}, {"prompt": "ab", "reasoning": "mine"}]
    assert generate(records[:1], "--stop-token-ids", "7,8")[0] == 0
    options = {"mesh": "tp=1", "max_length": 64, "max_batch_size": 1, "max_new_tokens": 6, "stop_token_ids": (7, 8)}
    for _ in range(2):
        output = jaxllm.generate_file(folder, records, tmp_path / "out.jsonl", **options)
    first, second = map(json.loads, output.read_text().splitlines())
    assert (first["choices"], second["reasoning"], "tool_calls" in second) == (["mine"], "mine", False)
    assert first["text"] == first["reply_choices"][0]["text"] != first["reply_choices"][1]["text"]


def test_a_loaded_models_results_are_kept_only_for_its_weights(plamo, tmp_path):
    lm, output = load(plamo, max_length=64, max_batch_size=1), tmp_path / "out.jsonl"
    for prompts in (["a"], ["a", [1, 2]]):
        jaxllm.generate_file(lm, prompts, output, max_new_tokens=2)
    assert json.loads(output.read_text().splitlines()[1])["text"] == lm.generate([1, 2], max_new_tokens=2).text
    with refused("mesh is an option of load"):
        jaxllm.generate_file(lm, ["a"], output, mesh="tp=1")
    lm.model.embedding.set_value(lm.model.embedding.get_value() * 2)
    with refused('was made with {"weights"'):
        jaxllm.generate_file(lm, ["a", [1, 2]], output, max_new_tokens=2)
