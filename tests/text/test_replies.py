"""Thoughts and tool calls, out of a reply that is cut into pieces anywhere."""

import random
import sys
from itertools import pairwise

import pytest

from jaxllm import load_tokenizer
from jaxllm.text.chat_prompts import encode_for_reply
from jaxllm.text.harmony import BODY, NEXT, parser_for
from jaxllm.text.reply_form import ReplyForm
from jaxllm.text.reply_formats import FORMATS
from jaxllm.text.reply_parser import ReplyParser, joined
from tests.support import chats
from tests.support.chat_families import FAMILIES, write_family
from tests.support.models import refused
from tests.support.steering import TEMPLATES, TOOLS

Q = '<|"|>'
F = '{"name": "f", "arguments": {"a": "</tool_call>"}}'
BROKEN = '<tool_call>{"name": "f", "arguments": {</tool_call>'
MARKED = f"<tool_call>{F}</tool_call>"
CALL = ("f", {"a": "</tool_call>"})
THINK, ASIDE, FINAL = (f"<|channel|>{name}<|message|>" for name in ("analysis", "commentary", "final"))
TO_F = "<|channel|>commentary to=functions.f <|constrain|>json<|message|>"
PLAMO = FORMATS["PLaMo 3"]
TYPED = {
    "text": {"type": "string"},
    "count": {"$ref": "#/$defs/count"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "choice": {"enum": ["1", 2]},
    "on": {"type": "boolean"},
    "list": {"type": "array"},
}
TAGS = {"text": " 5\n", "count": "5", "maybe": "null", "choice": "1", "on": "True", "new": "[1]", "list": "[a"}
SCHEMAS = {"f": {}, "f g": {}, "g": {"properties": TYPED, "$defs": {"count": {"type": "integer"}}}}
# The format, the reply, and then its thought, its text and its calls.
CASES = [
    ("Hermes", " a < b <tool \n", "", " a < b <tool \n", []),
    ("Hermes", "\n<think>\nx\n\ny\n</think>\n\nz <think>", "x\n\ny", "z <think>", []),
    ("Hermes", "<think>\nNever closed.\n", "Never closed.", "Never closed.", []),
    ("Hermes", "</think>\n\na\n</think>b `</think>`", "", "a\nb `</think>`", []),
    ("Hermes", "```\n<think>\nb\n</think>", "", "```\n<think>\nb\n</think>", []),
    ("Hermes", "a\n<think>\nb\n</think>c<think>d", "bd", "a\nc\n\nd", []),
    ("Hermes", "<think>In <tool_call></tool_call>.</think>a", "In <tool_call></tool_call>.", "a", []),
    ("Hermes", f"<think>x\n{MARKED}\n{MARKED}", "x", "", [CALL] * 2),
    ("Hermes", f"<think>x {MARKED}</think>\n", "x", "", [CALL]),
    ("Hermes", f"<think>x {MARKED} y", f"x {MARKED} y", "", [CALL]),
    ("Hermes", f"<think>x {MARKED}? No.</think>a", f"x {MARKED}? No.", "a", []),
    ("Hermes", f"<think>x {MARKED}</think>{MARKED}", f"x {MARKED}", "", [CALL]),
    ("Hermes", f"<think>x {BROKEN}</think>a", f"x {BROKEN}", "a", []),
    (
        "Hermes",
        f"<think></think>So.\n<tool_call>\n{F}\n</tool_call>\n<tool_call>{F}</tool_call>\n",
        "",
        "So.",
        [CALL] * 2,
    ),
    ("Hermes", f"a <tool_call>{F}</tool_call> b\n", "", "a b", [CALL]),
    ("Hermes", f"a {BROKEN} b\n<tool_call>{F}", "", f"a {BROKEN} b", [CALL]),
    (
        "Hermes",
        '<tool_call>{"name": "f", "args": {}}</tool_call>',
        "",
        '<tool_call>{"name": "f", "args": {}}</tool_call>',
        [],
    ),
    ("Gemma 4", "<|channel>thought\nx\n<channel|>y", "x", "y", []),
    ("Gemma 4", f"<|channel>\nx<channel|>a<channel|>{Q}b<|channel>thought y<channel|>c", "xy", "abc", []),
    ("Gemma 4", "thought\nx<channel|>y", "x", "y", []),
    ("Qwen3-Coder", "a\n<function=h> b", "", "a\n<function=h> b", []),
    ("Gemma 4", "<|channel>thought\nx<|tool_call>call:f{}<tool_call|>", "x", "", [("f", {})]),
    ("PLaMo 3", PLAMO.thought[0] + "x" + PLAMO.thought[1] + "a<|plamo:end_b", "x", "ab", []),
    ("PLaMo 3", PLAMO.thought[0] + "x" + PLAMO.written("f", "{}") + "a", "x", "a", [("f", {})]),
    ("DeepSeek V3", "a" + FORMATS["DeepSeek V3"].written("f g", '{"a": "```"}'), "", "a", [("f g", {"a": "```"})]),
    (
        "Qwen3-Coder",
        FORMATS["Qwen3-Coder"].written("g", "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in TAGS.items())),
        "",
        "",
        [("g", {"text": " 5\n", "count": 5, "maybe": None, "choice": "1", "on": True, "new": [1], "list": "[a"})],
    ),
    ("Llama 3.1", '{"name": "f", "parameters": {}}; {"name":"g","parameters":{}}', "", "", [("f", {}), ("g", {})]),
    (
        "Gemma 4",
        f'<|tool_call>call:f{{a b:{Q}"x",y:None\n\\{Q},c:[1.5,None,{{{Q}d{Q}:true}}], e : "}},g:"}}<tool_call|>',
        "",
        "",
        [("f", {"a b": '"x",y:None\n\\', "c": [1.5, None, {"d": True}], "e": "},g:"})],
    ),
    ("Gemma 4", "<|tool_call>call:f{}<tool_call|><|tool_call>call:g{", "", "call:g{", [("f", {})]),
    ("Llama 3.1", ' {"name": "f", "parameters": {"a": 1}}\n', "", "", [("f", {"a": 1})]),
    ("Llama 3.1", 'So.<|python_tag|>{"type": "function", "name": "g", "parameters": {}}', "", "So.", [("g", {})]),
    ("Llama 3.1", '{"name": "Bob", "parameters": {}}', "", '{"name": "Bob", "parameters": {}}', []),
    ("Llama 3.1", "<|python_tag|>print(1)", "", "print(1)", []),
    ("Llama 3.1", '{"name": "f", "parameters": {"a": NaN}}', "", '{"name": "f", "parameters": {"a": NaN}}', []),
    ("Llama 3.1", '{"name": "f", "parameters": {"a": 1e999}}', "", "", [("f", {"a": sys.float_info.max})]),
    ("Llama 3.1", "{{ a", "", "{{ a", []),
    ("Mistral", f'[TOOL_CALLS] [{F}, {{"name": "g", "arguments": {{}}, "id": "a"}}]', "", "", [CALL, ("g", {})]),
    ("Mistral", f"So. [TOOL_CALLS][{F}]\n\nThere.", "", "So.\n\nThere.", [CALL]),
    ("Mistral", f"[TOOL_CALLS][{F}, 1]", "", ", 1]", [CALL]),
    ("Mistral", "[TOOL_CALLS][]", "", "[]", []),
    ("Mistral", F, "", F, []),
    ("Harmony", f"{THINK}x{NEXT}{FINAL} y <|end|> z\n", "x", " y \n\n z\n", []),
    ("Harmony", f"<|channel|>analysis So.{NEXT}{FINAL}a", "So.", "a", []),
    ("Harmony", f"{THINK}x{FINAL}a{BODY}b", "x", "ab", []),
    ("Harmony", f"{THINK}x", "x", "x", []),
    ("Harmony", f"{THINK}x{NEXT}{THINK}y{NEXT}{ASIDE}a{NEXT}{FINAL}b<|end|>", "x\n\ny", "a\n\nb", []),
    ("Harmony", f'{THINK}x{NEXT}{ASIDE}So.{NEXT}{TO_F}{{"a": "<|end|>"}}', "x", "So.", [("f", {"a": "<|end|>"})]),
    ("Harmony", " to=functions.f g<|channel|>commentary json<|message|>{}<|call|>", "", "", [("f g", {})]),
    ("Harmony", "<|channel|>analysis to=functions.g code<|message|>{}", "", "", [("g", {})]),
    ("Harmony", "<|channel|>commentary to=f json<|message|>{}<|end|>", "", "", [("f", {})]),
    (
        "Harmony",
        f"<|channel|>analysis to=python<|message|>1{NEXT}<|channel|>final to=user<|message|>{{}}",
        "1",
        "{}",
        [],
    ),
    ("Harmony", f"{THINK}x<|end|>\n{FINAL}y<|end|><|start|>user<|message|>z", "x", "y", []),
    ("Harmony", f"{THINK}x<|end|><|start|>assis", "x", "", []),
    ("Harmony", f"{TO_F}{{}}{NEXT}{TO_F}[1]{NEXT}{FINAL}a", "", "[1]\n\na", [("f", {})]),
    ("Harmony", f"{THINK}x{NEXT}<|channel|>commentary to=functions.we", "x", "", []),
    ("Harmony", "<|channel|>final No body follows.", "", "No body follows.", []),
    ("Harmony", "to be, with no header", "", "to be, with no header", []),
]


@pytest.mark.parametrize(("format_", "reply", "thought", "text", "calls"), CASES)
def test_a_reply_is_split_alike_however_it_is_cut(format_, reply, thought, text, calls):
    special = [x for x in FAMILIES[format_].special.split() if any(x in own for own in FORMATS[format_].markers)]
    form = ReplyForm(format_ if FORMATS[format_].thought else None, format_, special, tools=SCHEMAS)
    rng = random.Random(0)
    for count in (0, 1, 2, 5, 9, len(reply)):
        cuts = [0, *sorted(rng.sample(range(len(reply)), min(count, len(reply)))), len(reply)]
        parser = parser_for(form, 0)
        pieces = [parser.push(reply[start:end]) for start, end in pairwise(cuts)]
        whole = joined([*pieces, parser.push("", last=True)])
        assert (whole.reasoning, whole.text) == (thought, text)
        assert [tuple(call["function"].values()) for call in whole.tool_calls] == calls
        assert len({call["id"] for call in whole.tool_calls}) == len(calls)


def test_text_and_calls_come_as_soon_as_they_are_certain():
    parser = ReplyParser(ReplyForm("Hermes", "Hermes", starts_in_thought=True, tools={"f": None}, one_call=True), 0)
    assert parser.push("a b </").reasoning == "a b"
    assert parser.push("think>c <").text == "c"
    assert parser.push(f"tool_call>{F}</tool_call>").tool_calls and parser.is_done


def test_of_a_list_of_calls_only_the_first_counts_without_parallel_calls():
    parser = ReplyParser(ReplyForm(None, "Mistral", tools={"f": None}, one_call=True), 0)
    assert len(parser.push(f"[TOOL_CALLS][{F}, {F}]", last=True).tool_calls) == 1


def form_of(tmp_path, template, **fields):
    tokenizer = load_tokenizer(chats.write_chat_tokenizer(tmp_path, template))
    ids, form = encode_for_reply(tokenizer, [chats.user("a")], **fields)
    return tokenizer.decode(ids), form


@pytest.mark.parametrize("format_", FORMATS)
def test_the_template_decides_the_format(tmp_path, format_):
    _, form = encode_for_reply(load_tokenizer(write_family(tmp_path, format_)), [chats.user("a")], tools=TOOLS)
    assert (form.call_format, form.thought) == (format_, FORMATS[format_].thought)
    assert form.turn_end_tokens[0] == FAMILIES[format_].closer


def test_mistrals_template_takes_a_parsed_call_back(tmp_path):
    tokenizer = load_tokenizer(chats.write_chat_tokenizer(tmp_path, TEMPLATES["Mistral"]))
    _, form = encode_for_reply(tokenizer, [chats.user("a")], tools=[{"name": "f"}])
    (call,) = ReplyParser(form, 0).push(f"[TOOL_CALLS][{F}]", last=True).tool_calls
    ids = tokenizer.encode_chat([chats.user("a"), {"role": "assistant", "tool_calls": [call]}], tools=TOOLS)
    assert f'"id": "{call["id"]}"' in tokenizer.decode(ids)


def test_a_tool_needs_no_description_though_its_template_does(tmp_path):
    text, _ = form_of(tmp_path, TEMPLATES["Harmony"], tools=[{"function": {"name": "now"}}, {"name": "then"}])
    assert "now;then;" in text


def test_a_prompt_can_open_a_thought_and_none_hides_the_tools(tmp_path):
    fields = {"tools": TOOLS, "tool_choice": "none", "chat_template_kwargs": {"opening": "<think>\n"}}
    text, form = form_of(tmp_path, TEMPLATES["Hermes"], **fields)
    assert (form.starts_in_thought, form.calls, "weather" in text) == (True, None, False)


@pytest.mark.parametrize(
    ("template", "fields", "cause"),
    [
        ("stable", {}, "no known format"),
        (TEMPLATES["Hermes"].replace("c.function | tojson", "c.function.name"), {}, "no known format"),
        (TEMPLATES["Hermes"], {"tool_choice": "wether"}, "one of the tools"),
        (TEMPLATES["Hermes"], {"tool_choice": "required", "tools": None}, "there are no tools"),
        (TEMPLATES["Hermes"], {"tools": TOOLS * 2}, "Two tools are named"),
        (TEMPLATES["Hermes"], {"tools": [{"type": "web_search"}]}, r"tools\[0\] must be like"),
        (TEMPLATES["Harmony"] + "{{ builtin_tools }}", {"chat_template_kwargs": {"builtin_tools": ["a"]}}, "builtin"),
    ],
    ids=range(7),
)
def test_tools_that_cannot_work_are_refused(tmp_path, template, fields, cause):
    with refused(cause):
        form_of(tmp_path, template, **{"tools": TOOLS, **fields})
