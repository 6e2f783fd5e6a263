"""Each trained answer of a chat follows the ids that `chat` would send, and only what the model says is a target."""

import random
import re
from dataclasses import replace

import numpy as np
import pytest

from jaxllm import JaxLLMError, load_tokenizer
from jaxllm.text import answers
from jaxllm.training.data.reader import Reader, Rules
from tests.support import steering
from tests.support.chats import CALLS, GENERATION, TEMPLATES, assistant, call, result, user, write_chat_tokenizer
from tests.support.models import refused
from tests.support.tokenizers import KINDS, random_text

LOOP = [user("Q"), call({"city": "札幌"}), result("SNOW"), assistant("Cold."), user("More"), assistant("No.")]
CALL = '<|call>weather{"city": "札幌"}<call|>'


def reader_for(folder, template, kind="byte_level"):
    tokenizer = load_tokenizer(write_chat_tokenizer(folder, template, kind))
    return Reader(tokenizer, Rules(tokenizer.vocab_size, tokenizer.eos_id, limit=10**6))


def spans(reading):
    """The ids before each run of targets, and that run."""
    for ids, trained, _ in reading.examples:
        edges = np.flatnonzero(np.diff(trained, prepend=False, append=False))
        yield from ((ids[:start].tolist(), ids[start:end].tolist()) for start, end in edges.reshape(-1, 2))


def said(reader, messages, **more):
    reading = reader.read({"messages": messages, **more})
    return [b"".join(map(reader.tokenizer.token_bytes, ids)).decode() for _, ids in spans(reading)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("template", TEMPLATES)
def test_each_answer_follows_the_ids_that_chat_would_send(tmp_path, template, kind):
    reader, rng = reader_for(tmp_path, template, kind), random.Random(0)

    def text():
        return "b" + random_text(rng, rng.randrange(6)) + rng.choice(["c", "c", "c", "<turn|>c"])

    for turns in (1, 3, 15):  # the last is long enough to be rendered in one pass
        chat = []
        for _ in range(turns):
            loop = [call({"a": text()}), result(text())] if rng.random() < 0.3 else []
            chat += [user(text()), *loop, assistant(text())]
        numbers = [at for at, message in enumerate(chat) if message["role"] == "assistant"]
        reading = reader.read({"messages": chat})
        found = list(spans(reading))
        assert [before for before, _ in found] == [reader.tokenizer.encode_chat(chat[:at]) for at in numbers]
        for (before, own), at in zip(found, numbers, strict=True):
            reply = reader.tokenizer.decode(before + own)[len(reader.tokenizer.decode(before)) :]
            assert (chat[at]["content"] or "weather") in reply
            assert own[-1] in reading.stops or reply.endswith("\n### End")


@pytest.mark.parametrize(
    ("template", "expected", "examples", "stops"),
    [
        ("stable", [f"{CALL}<turn|>", "Cold.<turn|>", "No.<turn|>"], 1, {"<turn|>"}),
        ("gemma", [f"{CALL}<|result>", "Cold.<turn|>", "No.<turn|>"], 2, {"<turn|>", "<|result>"}),
        ("qwen", [f"<|thought><thought|>{x}<turn|>" for x in (CALL, "Cold.", "No.")], 3, {"<turn|>"}),
        ("open", [f"{CALL}<|turn>", "Cold.<|turn>", "No.<eos>"], 1, {"<|turn>", "<eos>"}),
        ("plain", [f"{CALL}<eos>", "Cold.<eos>", "No.<eos>"], 3, {"<eos>"}),
        ("marker", [f"{CALL}\n### End", "Cold.\n### End", "No.\n### End<eos>"], 1, {"\n### End", "<eos>"}),
    ],
)
def test_the_targets_and_the_stops_of_a_tool_loop(tmp_path, template, expected, examples, stops):
    reader = reader_for(tmp_path, template)
    reading = reader.read({"messages": LOOP})
    assert (said(reader, LOOP), len(reading.examples)) == (expected, examples)
    assert {x if isinstance(x, str) else reader.tokenizer.decode([x]) for x in reading.stops} == stops


@pytest.mark.parametrize("thought", [None, "So."])
def test_an_answer_has_its_channel_though_the_template_then_drops_the_thoughts_before_it(tmp_path, thought):
    tokenizer = load_tokenizer(steering.write_calling_plamo(tmp_path, "Harmony"))
    reader = Reader(tokenizer, Rules(tokenizer.vocab_size, tokenizer.eos_id, limit=10**6))
    chat = [user("Q"), call({}) | {"reasoning": "Hm."}, result("SNOW"), assistant("Cold.", reasoning=thought)]
    reading = reader.read({"messages": chat})
    assert [before for before, _ in spans(reading)] == [tokenizer.encode_chat(chat[:at]) for at in (1, 3)]
    opening = f"<|channel|>analysis<|message|>{thought}<|end|><|start|>assistant" if thought else ""
    assert said(reader, chat)[1] == f"{opening}<|channel|>final<|message|>Cold.<|return|>"
    assert {tokenizer.decode([id_]) for id_ in reading.stops} == {"<|call|>", "<|return|>"}


@pytest.mark.parametrize("turns", [2, 15])
def test_a_system_message_that_only_a_prompt_has_is_trained_as_chat_would_send_it(tmp_path, turns):
    """Mistral's templates put it into the last message, if that is the user's."""
    template = (
        "{% set has_system = messages[0].role == 'system' %}"
        "{% for m in messages[has_system:] %}{% if m.role == 'assistant' %}"
        + CALLS
        + "{{ ' ' ~ m.content if m.content }}<eos>"
        "{% else %}<|turn>{{ messages[0].content ~ '\n\n' if has_system and loop.last and m.role == 'user' }}"
        "{{ m.content }}<turn|>"
        "{% endif %}{% endfor %}"
    )
    reader = reader_for(tmp_path, template)
    chat = [{"role": "system", "content": "S"}, *[user("Q"), assistant("A")] * turns, *LOOP[:4]]
    reading = reader.read({"messages": chat[:-2]})
    prompts = [reader.tokenizer.encode_chat(chat[:at]) for at in range(2, len(chat) - 1, 2)]
    assert [before for before, _ in spans(reading)] == prompts
    assert said(reader, chat[:-2]) == [*[" A<eos>"] * turns, f"{CALL}<eos>"]
    after_result = reader.tokenizer.encode_chat(chat[:-1])
    assert "<|turn>S\n\nQ<turn|>" + CALL in reader.tokenizer.decode(after_result)
    assert [before for before, _ in spans(reader.read({"messages": chat}))] == [*prompts, after_result]

    earlier = Reader(reader.tokenizer, replace(reader.rules, strict_chats=False))  # of a run of data version 2
    reading = earlier.read({"messages": chat})
    prompts.append(reader.tokenizer.encode_chat(chat[1:-1]))
    assert [before for before, _ in spans(reading)] == prompts
    assert said(earlier, chat) == [*[" A<eos>"] * turns, f"{CALL}<eos>", " Cold.<eos>"]
    assert any("system message" in note for note in reading.notes)


def test_a_run_of_data_version_2_keeps_its_chats_as_they_were_given(tmp_path):
    tokenizer = load_tokenizer(steering.write_calling_plamo(tmp_path, "Harmony"))
    reader = Reader(tokenizer, Rules(tokenizer.vocab_size, tokenizer.eos_id, limit=10**6, strict_chats=False))
    chat = [user("Q"), call({}) | {"content": "Wait.", "reasoning": "Hm."}]
    assert said(reader, chat)[0].startswith("<|channel|>analysis<|message|>Hm.\n\nWait.<|end|>")
    reader.tokenizer.chat_template = steering.TEMPLATES["Hermes"]
    chat[1] = assistant("", tool_calls=[{"function": {"arguments": {}, "name": "f", "own": 1}}])
    assert '{"arguments": {}, "name": "f", "own": 1}' in said(reader, chat)[0]


def test_a_broken_call_may_be_context_and_is_never_trained(tmp_path):
    reader, chat = reader_for(tmp_path, "stable"), [user("Q"), call('{"city": '), result("Bad."), assistant("Oh.")]
    with refused(r'messages\[1\]: "arguments" is text, and not valid JSON'):
        reader.read({"messages": chat})
    chat[1]["weight"] = 0
    assert said(reader, chat) == ["Oh.<turn|>"]


@pytest.mark.parametrize("off", [{"weight": 0}, {"train": False}, {"loss": False}, {"masked": True}])
def test_an_answer_can_be_left_untrained(tmp_path, off):
    assert said(reader_for(tmp_path, "stable"), [user("a"), assistant("b", **off), *LOOP[-2:]]) == ["No.<turn|>"]


def test_thoughts_are_trained_where_the_template_keeps_them(tmp_path):
    chat = [user("a"), assistant("b", reasoning="Hm."), user("c"), assistant("d", thinking="So.")]
    expected = ["<|thought>Hm.<thought|>b<turn|>", "<|thought>So.<thought|>d<turn|>"]
    assert said(reader_for(tmp_path / "qwen", "qwen"), chat) == expected
    gemma, earlier = reader_for(tmp_path / "gemma", "gemma"), [user("a"), assistant("<|thought>Hm.<thought|>b")]
    assert said(gemma, [*earlier, *LOOP[-2:]]) == ["b<turn|>", "No.<turn|>"]
    assert answers.LOST_THOUGHT in gemma.read({"messages": [*earlier, *LOOP[-2:]]}).notes
    for last in (earlier, chat):
        with refused(r"drops the thought of messages\[\d\]"):
            gemma.read({"messages": last})


@pytest.mark.parametrize(
    ("turn", "message"),
    [
        ("{{ m.content }}", r'"tool_calls" of messages\[2\]'),
        ("{{ m.tool_calls }}{{ m.content if m.role != 'tool' }}", r'"content" of messages\[3\], whose role is tool'),
        ("{{ m.tool_calls or m.content }}", r'"content" of messages\[2\]'),
    ],
)
def test_a_template_that_drops_part_of_a_message_is_named(tmp_path, turn, message):
    reader = reader_for(tmp_path, "{% for m in messages %}" + turn + "<turn|>{% endfor %}" + GENERATION)
    chat = [{"role": "system", "content": "S"}, user("Q"), LOOP[1] | {"content": "Wait."}, *LOOP[2:4]]
    with refused(message):
        reader.read({"messages": chat})
    with refused(message):
        reader.tokenizer.encode_chat(chat)


@pytest.mark.parametrize(("opening", "closing"), [("<think>\n", "</think>"), ("<|channel>thought\n", "<channel|>")])
def test_an_answer_is_never_trained_inside_a_thought_that_the_prompt_opens(tmp_path, opening, closing):
    reader = reader_for(tmp_path, TEMPLATES["stable"] + "{{ " + repr(opening) + " if add_generation_prompt }}")
    assert said(reader, LOOP[-2:]) == [f"{closing}No.<turn|>"]
    assert said(reader, [user("a"), assistant(f"{opening}Hm.{closing}b")]) == [f"Hm.{closing}b<turn|>"]


def test_a_thought_after_a_prompt_that_closes_one_is_refused(tmp_path):
    reader = reader_for(tmp_path, TEMPLATES["qwen"] + "{{ '<|thought><thought|>' if add_generation_prompt }}")
    with refused("enable_thinking"):
        reader.read({"messages": [user("a"), assistant("b", reasoning="Hm.")]})


def test_an_answer_that_holds_its_stop_text_is_reported(tmp_path):
    (note,) = reader_for(tmp_path, "marker").read({"messages": [user("a"), assistant("b\n### End of it")]}).notes
    assert "cut short" in note


def test_a_template_may_need_null_beside_calls_or_write_its_own_system_text(tmp_path):
    fixed, turn = "Answer as well as you can.", "m.tool_calls[0].function | tojson if m.content is none else m.content"
    body = "{{ '" + fixed + "' if m.role == 'system' else (" + turn + ") }}<turn|>"
    reader = reader_for(tmp_path, "{% for m in messages %}" + body + "{% endfor %}")
    assert "札幌" in said(reader, [{"role": "system", "content": fixed}, *LOOP[:2]])[0]


def test_a_template_without_a_generation_prompt_is_reported(tmp_path):
    reader = reader_for(tmp_path, TEMPLATES["stable"].removesuffix(GENERATION))
    assert (said(reader, LOOP[-2:]), reader.read({"messages": LOOP}).notes) == (["No.<turn|>"], {answers.NO_PROMPT})


def test_a_long_chat_is_not_rendered_or_encoded_again_for_each_answer(tmp_path, monkeypatch):
    reader, encoded, rendered = reader_for(tmp_path, "stable", "jsonl"), [], []
    encode, template = reader.tokenizer.encode_rendered, reader.tokenizer.template(has_tools=False)
    render = template.render
    monkeypatch.setattr(reader.tokenizer, "encode_rendered", lambda text: encoded.append(len(text)) or encode(text))
    monkeypatch.setattr(template, "render", lambda x, *a, **k: rendered.append(len(x)) or render(x, *a, **k))
    reader.read({"messages": [user("abc " * 20), assistant("abc " * 20)] * 100})
    assert sum(encoded) < 15 * max(encoded)
    assert sum(rendered) < 15 * max(rendered)


def test_bounds_are_those_of_a_lazy_pattern():
    rng = random.Random(0)
    for _ in range(2000):
        text = "".join(rng.choices("ab", k=rng.randrange(9)))
        between = ["".join(rng.choices("ab", k=rng.randrange(3))) for _ in range(rng.randint(1, 4))]
        if match := re.fullmatch("(.*?)".join(between), text):
            assert answers.answer_bounds(text, between) == [at for span in match.regs[1:] for at in span]
        else:
            with pytest.raises(JaxLLMError, match="cannot be found"):
                answers.answer_bounds(text, between)
