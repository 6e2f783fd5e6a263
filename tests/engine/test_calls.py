"""Where a chat's reply ends, and what holds a call to its format once the model has opened one."""

import re

import jsonschema
import numpy as np
import pytest

from jaxllm import load_tokenizer
from jaxllm.engine.groups import SequenceGroup
from jaxllm.engine.sequence import Scored
from jaxllm.requests.request import SharedSeed
from jaxllm.text.reply_formats import FORMATS
from tests.support.chat_families import FAMILIES, VOCABULARY, family_builder, write_family
from tests.support.chats import assistant, user
from tests.support.checkpoints import edit_json
from tests.support.models import load, refused

SCHEMAS = {
    "lock": {"properties": {"door": {"enum": [1, 2]}, "key": {"type": "string", "maxLength": 3}}, "required": ["door"]},
    "lock_all": {"properties": {"floors": {"type": "array", "items": {"type": "boolean"}}}},
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": own}} for name, own in SCHEMAS.items()]
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}
THINK, FINAL = (f"<|channel|>{name}<|message|>" for name in ("analysis", "final"))


class Forbidden(Exception):
    pass


@pytest.fixture(scope="module")
def builders(tmp_path_factory):
    return {name: family_builder(tmp_path_factory.mktemp("family"), name) for name in FAMILIES}


def recite(builder, *pieces, chat=None, messages=None, **options):
    """The sequence after a model has written the text, and then its stop id. A piece in a list is spelled in bytes."""
    prompt = builder.encode_chat(messages or [user("Q")], **chat or {})
    sequence = SequenceGroup(builder.prepare(prompt, {"max_new_tokens": 999, **options}, SharedSeed(0)), builder).first
    tokenizer, ids = builder.tokenizer, []
    for piece in pieces:
        is_text = isinstance(piece, str)
        ids += tokenizer.codec.encode(piece) if is_text else tokenizer.codec.encode_parts(piece)
    for at, id_ in enumerate([*ids, tokenizer.eos_id]):
        mask = np.full(VOCABULARY // 8, 255, np.uint8)
        if sequence.processor and not sequence.done:
            sequence.processor.restrict(mask, len(sequence.reply))
        if not np.unpackbits(mask, bitorder="little")[id_]:
            raise Forbidden(tokenizer.decode(ids[: at + 1]))
        sequence.accept(Scored(id_, 0.0, {}))
    return sequence


def reply_to(*arguments, **options):
    reply = recite(*arguments, **options).completion()
    calls = [tuple(call["function"].values()) for call in reply.tool_calls]
    return reply.reasoning, reply.text, calls, reply.finish_reason


def written(format_, name, **arguments):
    if FORMATS[format_].syntax == "tags":
        text = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    elif FORMATS[format_].syntax == "quoted":
        text = "{" + ",".join(f"{key}:{value!r}" for key, value in arguments.items()).replace("'", '<|"|>') + "}"
    else:
        text = repr(arguments).replace("'", '"')
    return FORMATS[format_].written(name, text)


@pytest.mark.parametrize("format_", FORMATS)
def test_a_random_models_opened_calls_parse_or_run_out_of_tokens(tmp_path, format_):
    folder = write_family(tmp_path, format_)
    opening = FORMATS[format_].opening + (" to=" if format_ == "Harmony" else "")
    ids = load_tokenizer(folder).encode(opening, add_special_tokens=False)
    # Each of the opening's tokens is made likely after those before it.
    biases = [[ids[: at + 1], 30.0 if at else 3.0] for at in range(len(ids))]
    closing = load_tokenizer(folder).encode("\n</parameter>", add_special_tokens=False)
    biases += [[closing[: at + 1], 30.0] for at in range(1, len(closing))] * (format_ == "Qwen3-Coder")
    edit_json(folder / "generation_config.json", sequence_bias=biases)
    lm = load(folder, max_length=2048, max_batch_size=8)
    replies = lm.chat([user("Q")], tools=TOOLS, n=16, seed=0, max_new_tokens=160)
    for reply in replies:
        text = lm.tokenizer.decode(reply.token_ids)
        assert not any(marker in reply.text for marker in FAMILIES[format_].special.split()), text
        is_mentioned = opening in (reply.reasoning or "") or re.search(f"[ `'\"]{re.escape(opening)}", reply.text)
        if not is_mentioned:
            assert reply.tool_calls or reply.finish_reason == "length" or opening not in text, text
            assert opening not in reply.text, text
        for call in reply.tool_calls:
            name, arguments = call["function"].values()
            jsonschema.validate(arguments, SCHEMAS[name] | {"additionalProperties": False})
    assert sum(bool(reply.tool_calls) for reply in replies) >= 4


def test_drafts_and_beams_keep_to_a_call_too(tmp_path):
    folder = write_family(tmp_path, "Hermes")
    options = {"tools": TOOLS, "max_new_tokens": 200}
    sampled = {"n": 12, "seed": 0, "temperature": 2, **options}
    lm = load(folder, max_length=1024, max_batch_size=4)
    replies = lm.chat([user("Q")], **sampled)
    assert any(reply.tool_calls for reply in replies)
    drafted = load(folder, max_length=1024, max_batch_size=4, draft=folder)
    assert drafted.chat([user("Q")], **sampled) == replies
    assert drafted._engine.statistics.accepted_guesses > 100
    bias = {lm.tokenizer.codec.token_id("<tool_call>"): 20, **dict.fromkeys(lm.tokenizer.encode("}", False), 10)}
    assert lm.chat([user("Q")], num_beams=2, logit_bias=bias, parallel_tool_calls=False, **options).tool_calls


@pytest.mark.parametrize("format_", FORMATS)
def test_a_call_must_fit_a_declared_tool_and_may_order_its_keys_as_it_likes(builders, format_):
    chat = {"tools": TOOLS}
    for arguments in ({"key": "abc", "door": 2}, {"door": 1}):
        reply = reply_to(builders[format_], written(format_, "lock", **arguments), chat=chat)
        assert reply == (None, "", [("lock", arguments)], "tool_calls")
    for name, arguments in (("open", {}), ("lock", {}), ("lock", {"door": 3}), ("lock", {"door": 1, "dor": 1})):
        with pytest.raises(Forbidden):
            recite(builders[format_], written(format_, name, **arguments), chat=chat)


@pytest.mark.parametrize("format_", FORMATS)
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_schema_that_cannot_be_enforced_still_gets_its_syntax_unless_it_is_strict(builders, format_, choice):
    unsound = {"a": {"$ref": "#/$defs/missing"}, "b": {"type": "float", "not": {"const": 1}}}
    for properties in (unsound, {"b": unsound["b"], "a": {"type": "string", "pattern": "(?=x)", "format": "isbn"}}):
        tool = {"name": "f", "parameters": {"type": "object", "properties": properties}}
        chat = {"tools": [tool], "tool_choice": choice}
        assert reply_to(builders[format_], written(format_, "f", a="x", b=2), chat=chat)[2] == [
            ("f", {"a": "x", "b": 2})
        ]
        with pytest.raises(Forbidden):
            recite(builders[format_], written(format_, "g"), chat=chat)
        with refused("The schema of the tool f cannot be enforced"):
            recite(builders[format_], chat=chat | {"tools": [tool | {"strict": True}]})


ZOD = {"properties": {"from": {"type": "string"}, "to": {"$ref": "#/properties/from"}, "next": {"$ref": "#"}}}
MANY = {"properties": {f"k{n}": {"type": "integer"} for n in range(70)}}


@pytest.mark.parametrize("format_", ["Hermes", "Gemma 4", "Qwen3-Coder"])
@pytest.mark.parametrize(
    ("schema", "arguments"),
    [
        ({}, {"$gt": 3, "src/a.py": "x", "first name": 1}),
        ({"properties": {"$filter": {"type": "string"}, "first name": {}}}, {"first name": 1, "$filter": "x"}),
        (ZOD | {"$id": "urn:a"}, {"to": "b", "from": "a"}),
        ({"$ref": "#/$defs/a", "$defs": {"a": SCHEMAS["lock"]}}, {"key": "a", "door": 1}),
        ({"anyOf": list(SCHEMAS.values())}, {"key": "a", "door": 1}),
        (MANY, {"k69": 1, "k0": 2}),
        ({"properties": {"a": {"enum": 5}, "b": {"type": {"a": 1}}}}, {"a": 1, "b": 2}),
    ],
    ids=range(7),
)
def test_odd_keys_and_schemas_do_not_bend_a_call(builders, format_, schema, arguments):
    chat = {"tools": [{"name": "f", "parameters": schema}]}
    assert reply_to(builders[format_], written(format_, "f", **arguments), chat=chat)[2] == [("f", arguments)]


def test_any_json_string_and_a_null_that_is_meant_can_be_written(builders):
    properties = {
        "a": {"type": "string"},
        "b": {"enum": ["x"], "nullable": True},
        "c": {"type": "string", "default": None},
    }
    chat = {"tools": [{"name": "f", "parameters": {"properties": properties, "default": None}}]}
    call = FORMATS["Hermes"].written("f", r'{"a": "\u00e9\/\ud83c\udf63", "b": null}')
    assert reply_to(builders["Hermes"], call, chat=chat)[2] == [("f", {"a": "é/🍣", "b": None})]
    assert reply_to(builders["Qwen3-Coder"], written("Qwen3-Coder", "f", c=None), chat=chat)[2] == [("f", {"c": None})]
    for arguments in ("null", r'{"a": "\ud83c"}'):
        with pytest.raises(Forbidden):
            recite(builders["Hermes"], FORMATS["Hermes"].written("f", arguments), chat=chat)


def test_bare_text_is_a_string_unless_it_surely_fits_another_case(builders):
    cases = [{"type": "string"}, {"type": "integer", "minimum": 10}, {"type": "array", "items": {"type": "integer"}}]
    chat = {"tools": [{"name": "f", "strict": True, "parameters": {"properties": {"a": {"anyOf": cases}}}}]}
    for text, value in (("5", "5"), ("15", 15), ('["x"]', '["x"]'), ("[1]", [1])):
        assert reply_to(builders["Qwen3-Coder"], written("Qwen3-Coder", "f", a=text), chat=chat)[2] == [
            ("f", {"a": value})
        ]
    with pytest.raises(Forbidden, match=r"</function$"):
        recite(builders["Qwen3-Coder"], written("Qwen3-Coder", "f", a="x").replace("</parameter>\n", ""), chat=chat)


def test_one_tool_that_cannot_be_enforced_loosens_no_other(builders):
    unmet = {"name": "f", "parameters": {"properties": {"a": {"type": "string", "enum": [1]}}}}
    with pytest.raises(Forbidden):
        recite(builders["Hermes"], written("Hermes", "lock", dor=9), chat={"tools": [*TOOLS, unmet]})


@pytest.mark.parametrize("format_", ["Qwen3-Coder", "DeepSeek V3.1"])
def test_a_call_that_lacks_its_opening_is_constrained_all_the_same(builders, format_):
    call, other = (
        "So.\n" + written(format_, x, door=1).removeprefix(FORMATS[format_].opening) for x in ("lock", "open")
    )
    assert reply_to(builders[format_], call, chat={"tools": TOOLS})[1:3] == ("So.", [("lock", {"door": 1})])
    with pytest.raises(Forbidden):
        recite(builders[format_], other, chat={"tools": TOOLS})


@pytest.mark.parametrize("format_", ["PLaMo 3", "Gemma 4", "Hermes", "DeepSeek V3.1"])
@pytest.mark.parametrize("choice", ["auto", "required", "lock"])
def test_a_call_is_not_lost_in_an_unclosed_thought(builders, format_, choice):
    chat = {"tools": TOOLS, "tool_choice": choice} | (THINKING if format_ != "PLaMo 3" else {})
    opener = "" if format_ == "DeepSeek V3.1" else FORMATS[format_].thought[0]  # its prompt has that
    reply = reply_to(builders[format_], f"{opener}\nHm.\n" + written(format_, "lock", door=1), chat=chat)
    assert reply == ("Hm.", "", [("lock", {"door": 1})], "tool_calls")


def test_harmony_with_tools_may_end_after_a_message(builders):
    for ending in ("<|end|>", "<|end|><|start|>user<|message|>More"):
        for stop in ([], ["<|start|>user"], ["<|end|><|start|>user"]):
            said = f"{THINK}Hm.<|end|><|start|>assistant{FINAL}Hi{ending}"
            assert reply_to(builders["Harmony"], said, chat={"tools": TOOLS}, stop=stop) == ("Hm.", "Hi", [], "stop")


def test_no_part_of_plamos_markers_is_left_by_a_cut_or_a_stop_string(builders):
    plamo = FORMATS["PLaMo 3"]
    said = "Hm.".join(plamo.thought) + "Hi" + written("PLaMo 3", "lock", door=1)
    for limit in range(1, 40):
        reasoning, text, *_ = reply_to(builders["PLaMo 3"], said, chat={"tools": TOOLS}, max_new_tokens=limit)
        assert "Hm.".startswith(reasoning or "") and "Hi".startswith(text)
    reply = reply_to(builders["PLaMo 3"], said, chat={"tools": TOOLS}, stop=plamo.closing)
    assert reply == ("Hm.", "Hi", [("lock", {"door": 1})], "tool_calls")


def test_no_call_is_opened_if_the_choice_is_none(builders):
    with pytest.raises(Forbidden):
        recite(builders["Gemma 4"], written("Gemma 4", "lock", door=1), chat={"tools": TOOLS, "tool_choice": "none"})


def test_only_the_allowed_tools_may_be_called(builders):
    allowed = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "lock_all"}}]}
    chat = {"tools": TOOLS, "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}
    assert reply_to(builders["Hermes"], written("Hermes", "lock_all"), chat=chat)[2] == [("lock_all", {})]
    with pytest.raises(Forbidden):
        recite(builders["Hermes"], written("Hermes", "lock", door=1), chat=chat)


def test_llama_may_answer_in_json_and_qwen_may_think_of_its_markers(builders):
    chat = {"tools": TOOLS}
    for answer in ('{"answer": 4}', '{"name": "Alice", "age": 3}'):
        assert reply_to(builders["Llama 3.1"], answer, chat=chat) == (None, answer, [], "stop")
    assert reply_to(builders["Llama 3.1"], '{"age": 3}', chat=chat, json_schema={"type": "object"})[1] == '{"age": 3}'
    call = '{"name": "lock_all", "parameters": {}}'
    assert len(reply_to(builders["Llama 3.1"], f"{call}\n{call}\n", chat=chat)[2]) == 2
    with pytest.raises(Forbidden):
        recite(builders["Llama 3.1"], '{\n  "name": "open"', chat=chat)
    assert reply_to(builders["Hermes"], "Use `<tool_call>` tags.", chat=chat)[1] == "Use `<tool_call>` tags."
    thought = "Use <tool_call> tags."
    assert reply_to(builders["Hermes"], f"<think>{thought}</think>a", chat=chat) == (thought, "a", [], "stop")
    with pytest.raises(Forbidden):
        recite(builders["Hermes"], "<think>" + written("Hermes", "open"), chat=chat)


@pytest.mark.parametrize("format_", ["PLaMo 3", "Gemma 4", "Mistral"])
def test_a_special_token_that_the_model_only_quotes_makes_no_call(builders, format_):
    quoted = "It says " + written(format_, "lock", door=1)
    assert reply_to(builders[format_], [quoted], chat={"tools": TOOLS}) == (None, quoted, [], "stop")


@pytest.mark.parametrize("format_", FORMATS)
def test_a_call_that_is_cut_short_leaves_no_marker(builders, format_):
    call = written(format_, "lock", door=1, key="abc")
    count = len(builders[format_].tokenizer.codec.encode(call.partition("abc")[0]))
    assert reply_to(builders[format_], call, chat={"tools": TOOLS}, max_new_tokens=count) == (None, "", [], "length")


@pytest.mark.parametrize("format_", FORMATS)
def test_a_reply_ends_where_the_template_ends_its_turn(builders, format_):
    said = FINAL * (format_ == "Harmony") + "Paris."
    sequence = recite(builders[format_], said + FAMILIES[format_].closer + "More")
    assert (sequence.completion().text, sequence.finish_reason) == ("Paris.", "stop")
    assert len(recite(builders[format_], said + FAMILIES[format_].closer + "M", ignore_eos=True).reply) > len(
        sequence.reply
    )


def test_a_reply_ends_where_the_next_turn_opens_or_at_a_plain_marker(tmp_path):
    builder = family_builder(tmp_path, "Hermes")
    assert reply_to(builder, "Paris.<|im_start|>user")[1] == "Paris."
    builder.tokenizer.chat_template = "{% for m in messages %}{{ m.content }}\n### End\n{% endfor %}"
    assert reply_to(builder, "Paris.\n### End\nMore")[1] == "Paris."
    builder.tokenizer.chat_template = "{% for m in messages %}{{ m.content }}{{ ending }}{% endfor %}"
    recite(builder, chat={"chat_template_kwargs": {"ending": "ris"}})
    assert reply_to(builder, "Paris.")[1] == "Paris."  # whatever an earlier client sent


@pytest.mark.parametrize("format_", ["PLaMo 3", "Gemma 4", "Hermes", "Harmony"])
def test_stop_strings_and_constraints_leave_the_thought_alone(builders, format_):
    opener, closer = FORMATS[format_].thought
    thought = opener + "x STOP y" + closer + FINAL * (format_ == "Harmony")
    chat = THINKING if format_ == "Gemma 4" else {}  # the others think unless they are told not to
    sequence = recite(builders[format_], thought + "a STOP b", chat=chat, stop=["STOP", "analysis", "final"])
    assert (sequence.completion().reasoning, sequence.completion().text) == ("x STOP y", "a ")
    assert len("x STOP y") <= sequence.reasoning_tokens <= len(sequence.reply) - len("a STOP")
    reply = reply_to(builders[format_], thought + '"<think>"', chat=chat, json_schema={"type": "string"})
    assert reply == ("x STOP y", '"<think>"', [], "stop")
    call = written(format_, "lock", door=1, key="END")
    for choice in ("auto", "required"):
        with_tools = chat | {"tools": TOOLS, "tool_choice": choice}
        reply = reply_to(builders[format_], thought.removesuffix(FINAL) + call, chat=with_tools, stop="END")
        assert reply == ("x STOP y", "", [("lock", {"door": 1, "key": "END"})], "tool_calls")
    marker = "<|end|>" if format_ == "Harmony" else closer
    assert reply_to(builders[format_], thought + "a", chat=chat, stop=marker) == ("x STOP y", "", [], "stop")


def test_a_model_that_is_told_not_to_think_cannot_put_off_its_json(builders):
    for format_, chat in (("Gemma 4", {}), ("Hermes", {"chat_template_kwargs": {"reasoning_effort": "none"}})):
        with pytest.raises(Forbidden):
            recite(builders[format_], FORMATS[format_].thought[0], chat=chat, json_schema={"type": "string"})


def test_a_thought_that_is_never_closed_is_the_answer_too_unless_it_was_cut_short(builders):
    assert reply_to(builders["DeepSeek V3.1"], "Four.", chat=THINKING) == ("Four.", "Four.", [], "stop")
    assert reply_to(builders["DeepSeek V3.1"], "Four.", chat=THINKING, max_new_tokens=4) == ("Four", "", [], "length")


@pytest.mark.parametrize("format_", FORMATS)
def test_a_reply_goes_on_from_the_last_message(builders, format_):
    messages, chat = [user("Q"), assistant("Dear")], {"continue_final_message": True, "tools": TOOLS}
    assert reply_to(builders[format_], " Ms", messages=messages, chat=chat) == (None, " Ms", [], "stop")
    assert reply_to(builders[format_], "12", messages=messages, chat=chat, regex="[0-9]+")[1] == "12"
    begun = [user("Q"), assistant('{"a":')]
    assert reply_to(builders[format_], "1}", messages=begun, chat=chat, json_schema={"type": "object"})[1] == "1}"


def test_special_tokens_are_skipped_where_the_chat_or_the_request_says_so(builders):
    assert reply_to(builders["Gemma 4"], "a<|think|>b")[1] == "ab"
    assert reply_to(builders["Gemma 4"], "a<|think|>b", skip_special_tokens=False)[1] == "a<|think|>b"
    assert reply_to(builders["Gemma 4"], "a<|think|>b", stop="<|think|>")[1] == "a"
    assert reply_to(builders["Mistral"], "a[/INST]b")[1] == "a[/INST]b"
    assert reply_to(builders["Mistral"], "a[/INST]b", skip_special_tokens=True)[1] == "ab"
