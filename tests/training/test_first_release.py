"""A run that the first release began goes on with the same examples in the same order."""

import json
import random

import pytest

from jaxllm.checkpoints.manifest import Manifest
from tests.support.adapters import random_factors, write_peft
from tests.support.chats import TEMPLATES, TOOLS, assistant, call, numbered_chats, result, user, write_chat_tokenizer
from tests.support.checkpoints import PLAMO, edit_json, write_gemma
from tests.support.jobs import examples, job_for, job_on, targets, write_jsonl
from tests.support.models import refused
from tests.support.tokenizers import random_text

# What the first release stored for `write_data`, with and without packing.
DIGESTS = {
    True: "8138d9f60e19ac26a4eb0de7765da2a289d7cbb06a48396cb15e8f52bda67c79",
    False: "a0ec04698b3b1cee0f07cf48819fa97e806db07fdd8cca3345201d33d4c020b9",
}
OPTIONS = {"seq_length": 160, "validation_split": 0.2, "seed": 3}
# A tool's result lies inside the model's turn, so the first release trained it.
TEMPLATE = (
    "{% for m in messages if m.role != 'tool' %}"
    "{{ m.role + ':' if not (loop.previtem and loop.previtem.role == m.role) }}"
    "{% if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}<|plamo:msg|>"
    "{{ messages[2].content if messages[2] }}{% else %}{{ m.content }}"
    "{{ '<|plamo:tag|>' if not (loop.nextitem and loop.nextitem.role == m.role) }}{% endif %}{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt and messages[-1].role != 'tool' }}"
)


def write_data(model, folder):
    (model / "chat_template.jinja").write_text(TEMPLATE)
    rng = random.Random(0)
    records = [{"text": random_text(rng, rng.randrange(200))} for _ in range(8)]
    records += [{"prompt": random_text(rng, 5), "completion": random_text(rng, 5)} for _ in range(8)]
    records += [{"input_ids": [9, 262, 263], "labels": [9, -100, 263]}]
    records += [{"messages": [user("a<|plamo:tag|>"), assistant("b"), user("c"), assistant("d")]}]
    records += [{"messages": [user("a"), call({"b": 1}), result("SNOW"), assistant("c")]}] * 3
    records += [{"messages": [user("a"), call('{"b": 1}'), result("ICE"), assistant("c")]}] * 2
    folder.mkdir()
    write_jsonl(folder / "a.jsonl", *records)
    (folder / "README.md").write_text("It was trained too.")
    return folder


def begun(folder, model, digest, **recipe):
    folder.mkdir()
    manifest = Manifest(weights="run", recipe=recipe | {"model": str(model), "data": digest})
    (folder / "jaxllm.json").write_text(manifest.model_dump_json())
    return folder


@pytest.mark.parametrize("pack", [True, False])
def test_the_rows_are_the_same_and_a_corrected_mask_is_reported(folder, tmp_path, pack):
    data, options = write_data(folder, tmp_path / "data"), OPTIONS | ({} if pack else {"pack": False})
    run = begun(tmp_path / "run", folder, DIGESTS[pack], **options)
    job = job_on(folder, data, output=run, **options)
    assert job.identity == json.loads((run / "jaxllm.json").read_text())["recipe"]
    assert "SNOW" not in "".join(targets(job))
    corrected, kept = job.report[:2]
    assert "3 of its examples have other targets from now on" in corrected and "line 19" in corrected
    assert "2 of its examples keep their old ids" in kept
    assert [x.examples[0].ids.tolist() for x in job.samples()] == [ids for ids, _ in examples(job.data.rows)[:10]]


def test_what_that_release_did_not_read_stays_unread(plamo, folder, tmp_path):
    write_peft(folder, plamo, random_factors("model.layers.layers.0.mixer.o_proj", 32, 128))
    data, run = write_jsonl(tmp_path / "a.jsonl", {"text": "a"}), begun(tmp_path / "run", folder, "")
    job = job_on(folder, data, output=run, teacher=folder)
    assert not (job.origin.source.adapter or job.teacher.adapter)

    (folder / "added_tokens.json").write_text(json.dumps({"<a>": 277}))
    (tmp_path / "config.json").write_text(json.dumps(PLAMO | {"vocab_size": 277}))
    jobs = (job_on(tmp_path / "config.json", data, output=output, tokenizer=folder) for output in (run, None))
    assert [job.origin.description.spec.vocab_size for job in jobs] == [277, 278]


@pytest.mark.parametrize("stored", [{}, {"data_version": 2}])
def test_a_run_that_validated_on_its_training_data_goes_on_without_validation(plamo, tmp_path, stored):
    data = write_jsonl(tmp_path / "a.jsonl", {"text": "a"})
    job = job_on(plamo, data, validation_data=data, output=begun(tmp_path / "run", plamo, "", **stored))
    assert (len(job.data.rows), len(job.data.validation_rows)) == (1, 0)
    assert "goes on without validation" in job.report[0]


def test_a_later_way_to_read_data_is_refused(plamo, tmp_path):
    with refused("data version 4.*Upgrade"):
        job_on(plamo, tmp_path, output=begun(tmp_path / "run", plamo, "", data_version=4))


def test_a_run_of_data_version_2_keeps_its_tokens(tmp_path):
    """Its plain text has no BOS for Gemma 4, and its chats may hold markers and tools that the template drops."""
    model = write_chat_tokenizer(write_gemma(tmp_path / "model", vocab_size=320), "plain", "jsonl")
    edit_json(model / "tokenizer_config.json", add_bos_token=False)
    text = write_jsonl(tmp_path / "text.jsonl", {"text": "ab"}, {"prompt": "a", "completion": "b"})
    run = begun(tmp_path / "run", model, "", data_version=2)
    for output, count in ((run, 0), (None, 1)):
        job = job_on(model, text, output=output)
        assert [x.examples[0].ids[:-1].tolist().count(job.tokenizer.bos_id) for x in job.samples()] == [count] * 2
        assert job.identity["data_version"] == 2 + count
    for record, cause in (
        ({"messages": [user("a\nassistant: b"), assistant("c")]}, "marks a turn"),
        ({"messages": [user("a"), assistant("c")], "tools": TOOLS}, "drops tools"),
    ):
        chats = write_jsonl(tmp_path / f"{len(record)}.jsonl", record)
        assert job_on(model, chats, output=run, seq_length=64).samples()[0].examples
        with refused(cause):
            job_on(model, chats, seq_length=64)
    both = write_jsonl(tmp_path / "both.jsonl", {"messages": [user("a"), assistant("Well.", refusal="No.")]})
    for output in (run, None):
        job = job_on(model, both, output=output, seq_length=64)
        assert ("Well." in job.tokenizer.decode(job.samples()[0].examples[0].ids)) == (output is None)


def test_a_run_of_data_version_2_holds_out_single_examples_of_a_chat(folder, tmp_path):
    """The values are those of the release that wrote such runs."""
    (folder / "chat_template.jinja").write_text(TEMPLATES["qwen"])
    run = begun(tmp_path / "run", folder, "", data_version=2)
    data = job_for(folder, tmp_path, *numbered_chats(40), seq_length=160, validation_split=0.25, output=run).data
    assert data.digest == "669c0e3a0880de47debbe7797470d1da6cb9d88118fe0383375ca2d6a6e0ff80"
    assert data.rows.spans["start"][:4].tolist() == [2393, 7241, 1260, 4211]
    assert data.validation_rows.spans["start"][:4].tolist() == [2111, 7847, 2648, 847]


def test_a_template_that_writes_the_date_keeps_to_the_day_on_which_the_run_began(folder, tmp_path):
    (folder / "chat_template.jinja").write_text("{{ strftime_now('%d %b %Y') }}" + TEMPLATES["stable"])
    data = write_jsonl(tmp_path / "a.jsonl", {"messages": [user("a"), assistant("b")]})
    job = job_on(folder, data, output=begun(tmp_path / "run", folder, "", data_version=2, date="2020-02-29"))
    assert job.tokenizer.decode(job.samples()[0].examples[0].ids[1:]).startswith("29 Feb 2020")
    assert job.identity["date"] == "2020-02-29" != job_on(folder, data).identity["date"]
