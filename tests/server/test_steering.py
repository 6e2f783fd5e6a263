"""Structured output and tools through the official client, and the same request by every other route."""

import json
from typing import Literal

import openai
import pydantic
import pytest

import jaxllm
from tests.support.checkpoints import FIRST_BYTE_ID
from tests.support.jobs import write_jsonl
from tests.support.models import load
from tests.support.server import serving
from tests.support.steering import SCHEMAS, TEMPLATES, TOOLS, WEATHER, write_calling_plamo

SIZE = {"max_length": 256, "max_batch_size": 2}
FLAGS = ("--dtype", "float32", "--mesh", "tp=1", "--max-length", 256, "--max-batch-size", 2)
QUESTION = [{"role": "user", "content": "ab"}]
FORCED = {"type": "function", "function": {"name": "weather"}}


class Place(pydantic.BaseModel):
    prefecture: Literal["東京都", "大阪府"]


class Forecast(pydantic.BaseModel):
    sky: Literal["晴れ", "雨"]
    place: Place


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_calling_plamo(tmp_path_factory.mktemp("calling"), "Hermes")


@pytest.fixture(scope="module")
def client(source):
    with serving(source, *FLAGS) as (_, client):
        yield client


def ask(client, streams, **fields):
    fields = {"model": "model", "messages": QUESTION, "seed": 0} | fields
    if not streams:
        return client.chat.completions.parse(**fields).choices[0]
    with client.chat.completions.stream(**fields) as stream:
        return stream.get_final_completion().choices[0]


@pytest.mark.slow
@pytest.mark.parametrize("streams", [False, True])
def test_structured_output_and_a_tool_loop(client, streams):
    tools = [openai.pydantic_function_tool(Place, name="weather")]
    first = ask(client, streams, tools=tools, tool_choice=FORCED)
    (call,) = first.message.tool_calls
    assert (first.finish_reason, first.message.content) == ("tool_calls", None)
    assert isinstance(call.function.parsed_arguments, Place)
    history = [*QUESTION, first.message, {"role": "tool", "tool_call_id": call.id, "content": "雨"}]
    second = ask(client, streams, messages=history, tools=tools, tool_choice="none", response_format=Forecast)
    assert (second.finish_reason, type(second.message.parsed)) == ("stop", Forecast)


@pytest.mark.slow
@pytest.mark.parametrize("streams", [False, True])
def test_a_thought_and_calls_that_the_model_chooses(client, source, streams):
    """The regex stands in for a model that knows the format."""
    call = r'<tool_call>\{"name": "now", "arguments": \{\}\}</tool_call>'
    extra = {"regex": f"So:{call}{call}", "chat_template_kwargs": {"opening": "<think>"}}
    tools = [{"type": "function", "function": TOOLS[1]["function"] | {"strict": True}}]
    closing, letter = jaxllm.load_tokenizer(source).encode("</think>S", add_special_tokens=False)
    choice = ask(
        client,
        streams,
        tools=tools,
        extra_body=extra,
        logit_bias={str(closing): 42, str(letter): 50},
        temperature=0,
        frequency_penalty=2,
    )
    assert (choice.message.content, set(choice.message.reasoning_content)) == ("So:", {"S"})
    assert [x.function.arguments for x in choice.message.tool_calls] == ["{}", "{}"]


@pytest.mark.slow
def test_every_route_gives_the_same_replies(client, source, run, tmp_path):
    options = {"n": 2, "seed": 3, "temperature": 1, "frequency_penalty": 1, "presence_penalty": 0.5}
    options["logit_bias"] = {"60": 2}
    wrapped = {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMAS[0]}}}
    expected = [reply.text for reply in load(source, **SIZE).chat(QUESTION, json_schema=SCHEMAS[0], **options)]
    served = client.chat.completions.create(model="model", messages=QUESTION, **options, **wrapped)
    assert [choice.message.content for choice in served.choices] == expected
    prompts = write_jsonl(tmp_path / "in.jsonl", {"messages": QUESTION, **options, **wrapped})
    output = jaxllm.generate_file(source, prompts, tmp_path / "out.jsonl", dtype="float32", mesh="tp=1", **SIZE)
    assert [choice["text"] for choice in json.loads(output.read_text())["choices"]] == expected
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMAS[0]), "utf-16")
    flags = [x for name, value in options.items() for x in ("--" + name.replace("_", "-"), json.dumps(value))]
    _, out, _ = run("generate", source, "ab", "--chat", "--json-schema", tmp_path / "schema.json", *flags, *FLAGS)
    assert out.splitlines() == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {}}}}}, '"not'),
        ({"extra_body": {"regex": "(a{1000}){1000}"}}, "cannot be met: it is too complex"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"logit_bias": {"9999": 1}}, "logit_bias has the id"),
        ({"frequency_penalty": 3}, "frequency_penalty"),
        ({"extra_body": {"regex": "a" * 70_000}}, "at most 8192"),
        ({"extra_body": {"num_beams": 3}}, "max_batch_size"),
        ({"verbosity": "low"}, "verbosity is not supported"),
    ],
    ids=range(8),
)
def test_refusals(client, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        client.chat.completions.create(model="model", messages=QUESTION, **fields)


def test_a_forced_call_in_each_format_from_python(source):
    lm = load(source, **SIZE)
    for format_ in [name for name in TEMPLATES if name != "Harmony"]:  # which has other tokens, and a test of its own
        lm.tokenizer.chat_template = TEMPLATES[format_]
        options = {"tools": TOOLS, "tool_choice": "weather", "temperature": 1, "seed": 0}
        reply = lm.chat(QUESTION, **options)
        (call,) = reply.tool_calls
        assert (reply.text, reply.finish_reason, call["function"]["name"]) == ("", "tool_calls", "weather")
        assert call["function"]["arguments"]["city"] in WEATHER["properties"]["city"]["enum"]
        assert list(lm.stream_chat(QUESTION, **options)) == [jaxllm.Delta(tool_calls=[call])]


@pytest.mark.slow
def test_harmony_through_the_server(tmp_path):
    source = write_calling_plamo(tmp_path / "model", "Harmony")
    ids = jaxllm.load_tokenizer(source).codec.whole_tokens
    with serving(source, *FLAGS) as (_, client):
        fields = {"model": "model", "messages": QUESTION, "seed": 0, "logit_bias": {str(ids["<|end|>"]): 5}}
        forced = {"tools": TOOLS[:1], "tool_choice": "required"}
        choice = client.chat.completions.create(**fields, **forced).choices[0]
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "weather")
        assert json.loads(call.function.arguments)["city"] in WEATHER["properties"]["city"]["enum"]

        # It thinks, and says x until the penalty has grown.
        f, x = (str(FIRST_BYTE_ID + ord(letter)) for letter in "fx")
        fields["logit_bias"] = {f: -100, x: 100, str(ids["<|end|>"]): 80}
        options = {"frequency_penalty": 2, "stop": "sis", "extra_body": {"regex": "ab"}}
        chunks = client.chat.completions.create(**fields, **options, stream=True)
        deltas = [chunk.choices[0].delta for chunk in chunks]
        assert "".join(delta.content or "" for delta in deltas) == "ab"
        assert {*"".join(getattr(delta, "reasoning_content", None) or "" for delta in deltas)} == {"x"}

        fields["logit_bias"] = {str(ids["<|call|>"]): 100}  # which no config lists as a stop
        plain, with_effort = (client.chat.completions.create(**fields, reasoning_effort=x) for x in (None, "high"))
        assert (plain.choices[0].finish_reason, plain.usage.completion_tokens) == ("stop", 1)
        assert with_effort.usage.prompt_tokens > plain.usage.prompt_tokens
        with pytest.raises(openai.BadRequestError, match="differs from the one in chat_template_kwargs"):
            other = {"chat_template_kwargs": {"reasoning_effort": "low"}}
            client.chat.completions.create(**fields, reasoning_effort="high", extra_body=other)
