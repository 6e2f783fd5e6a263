"""Random walks through grammars, without a model."""

import itertools
import json
import random

import jsonschema
import numpy as np
import psutil
import pytest

import jaxllm
from jaxllm.helper_process import Cancelled, cancelled_when
from jaxllm.requests import grammar
from jaxllm.requests.grammar import Constraints
from jaxllm.requests.options import SamplingOptions
from jaxllm.text.chat_prompts import encode_for_reply
from jaxllm.text.harmony import parser_for
from jaxllm.text.reply_form import ReplyForm, with_tools
from jaxllm.text.reply_formats import FORMATS
from jaxllm.text.reply_parser import joined
from jaxllm.text.reply_reader import ReplyReader
from tests.support.chat_families import write_family
from tests.support.chats import user
from tests.support.models import refused
from tests.support.steering import PLACE, SCHEMAS, write_calling_plamo
from tests.support.tokenizers import KINDS, TAG, write_kind

ARGUMENTS = {
    "type": "object",
    "properties": {
        "note": {"type": "string", "description": "Any text."},
        "a b": {"anyOf": [{"type": "null"}, {"enum": ["", "é"]}]},
        "at": {"type": "array", "items": PLACE},
        "short": {"type": ["string", "null"], "minLength": 2, "maxLength": 3, "example": "ab"},
        "kind": {"const": "x\x7f"},
        "any": {},
        "zip": {"type": "string", "pattern": "^[0-9]{3}$"},
    },
    "required": ["at"],
    "additionalProperties": False,
}
CHAIN = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(2500)} | {"2500": {}}


def walk(tokenizer, constraint, rng, ending=""):
    """It favours the tokens that close things, and a longer `ending`, so that it ends."""
    closing = {id_ for id_ in range(tokenizer.vocab_size) if tokenizer.token_bytes(id_) in (b'"', b"]", b"}")}
    closing |= tokenizer.marker_ids
    ids = []
    while not constraint.is_complete and not (constraint.may_end and rng.random() < 0.3):
        if ending and rng.random() < 0.1 and (after := constraint.after(ending)):
            constraint = after
            ids += tokenizer.encode(ending, add_special_tokens=False)
            continue
        allowed = np.flatnonzero(np.unpackbits(constraint.mask, bitorder="little")).tolist()
        ids.append(rng.choice((rng.random() < 0.3 and sorted(closing.intersection(allowed))) or allowed))
        constraint.advance(ids[-1])
    return ids


def start(tokenizer, **options):
    return Constraints(tokenizer).start(ReplyForm(), SamplingOptions().updated(options))


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return jaxllm.load_tokenizer(write_calling_plamo(tmp_path_factory.mktemp("calling"), "Hermes"))


@pytest.mark.parametrize("kind", KINDS)
def test_every_walk_fits_its_schema_and_has_no_special_token(tmp_path, kind):
    tokenizer, rng = jaxllm.load_tokenizer(write_kind(tmp_path, kind)), random.Random(0)
    for schema in (*SCHEMAS, {"const": f"ab {TAG}\uee00 野家"}, {"type": "object", "required": ["a"]}):
        first = start(tokenizer, json_schema=schema)
        for _ in range(20):
            ids = walk(tokenizer, first.fork(), rng)
            jsonschema.validate(json.loads(b"".join(map(tokenizer.token_bytes, ids)).decode()), schema)
            assert tokenizer.special_ids.isdisjoint(ids)


@pytest.mark.parametrize("format_", FORMATS)
@pytest.mark.parametrize("must_call", [True, False])
def test_every_call_that_a_grammar_allows_is_parsed_and_fits(tmp_path, format_, must_call):
    tokenizer = jaxllm.load_tokenizer(write_family(tmp_path, format_))
    schemas = {"find": ARGUMENTS, "find_all": SCHEMAS[1], "now": {"type": "object", "additionalProperties": False}}
    schemas["map"] = {"properties": {"a": {"type": "boolean"}}, "additionalProperties": {"type": "integer"}}
    tools = [{"name": name, "parameters": schema, "strict": True} for name, schema in schemas.items()]
    _, form = encode_for_reply(tokenizer, [user("a")], tools=tools, tool_choice="required" if must_call else "auto")
    first, rng, called = Constraints(tokenizer).start(form, SamplingOptions()), random.Random(0), set()
    opening = "" if must_call else " to=" if form.is_harmony else FORMATS[format_].opening
    first = first.after(opening)  # a walk would seldom choose to call
    ending = "\n</parameter>" * (format_ == "Qwen3-Coder")
    for _ in range(50):
        reader = ReplyReader(tokenizer, [1], form)
        ids = tokenizer.encode(opening, add_special_tokens=False) + walk(tokenizer, first.fork(), rng, ending)
        reply = joined([*map(reader.push, ids), reader.push(None, last=True)])
        assert reply.tool_calls and not reply.text, tokenizer.decode(ids)
        for call in reply.tool_calls:
            jsonschema.validate(call["function"]["arguments"], schemas[call["function"]["name"]])
            called.add(call["function"]["name"])
    assert called == set(schemas)


def test_keywords_that_restrict_nothing_are_not_refused(tokenizer):
    idle = {"propertyNames": {"type": "string"}, "uniqueItems": False, "unevaluatedProperties": True, "then": False}
    idle |= {"dependentRequired": {}, "maxContains": 1, "format": "password"}
    assert replies(tokenizer, {"anyOf": [{"not": {}}, {"const": "a", **idle}]}, 3) == ["a"] * 3


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"json_schema": {"properties": {"a": {"uniqueItems": True}}}}, "uniqueItems"),
        ({"json_schema": {"not": {}, "x-guidance": {"lenient": True}}}, "x-guidance"),
        ({"json_schema": {"properties": {"enum": {"enum": [2**53 + 1]}}}}, '"enum" has 9007199254740993'),
        ({"json_schema": {"$ref": "#/$defs/0", "$defs": CHAIN}}, "2501 targets"),
        ({"regex": "a\\"}, "lone backslash"),
        ({"regex": "a" * 600 + "("}, "unclosed group"),
        ({"json_schema": {"oneOf": [{"type": "string"}, {"maxLength": 3}]}}, "oneOf"),
        ({"json_schema": {"type": "string", "format": "isbn"}}, "format: isbn"),
        ({"json_schema": {"type": "string", "pattern": "(?=a)"}}, '"pattern".*look-around'),
        ({"json_schema": {"$ref": "#/$defs/missing"}}, r'"\$ref"'),
        ({"json_schema": {"type": "object", "minProperties": 2}}, "minProperties"),
        ({"json_schema": {"anyOf": [{"$ref": "#"}]}}, "cannot be met"),
        ({"json_schema": {"const": {1}}}, "not JSON"),
        ({"regex": r"(a)\1"}, "backreferences"),
        ({"regex": "()"}, "allows no text"),
        ({"regex": "[xy](a{1000}){1000}"}, "counts ask for over 16,384"),
        ({"json_schema": {"pattern": "^a{150000}$"}}, "counts ask for over"),
        ({"json_schema": {"name": "string", "age": "integer"}}, "would allow anything"),
        ({"json_schema": {"name": "a", "schema": "{}"}}, "would allow anything"),
        ({"json_schema": {"id": "integer", "title": "string"}}, "would allow anything"),
        ({"json_schema": {"default": {"type": "string"}}}, "would allow anything"),
        ({"json_schema": {"$defs": {"a": {"$ref": "#/$defs/b"}, "b": PLACE}}}, "would allow anything"),
        ({"json_schema": {"properties": {"a": {"b": "string"}}}}, "a part of it would allow anything"),
        ({"json_schema": {"properties": {"a": {"name": "x", "schema": {"minimum": 3}}}}}, "holds a schema"),
        ({"json_schema": {"id": {"type": "integer"}, "title": {"type": "string"}}}, "holds a schema"),
        ({"json_schema": {"type": "object", "description": {"type": "string"}}}, "holds a schema"),
        ({"json_schema": {"oneOf": [{"minimum": 3}, {"maxLength": 2}]}}, "oneOf"),
        ({"json_schema": {"text": {"type": "string"}}}, "holds a schema"),
        ({"json_schema": {"type": "object", "name": "a", "schema": PLACE}}, "holds a schema"),
        ({"json_schema": {"type": "object", "propertes": {}}}, 'Write "properties"'),
        ({"json_schema": {"items": {"type": "string", "max_length": 3}}}, 'Write "maxLength"'),
        ({"json_schema": {"dependencies": {"a": ["b"]}}}, "dependencies"),
        ({"json_schema": {"oneOf": [{"const": 1}, {"const": 1.0}]}}, "oneOf"),
        ({"json_schema": {"oneOf": [{"const": 1}, {"type": "integer"}]}}, "oneOf"),
        ({"json_schema": {"type": "number", "oneOf": [{"maximum": 1}, {"minimum": 1}]}}, "oneOf"),
        ({"json_schema": {"oneOf": [{"type": "object", "properties": {"k": {"const": n}}} for n in (1, 2)]}}, "oneOf"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_enforced_is_refused_in_one_line(tokenizer, options, cause):
    with refused(cause) as refusal:
        start(tokenizer, **options)
    assert "\n" not in str(refusal.value)


def replies(tokenizer, schema, count=40):
    first, rng = start(tokenizer, json_schema=schema), random.Random(0)
    return [json.loads(tokenizer.decode(walk(tokenizer, first.fork(), rng))) for _ in range(count)]


def test_a_schema_is_enforced_in_any_wrapper_and_under_any_draft(tokenizer):
    bare = {"const": "yes"}
    named = {"name": "answer", "strict": True, "schema": bare}
    outer = {"type": "json_schema", "json_schema": named}
    for schema in (
        *(named, outer, {"schema": bare}, {"json_schema": named}, {"response_format": outer}),
        {"text": {"format": {"type": "json_schema", **named}}},
        {"type": "function", "function": {"name": "f", "parameters": bare}},
        {"$schema": "http://json-schema.org/draft-04/schema#", **bare},
        {"x-shape": {"type": "number"}, "nullable": False, "enumNames": ["Yes"], **bare},
    ):
        assert replies(tokenizer, schema, 1) == ["yes"]
    assert replies(tokenizer, {"properties": {}, "additionalProperties": False}, 5) == [{}] * 5
    for tool in (
        {"strict": True, "function": {"name": "f", "parameters": PLACE}},
        {"name": "f", "strict": True, "input_schema": PLACE},
    ):
        assert with_tools([tool], None, None).tools["f"]["properties"] == PLACE["properties"]


@pytest.mark.parametrize(
    ("draft", "root", "name", "reference"),
    [
        (7, {}, {"$id": "#yes"}, {"$ref": "#yes"}),
        (4, {}, {"id": "#yes"}, {"$ref": "#yes"}),
        (4, {"id": "urn:a#"}, {}, {"$ref": "urn:a#/definitions/a"}),
        (6, {}, {"$id": "urn:b"}, {"$ref": "urn:b"}),
        (7, {"$id": "urn:a"}, {"$id": "#/definitions/a"}, {"$id": "urn:c", "$ref": "#/definitions/a"}),
    ],
)
def test_an_older_drafts_names_are_found(tokenizer, draft, root, name, reference):
    schema = {"$schema": f"http://json-schema.org/draft-0{draft}/schema#", **root, "allOf": [reference]}
    assert replies(tokenizer, schema | {"definitions": {"a": {**name, "const": "yes"}}}, 1) == ["yes"]


def test_keywords_without_a_type_ask_for_their_own(tokenizer):
    digit = {"minimum": 1, "maximum": 1, "multipleOf": 1}
    closed = {"properties": {"a": digit}, "additionalProperties": False}
    for schema, expected in (
        ({"items": digit, "minItems": 2, "maxItems": 2}, ["[1, 1]"]),
        ({"$ref": "#/$defs/a", "$defs": {"a": {"maxLength": 0}}}, ['""']),
        ({"anyOf": [{"maxLength": 0}, {"maxItems": 0}]}, ['""', "[]"]),
        ({"allOf": [closed, {"required": ["a"]}]}, ['{"a": 1}']),
        ({"type": ["string", "null"], "allOf": [{"maxLength": 0}]}, ['""', "null"]),
        ({"maxItems": 0, "items": {"description": "Any.", "nullable": True}}, ["[]"]),
    ):
        assert {json.dumps(x).replace(".0", "") for x in replies(tokenizer, schema, 20)} == set(expected)


def tagged(tag):
    return {"type": "object", "properties": {"k": {"const": tag}}, "required": ["k"], "additionalProperties": False}


@pytest.mark.parametrize(
    "schema",
    [
        {"oneOf": [{"const": 1, "title": "low"}, {"const": 2.5}, {"enum": [True, None]}, {"const": [1]}]},
        {
            "type": "integer",
            "oneOf": [{"minimum": 0, "exclusiveMaximum": 3}, {"minimum": 3, "maximum": 5}, {"const": 9}],
        },
        {"oneOf": [{"$ref": "#/$defs/a"}, {"$ref": "#/$defs/b"}], "$defs": {"a": tagged("a"), "b": tagged("b")}},
        {"type": "array", "items": {"oneOf": [tagged(1), tagged(2)]}, "minItems": 1, "maxItems": 1},
    ],
    ids=["constants", "ranges", "references", "nested"],
)
def test_a_one_of_whose_cases_are_disjoint_allows_each(tokenizer, schema):
    found = replies(tokenizer, schema)
    for reply in found:
        jsonschema.validate(reply, schema)
    assert len(set(map(json.dumps, found))) >= len(schema.get("items", schema)["oneOf"])


@pytest.mark.parametrize(
    ("limit", "schema"),
    [
        ({"COMPILE_SECONDS": 0.1}, {"patternProperties": {f"^k{n}x": {} for n in range(1000)}}),
        ({"COMPILE_SECONDS": 0.1}, {"allOf": [{"pattern": f"a.{{{n}}}b"} for n in range(40)]}),
        (
            {"COMPILE_BYTES": 2**24},
            {"properties": {str(n): {"const": [0] * 50} for n in range(50)}, "anyOf": [{}] * 5000},
        ),
    ],
    ids=["patternProperties", "patterns", "copies"],
)
def test_compiling_that_runs_away_is_stopped_and_the_next_grammar_compiles(tokenizer, monkeypatch, limit, schema):
    with monkeypatch.context() as patch, refused(r"too complex to compile within (0.1 s|16 MiB)"):
        patch.setattr(grammar, *limit.popitem())
        start(tokenizer, json_schema=schema)
    assert replies(tokenizer, {"const": 1}, 1) == [1]


def test_a_cancelled_grammar_leaves_no_process_at_work(tokenizer):
    compiling, polls = [], itertools.count()

    def has_begun():
        if not next(polls):  # an earlier job's process may still be ending
            return False
        helpers = [x for x in psutil.Process().children() if "grammar_program" in str(x.as_dict(["cmdline"]))]
        compiling.extend(x for helper in helpers for x in helper.children())
        return bool(compiling)

    with pytest.raises(Cancelled), cancelled_when(has_begun):
        start(tokenizer, json_schema={"allOf": [{"pattern": f"a.{{{n}}}b"} for n in range(40)]})
    _, left = psutil.wait_procs(compiling, timeout=0.5)
    assert all(x.status() == psutil.STATUS_ZOMBIE for x in left)
    assert replies(tokenizer, {"const": 1}, 1) == [1]


def test_a_tool_cannot_make_a_grammar_many_times_its_size(tokenizer):
    properties = {str(n): {"$ref": "#/$defs/a", "minimum": 0} for n in range(60)}
    schema = {"type": "object", "properties": properties, "$defs": {"a": {"type": "integer", "title": "a" * 50_000}}}
    with refused("grammar of over 2,097,152 characters"):
        Constraints(tokenizer).start(ReplyForm(None, "Gemma 4", tools={"f": schema}, strict=["f"]), SamplingOptions())
    assert Constraints(tokenizer).start(ReplyForm(None, "Gemma 4", tools={"f": schema}), SamplingOptions())


def test_the_cache_keeps_the_latest_grammars_that_fit(tokenizer, monkeypatch):
    compiler, compiled = Constraints(tokenizer), []

    def compile_(text, states):
        compiled.append(text)
        return first, grammar.CACHE_BYTES // (1 if "large" in text else 2)

    first, size = compiler._compile("start: /a{16000}/", 50_000)
    assert size > 2**22
    monkeypatch.setattr(compiler, "_compile", compile_)
    for regex, count in (("a", 1), ("b", 2), ("a", 2), ("c", 3), ("a", 3), ("b", 4), ("large", 5), ("b", 6)):
        compiler.start(ReplyForm(), SamplingOptions(regex=regex))
        assert len(compiled) == count


def test_gemma_may_write_ordinary_arguments_in_its_own_syntax(tokenizer):
    schema = {"$defs": {"all": ARGUMENTS}, "type": "object", "properties": {"in": {"$ref": "#/$defs/all"}}}
    first = Constraints(tokenizer).start(ReplyForm(None, "Gemma 4", tools={"f": schema, "g": {}}), SamplingOptions())
    for call in ("f{in:{any:[1,{a:''}],at:[{floor:1,県:'東京都'}],kind:'x\x7f',short:'ab'}}", "g{a:'b',c:true}"):
        assert first.after("<|tool_call>call:" + call.replace("'", '<|"|>') + "<tool_call|>").is_complete


def test_in_harmony_only_the_final_message_must_fit_the_schema(tmp_path):
    tokenizer, rng = jaxllm.load_tokenizer(write_calling_plamo(tmp_path, "Harmony")), random.Random(0)
    form = ReplyForm("Harmony", may_think=True, is_verbatim=True)
    first = Constraints(tokenizer).start(form, SamplingOptions().updated({"json_schema": PLACE}))
    texts = [tokenizer.decode(walk(tokenizer, first.fork(), rng)) for _ in range(20)]
    replies = [parser_for(form, 0).push(text, last=True) for text in texts]
    for reply in replies:
        jsonschema.validate(json.loads(reply.text), PLACE)
    assert {bool(reply.reasoning) for reply in replies} == {True, False}
