"""Any valid history reaches the model whole and in order, whatever its template can hold."""

import itertools
import json
import random
import re
from typing import Literal

import pydantic
import pytest

from jaxllm import load_tokenizer
from jaxllm.media.parts import in_order
from jaxllm.text.chat_prompts import encode_for_reply
from jaxllm.text.chats import read_chat
from jaxllm.text.reply_formats import FORMATS
from jaxllm.text.tool_rounds import message_order
from jaxllm.training.data.reader import Reader, Rules
from tests.support.chat_families import FAMILIES, WITHOUT_TOOLS, write_family
from tests.support.chats import assistant, user, write_chat_tokenizer
from tests.support.models import refused

NAMES = ("lock", "read", "send")
TOOLS = [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in NAMES]
KWARGS = {"translate": {"target_lang": "ja"}}


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    return {x: load_tokenizer(write_family(tmp_path_factory.mktemp("family"), x)) for x in FAMILIES | WITHOUT_TOOLS}


def system(content):
    return {"role": "system", "content": content}


def call(id_, name, arguments):
    return {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}


def result(id_, content):
    return {"role": "tool", "tool_call_id": id_, "content": content}


def prompt_of(tokenizer, messages, **options):
    return tokenizer.decode(tokenizer.encode_chat(messages, **options))


def random_history(rng, has_tools):
    """Also gives its words in their right order, the leading system's words, and each result's call."""
    messages, words, answered, numbers = [], [], {}, itertools.count()

    def word():
        return f"w{next(numbers)}w"

    def said():
        words.append(word())
        return words[-1]

    leading = [word() for _ in range(rng.choice([0, 0, 1, 2]))]
    messages += map(system, leading)
    for at in range(rng.randint(1, 7)):
        kind = rng.choice(["user", "user", "assistant", *["system"] * bool(at), *["calls", "calls"] * has_tools])
        thought = {"reasoning_content": "Hm."} if rng.random() < 0.4 else {}
        if kind != "calls":
            messages.append({"role": kind, "content": said()} | (thought if kind == "assistant" else {}))
            continue
        content = said() if rng.random() < 0.5 else None
        pattern = rng.choice(["call_{}", "abcdefgh{}", "toolu_01A09q90qw90lq917835lq9{}"])
        calls = [call(pattern.format(n), rng.choice(NAMES), {"a": word()}) for n in range(rng.randint(1, 3))]
        results = {x["id"]: result(x["id"], word()) for x in calls if rng.random() < 0.9}
        for own in calls:
            if own["id"] in results:
                answered[results[own["id"]]["content"]] = own["function"]
        words.append([(x["function"]["arguments"]["a"], results.get(x["id"], {}).get("content")) for x in calls])
        as_text = [call(x["id"], x["function"]["name"], json.dumps(x["function"]["arguments"])) for x in calls]
        messages += [assistant(content, tool_calls=as_text, **thought), *rng.sample([*results.values()], len(results))]
    return messages, words, leading, answered


@pytest.mark.parametrize("family", FAMILIES | WITHOUT_TOOLS)
def test_nothing_of_a_history_is_lost_or_reordered(tokenizers, family):
    rng, has_tools = random.Random(0), family in FAMILIES
    closer = (FAMILIES | WITHOUT_TOOLS)[family].closer
    for _ in range(60):
        messages, words, leading, answered = random_history(rng, has_tools)
        text = prompt_of(tokenizers[family], messages, tools=TOOLS * has_tools, chat_template_kwargs=KWARGS.get(family))
        shown = re.findall(r"w\d+w", text)
        assert sorted(shown) == sorted(re.findall(r"w\d+w", json.dumps(messages))), text
        assert [x for x in shown if x in leading] == leading
        rest = [x for x in shown if x not in leading]
        for expected in words:
            if isinstance(expected, str):
                assert rest.pop(0) == expected, text
                continue
            together = [x for side in zip(*expected, strict=True) for x in side if x]
            in_turn = [x for pair in expected for x in pair if x]
            assert [rest.pop(0) for _ in together] in (together, in_turn), text
        for word, function in answered.items() if family in ("Gemma 4", "Harmony") else ():
            assert re.findall("|".join(NAMES), text[: text.index(word)])[-1] == function["name"], text
        assert not text.rstrip().endswith(closer), text
        assert text.count('"lock"' if has_tools and family != "Gemma 4" else "lock:") <= 1 + str(messages).count("lock")


@pytest.mark.parametrize("family", FAMILIES | WITHOUT_TOOLS)
def test_every_answer_of_a_history_is_trained_after_the_prompt_that_chat_sends(tokenizers, family):
    rng, tokenizer, has_tools = random.Random(1), tokenizers[family], family in FAMILIES
    reader = Reader(tokenizer, Rules(tokenizer.vocab_size, tokenizer.eos_id, limit=10**6))
    options = {"tools": TOOLS * has_tools, "chat_template_kwargs": KWARGS.get(family)}
    for _ in range(15):
        drawn = [rng.choice([user, system])("Q"), *random_history(rng, has_tools)[0], user("Q"), assistant("wEndw")]
        messages = [{key: x for key, x in each.items() if key != "reasoning_content"} for each in drawn]
        examples = reader.read({"messages": messages, **options}).examples
        trained = "".join(tokenizer.decode(x.ids[x.trained]) for x in examples)
        answers = json.dumps([x for x in messages if x["role"] == "assistant"])
        assert re.findall(r"w\d+w", trained) == re.findall(r"w\d+w", answers)
        prompt = tokenizer.encode_chat(messages[:-1], **options)
        assert examples[-1].ids[: len(prompt)].tolist() == prompt
        assert "wEndw" in tokenizer.decode(examples[-1].ids[len(prompt) :])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_missing_result_shifts_no_other_and_an_orphan_gets_no_name(tokenizers, family):
    calls = [call("a", "lock", {}), call("b", "read", {})]
    chat = [user("Q"), assistant(None, tool_calls=calls), result("b", "ONE"), user("R"), result("gone", "TWO")]
    text = prompt_of(tokenizers[family], chat, tools=TOOLS)
    assert text.index("No result.") < text.index("ONE") < text.index("TWO")
    assert "read" not in text[text.index("ONE") :].partition("[TOOLS]")[0]


def test_results_are_paired_by_id_then_by_name_and_then_by_place():
    calls = [call("a", "lock", {}), call("b", "read", {}), call("c", "send", {})]
    results = [result(None, "2") | {"name": "read"}, result(None, "3"), user("Quick."), result("a", "1")]
    assert message_order([assistant("", tool_calls=calls), results[3], *results[:3]]) == [0, 1, 2, 3, 4]
    assert message_order([assistant("", tool_calls=calls[:2]), results[0], *results[2:]]) == [0, 3, 1, 2]
    alike = [call("a", "lock", {}), call("a", "read", {})]
    named = [result("a", "") | {"name": name} for name in ("read", "lock")]
    assert message_order([assistant("", tool_calls=alike), *named]) == [0, 2, 1]
    with refused(r"messages\[1\] answers the call 'd', and no call has that id"):
        message_order([assistant("", tool_calls=calls), result("d", "")])


def test_a_result_is_not_given_to_a_call_that_it_contradicts_or_moved_before_an_answer(tokenizers):
    def prompt(*messages):
        return prompt_of(tokenizers["Gemma 4"], [user("Q"), *messages], tools=TOOLS)

    first, second = (assistant("", tool_calls=[call(id_, name, {})]) for id_, name in (("a", "lock"), (None, "read")))
    assert "user\nsend returned this:\nONE" in prompt(first, result("b", "ONE") | {"name": "send"})
    assert 'response:read<|"|>TWO' in prompt(first, result("a", "ONE"), second, result("a", "TWO"))
    late = prompt(first, user("Well?"), assistant("Waiting."), result("a", "ONE"))
    assert late.index("Waiting.") < late.index("lock returned this:\nONE")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_chat_may_lack_the_user_or_use_other_names_for_its_roles(tokenizers, family):
    def prompt(*messages):
        return prompt_of(tokenizers[family], messages, tools=TOOLS)

    blank, silent = (assistant(x, reasoning="Hm.", tool_calls=[call("a", "lock", {})]) for x in ("\n\n", None))
    assert (
        "RULES" in prompt(system("RULES"), blank, result("a", "R")) == prompt(system("RULES"), silent, result("a", "R"))
    )
    assert "ANSWER" in prompt(
        {"role": "developer", "content": "S"}, user("Q"), assistant("ANSWER", role="model"), user("R")
    )
    assert prompt(user("Q"), silent, result("a", "R") | {"role": "Tool "}) == prompt(
        user("Q"), silent, result("a", "R")
    )
    assert not prompt(system("RULES")).endswith("RULES")


def test_text_finds_its_own_call_though_the_template_opens_only_the_first(tmp_path):
    tokenizer = load_tokenizer(write_family(tmp_path, "DeepSeek V3"))
    opening = FORMATS["DeepSeek V3"].opening
    tokenizer.chat_template = tokenizer.chat_template.replace(opening, "{{ '" + opening + "' if loop.index < 3 }}")
    rounds = [[assistant(text, tool_calls=[call("a", "lock", {})]), result("a", "R")] for text in ("ONE", "TWO")]
    text = prompt_of(tokenizer, [user("Q"), *rounds[0], *rounds[1]])
    assert f"</think>ONE{opening}" in text and f"R<｜tool▁output▁end｜>TWO{opening}<｜tool▁call▁begin｜>" in text


@pytest.mark.parametrize("family", ["Hermes", "Gemma 4", "DeepSeek V3.1", "PLaMo 3"])
def test_a_prompt_can_end_inside_a_thought(tokenizers, family):
    opener, closer = FORMATS[family].thought
    ids, form = encode_for_reply(tokenizers[family], [user("Q"), assistant(opener + "So")], continue_final_message=True)
    text = tokenizers[family].decode(ids)
    assert text.endswith(opener + "So") and text.count(opener) == 1 and closer not in text and form.starts_in_thought


def test_an_effort_becomes_the_nearest_that_the_template_takes(tmp_path):
    checking = "{{ raise_exception('No.') if reasoning_effort and reasoning_effort not in ['low', 'max'] }}"
    source = checking + "{{ messages[0].content }}{{ reasoning_effort }}{{ '<think>' if add_generation_prompt }}"
    tokenizer = load_tokenizer(write_chat_tokenizer(tmp_path, source))
    for effort, shown in (("none", "low<think></think>"), ("medium", "low<think>"), ("xhigh", "max<think>")):
        assert prompt_of(tokenizer, [user("Q")], chat_template_kwargs={"reasoning_effort": effort}) == "Q" + shown


def test_pictures_move_with_their_results():
    picture = [{"type": "image"}]
    chat = [
        user(picture),
        assistant("", tool_calls=[call(x, "read", {}) for x in "ab"]),
        *(result(x, picture) for x in "ba"),
    ]
    order = message_order(read_chat(chat, pictures=True).messages)
    assert in_order({"image": [*"qba"], "video": []}, chat, order) == {"image": [*"qab"], "video": []}


@pytest.mark.parametrize(
    ("family", "written"),
    [
        ("Gemma 4", "<|turn>assistant\n<|channel>thought\nHm.<channel|>Wait.<|tool_call>call:lock{}"),
        ("Llama 3.1", 'assistant\nWait.<|python_tag|>{"name": "lock"'),
        ("Mistral", "[/INST]Wait.[TOOL_CALLS]["),
        ("DeepSeek V3", "</think>Wait.<｜tool▁calls▁begin｜>"),
        ("Harmony", "Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant to="),
    ],
)
def test_text_beside_a_call_stands_where_the_model_wrote_it(tokenizers, family, written):
    def chat(text):
        return [user("Q"), assistant(text, reasoning="Hm.", tool_calls=[call("a", "lock", {})]), result("a", "R")]

    tokenizer = tokenizers[family]
    assert written in prompt_of(tokenizer, chat("Wait."), tools=TOOLS)
    honest, forged = (tokenizer.encode_chat(chat(x), tools=TOOLS) for x in ("a", FAMILIES[family].special))
    assert [x for x in forged if x in tokenizer.special_ids] == [x for x in honest if x in tokenizer.special_ids]


@pytest.mark.parametrize("family", FAMILIES)
def test_what_a_client_left_in_a_history_can_be_sent_back(tokenizers, family):
    def chat(arguments, content="R", **more):
        own = call("a", "lock", arguments)
        own["function"] = {"parsed_arguments": None, **dict(reversed(own["function"].items())), **more}
        return [user("Q"), {"role": "assistant", "tool_calls": [own | {"index": 0}]}, result("a", content)]

    def prompt(*arguments, **more):
        return prompt_of(tokenizers[family], chat(*arguments, **more), tools=TOOLS)

    assert prompt('{"a": "b"}') == prompt({"a": "b"}, parsed_arguments={"a": "b"}) == prompt(json.dumps('{"a": "b"}'))
    assert prompt("") == prompt("null") == prompt(None) == prompt({})
    assert all("Buy mi" in prompt(broken) for broken in ('{"a": "Buy mi', '["Buy mi"]', "Buy mi"))
    assert prompt({}, None) == prompt({}, "")
    parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "refusal", "refusal": "No."}]
    assert "No." in prompt_of(
        tokenizers[family], [user("Q"), {"role": "assistant"}, user("R"), assistant(parts), user("S")]
    )


@pytest.mark.parametrize("family", ["Harmony", "Llama 3.1"])
def test_a_result_is_encoded_once_unless_reading_it_would_change_it(tokenizers, family):
    def ids(content):
        return tokenizers[family].encode_chat(
            [user("Q"), assistant("", tool_calls=[call("a", "f", {})]), result("a", content)]
        )

    assert ids('{"a": [1.50, "é"]}') == ids({"a": [1.5, "é"]})
    for text in ('{"a": 1, "a": 2}', "[0.12345678901234567890123]", "[1, 2"):
        assert json.dumps(text) in tokenizers[family].decode(ids(text))
    escaped = json.dumps([FAMILIES[family].special]).replace("<", "\\u003c")
    special = tokenizers[family].special_ids
    assert [x for x in ids(escaped) if x in special] == [x for x in ids("a") if x in special]


class Address(pydantic.BaseModel):
    street: str
    inside: "Address | None" = None


class Locker(pydantic.BaseModel):
    locker: int


class Parcel(pydantic.BaseModel):
    to: Address | None
    via: list[Locker]
    either: Address | Locker
    by_name: dict[str, Locker]
    days: Literal[17, 30] = 17
    speed: Literal["overnight"] | None = None


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("key", Parcel.model_fields)
def test_every_field_and_choice_of_a_tool_is_shown(tokenizers, family, key):
    schema = Parcel.model_json_schema()
    schema |= {"properties": {key: schema["properties"][key]}, "required": []}
    words = {"to": ["street", "inside"], "either": ["street", "locker"], "days": ["30"], "speed": ["overnight"]}
    for tool in ({"function": {"name": "send", "parameters": schema}}, {"name": "send", "input_schema": schema}):
        text = prompt_of(tokenizers[family], [user("Q")], tools=[tool])
        assert all(word in text for word in words.get(key, ["locker"])), text


def test_a_schema_gets_a_note_only_if_the_template_cannot_show_it(tokenizers):
    def shown(**schema):
        tool = {"function": {"name": "f", "parameters": {"type": "object", **schema}}}
        return prompt_of(tokenizers["Gemma 4"], [user("Q")], tools=[tool])

    definitions = {"$defs": {"a": {"properties": {"b": {"const": "c"}}}}}
    assert "f:x:object?(b:string['c']())<turn|>" in shown(
        properties={"x": {"anyOf": [{"$ref": "#/$defs/a"}, {"type": "null"}]}}, **definitions
    )
    assert 'f:Schema of x: {"enum": [1, 2], "type": "integer"}x:integer' in shown(properties={"x": {"enum": [1, 2]}})
    assert '"items": {"type": "integer"}' in shown(
        properties={"x": {"anyOf": [{"type": "string"}, {"items": {"type": "integer"}}]}}
    )
    assert "(b:" in shown(
        properties={"x": {"$ref": "#a"}}, definitions={"z": {"$anchor": "a", "properties": {"b": {}}}}
    )
    doubling = {str(n): {"properties": {key: {"$ref": f"#/$defs/{n + 1}"} for key in "ab"}} for n in range(30)}
    with refused("over 65,536 parts"):
        shown(properties={"x": {"$ref": "#/$defs/0"}}, **{"$defs": doubling | {"30": {}}})


def test_the_tools_are_shown_once_though_the_user_repeats_a_message(tokenizers):
    assert prompt_of(tokenizers["Mistral"], [user("Go"), assistant("A"), user("Go")], tools=TOOLS).count("[TOOLS]") == 1


def test_a_template_that_only_asks_for_a_format_gets_earlier_calls_in_it(tmp_path):
    source = "{{ tools }} <tool_call></tool_call>{% for m in messages %}<|turn>{{ m.role }} {{ m.content }}{% endfor %}"
    chat = [user("Q"), assistant("So.", tool_calls=[call("a", "lock", {"b": 1})]), result("a", "R")]
    text = prompt_of(load_tokenizer(write_chat_tokenizer(tmp_path, source)), chat, tools=TOOLS)
    assert 'So.\n<tool_call>\n{"name": "lock", "arguments": {"b": 1}}\n</tool_call>' in text


def test_calls_for_which_a_template_has_no_place_are_refused_by_name(tokenizers):
    with refused(r'drops the "tool_calls" of messages\[1\]'):
        tokenizers["Gemma 3"].encode_chat([user("Q"), assistant("", tool_calls=[call("a", "f", {})]), result("a", "R")])


@pytest.mark.parametrize("family", FAMILIES | WITHOUT_TOOLS)
def test_a_prompt_can_end_with_the_words_of_its_last_message(tokenizers, family):
    chat = [system("RULES"), user("Q"), assistant("Dear Ms ")]
    ids, form = encode_for_reply(
        tokenizers[family], chat, continue_final_message=True, chat_template_kwargs=KWARGS.get(family)
    )
    text = tokenizers[family].decode(ids)
    assert text.endswith("Dear Ms ") and text.count("RULES") == 1 and form.continues
    with refused("cannot both be true"):
        encode_for_reply(tokenizers[family], chat, continue_final_message=True, add_generation_prompt=True)


@pytest.mark.parametrize(
    ("family", "switch"), [("Hermes", "enable_thinking"), ("Gemma 4", "enable_thinking"), ("DeepSeek V3.1", "thinking")]
)
def test_an_effort_sets_the_templates_own_switch(tokenizers, family, switch):
    def ids(**kwargs):
        return tokenizers[family].encode_chat([user("Q")], chat_template_kwargs=kwargs)

    off, on = ids(**{switch: False}), ids(**{switch: True})
    assert off != on == ids(reasoning_effort="low") == ids(enable_thinking=True)
    assert off == ids(reasoning_effort="none") == ids(reasoning_effort="high", enable_thinking=False)


def test_a_translation_is_trained_with_the_token_that_ends_it(tokenizers):
    tokenizer = tokenizers["translate"]
    reader = Reader(tokenizer, Rules(tokenizer.vocab_size, tokenizer.eos_id, limit=10**6))
    for language in ("ja", "fr"):
        kwargs = {"target_lang": language}
        ((ids, trained, _),) = reader.read(
            {"messages": [user("Hi"), assistant("やあ")], "chat_template_kwargs": kwargs}
        ).examples
        assert ids[~trained].tolist() == tokenizer.encode_chat([user("Hi")], chat_template_kwargs=kwargs)
        assert tokenizer.decode(ids[trained]) == "やあ<|plamo:tag|>"
    with refused("target_lang is required"):
        tokenizer.encode_chat([user("Hi")])
