"""The token store, and the rows and batches that are made from it."""

import gc
import os
import random
import re
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from jaxllm.training.data import cache, corpus, packing, tokenizing
from jaxllm.training.data.batches import training_batches
from tests.support.chats import TEMPLATES, assistant, numbered_chats, user
from tests.support.checkpoints import edit_json
from tests.support.jobs import examples, job_for, job_on, write_jsonl
from tests.support.models import refused
from tests.support.tokenizers import random_text


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """Has an entry for each time that data is tokenized."""
    made, tokenized = [], corpus.tokenized
    monkeypatch.setenv("JAXLLM_TOKEN_CACHE", str(tmp_path / "tokens"))
    monkeypatch.setattr(corpus, "tokenized", lambda *arguments: made.append(1) or tokenized(*arguments))
    return made


def test_tokens_are_reused_until_the_data_the_tokenizer_or_the_template_changes(folder, tmp_path, builds):
    chat = {"messages": [user("a"), assistant("b")]}
    with ThreadPoolExecutor(3) as hosts:
        data = write_jsonl(tmp_path / "data.jsonl", chat)
        first, *_ = hosts.map(lambda _: job_on(folder, data), range(3))
    moved = job_on(folder, write_jsonl(tmp_path / "moved.jsonl", chat), seed=1, seq_length=32, learning_rate=0.1)
    assert (len(builds), examples(moved.data.rows)) == (1, examples(first.data.rows))

    changes = (
        lambda: data.write_text(data.read_text().replace('"b"', '"c"')),
        lambda: edit_json(folder / "tokenizer_config.json", eos_token="<|plamo:eos|>"),
        lambda: (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}"),
        lambda: [path.write_bytes(b"") for path in (tmp_path / "tokens").glob("*/tokens-*")],
    )
    for count, change in enumerate(changes, 2):
        change()
        assert len(examples(job_on(folder, data).data.rows)) == 1
        assert len(builds) == count


def token_files(root):
    gc.collect()  # a job that is gone holds no entry
    return sorted(root.glob("*/tokens-*"))


def test_the_cache_is_private_also_where_an_earlier_release_wrote(plamo, tmp_path, monkeypatch):
    monkeypatch.delenv("JAXLLM_TOKEN_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for root, given in ((tmp_path / "jaxllm/tokens", None), (tmp_path / "shared", tmp_path / "shared")):
        for name in ("0" * 24 + "/summary.json", "0" * 24 + "/tokens-000000.bin"):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).touch()
        for path in (root, *root.rglob("*")):
            path.chmod(0o755)
        job_for(plamo, tmp_path, {"text": "a"}, token_cache=given)
        entries = [path for path in root.rglob("*") if path.suffix != ".lock"]
        assert len(token_files(root)) == 2
        assert not [path for path in entries if path.stat().st_mode & 0o077]
        assert root.stat().st_mode & 0o777 == (0o755 if given else 0o700)


def test_the_cache_drops_what_is_outdated_or_past_its_limit_unless_in_use(plamo, tmp_path, builds, monkeypatch):
    def job(name, text=None):
        path = tmp_path / f"{name}.jsonl"
        return job_on(plamo, write_jsonl(path, {"text": text}) if text else path)

    root, identity = tmp_path / "tokens", job("a", "first").identity
    (mine := root / ("0" * 24) / "summary.json").parent.mkdir()
    mine.touch()
    (mine.parent / "notes.txt").touch()
    (killed := root / f".{'1' * 24}.partialxyz").mkdir()
    job("b", "b")
    assert (len(token_files(root)), killed.exists()) == (2, False)
    job("b", "edited")
    assert len(token_files(root)) == 2
    for summary in root.glob("*/summary.json"):
        os.utime(summary, (0, 0))
    running = job("b")
    assert (len(token_files(root)), len(builds)) == (1, 3)

    job("c", "c")
    monkeypatch.setenv("JAXLLM_TOKEN_CACHE_GIB", "0")
    assert len(token_files(root)) == 2
    assert job("a").identity == identity  # so its run resumes
    assert len(token_files(root)) == 2
    assert all(entry.folder.exists() for entry in running.data.rows.entries) and mine.exists()
    monkeypatch.setenv("JAXLLM_TOKEN_CACHE_GIB", "lots")
    with refused("JAXLLM_TOKEN_CACHE_GIB must be a number"):
        job("a")


def test_where_locks_are_local_a_build_takes_a_lease_and_nothing_is_deleted(plamo, tmp_path, builds, monkeypatch):
    root, leases, tokenized = tmp_path / "tokens", [], corpus.tokenized
    monkeypatch.setattr(cache, "has_local_locks", lambda _: True)
    monkeypatch.setattr(corpus, "tokenized", lambda *x: leases.extend(root.glob(".*.lease")) or tokenized(*x))
    monkeypatch.setenv("JAXLLM_TOKEN_CACHE_GIB", "0")
    for text in ("a", "b"):
        job_for(plamo, tmp_path, {"text": text})
        files = token_files(root)
    assert (len(files), len(leases)) == (2, 2)


def test_a_refusal_leaves_nothing_in_the_cache(plamo, tmp_path, builds):
    with refused("line 2"):
        job_for(plamo, tmp_path, {"text": "a"}, {"text": 5})
    assert not [path for path in (tmp_path / "tokens").iterdir() if path.is_dir()]


def test_several_processes_and_shards_give_what_one_does(plamo, tmp_path, builds, monkeypatch):
    rng, data = random.Random(0), tmp_path / "data"
    data.mkdir()
    write_jsonl(data / "a.jsonl", *({"messages": [user(random_text(rng, 5)), assistant("b")]} for _ in range(60)))
    (data / "b.txt").write_text(random_text(rng, 40_000), "utf-8")
    alone = job_on(plamo, data, token_cache=tmp_path / "alone")
    monkeypatch.setattr(tokenizing, "_TASK_SIZE", 300)
    monkeypatch.setattr(tokenizing.loky, "cpu_count", lambda: 2)
    monkeypatch.setattr(corpus, "SHARD_TOKENS", 1000)
    several = job_on(plamo, data)
    assert len(several.data.rows.tokens.shards) > 10
    assert (examples(several.data.rows), several.identity) == (examples(alone.data.rows), alone.identity)
    whole = [ids for ids, _ in examples(job_on(plamo, data / "b.txt", validation_split=0.0).data.rows)]
    assert [1, *(id_ for ids in whole for id_ in ids[1:])] == [
        *alone.tokenizer.encode((data / "b.txt").read_text("utf-8")),
        1,
    ]

    write_jsonl(data / "c.jsonl", {"text": 5})
    with refused("c.jsonl, line 1: .*must be text"):
        job_on(plamo, data)


def test_a_script_without_a_main_guard_can_tokenize_and_needs_no_jax(tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", {"input_ids": [1, 2]})
    script = f"""
import sys
from etils.epath import Path
from jaxllm.training.data import reader, tokenizing
tokenizing._TASKS_ALONE, tokenizing.loky.cpu_count = 0, lambda: 2
data, own = Path({str(data)!r}), reader.Rules(9, None, 9)
(part,) = tokenizing.tokenized([data], reader.Reader(None, own), data.parent)
print(len(part.tokens), "jax" in sys.modules)
"""
    (tmp_path / "script.py").write_text(script)
    assert subprocess.check_output([sys.executable, tmp_path / "script.py"], text=True, timeout=120) == "2 False\n"


@pytest.mark.parametrize("window", [packing.WINDOW, 50])
def test_each_example_comes_once_a_pass(plamo, tmp_path, builds, monkeypatch, window):
    monkeypatch.setattr(packing, "WINDOW", window)
    lengths = np.random.default_rng(0).integers(2, 33, 200).tolist()
    given = ({"input_ids": [at] * length} for at, length in enumerate(lengths))
    job = job_for(plamo, tmp_path, *given, seq_length=32, validation_split=0.1)
    rows, held = job.data.rows, [id_ for ids, _ in examples(job.data.validation_rows) for id_ in ids]
    batches = training_batches(rows, len(rows), 32, seed=0)
    passes = [batch["input_ids"][batch["segment_ids"] > 0] for batch in (batches[0], batches[1])]
    assert (len({*held}), np.array_equal(*passes)) == (20, False)
    for ids in passes:
        assert np.bincount([*ids, *held]).tolist() == lengths
    assert len(passes[0]) > 0.85 * 32 * len(rows)
    assert batches[0]["loss_mask"].sum() == rows.total("targets") == len(passes[0]) - 180


@pytest.mark.parametrize("window", [packing.WINDOW, 7])
def test_a_chat_of_several_examples_is_held_out_whole(folder, tmp_path, builds, monkeypatch, window):
    monkeypatch.setattr(packing, "WINDOW", window)
    (folder / "chat_template.jinja").write_text(TEMPLATES["qwen"])
    job = job_for(folder, tmp_path, *numbered_chats(40), seq_length=256, validation_split=0.25)
    trained, held = (
        Counter(int(re.search(r"\d+", job.tokenizer.decode(ids))[0]) for ids, _ in examples(rows))
        for rows in (job.data.rows, job.data.validation_rows)
    )
    assert (len(trained), len(held)) == (30, 10)
    assert trained + held == {number: 1 + number % 3 for number in range(40)}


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
    assert packing.packed(lengths, 32) == expected
