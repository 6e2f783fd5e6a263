"""What agents and the clients written for OpenAI or vLLM send, against a tiny PLaMo 3."""

import json

import jsonschema
import openai
import pytest

from jaxllm import load_tokenizer
from jaxllm.server import protocol, requests
from jaxllm.text.reply_formats import FORMATS
from tests.support.chat_families import family_builder, write_family
from tests.support.chats import assistant, user
from tests.support.checkpoints import edit_json
from tests.support.server import serving

PLAMO, TAG = FORMATS["PLaMo 3"], "<|plamo:tag|>"
SCHEMA = {"type": "object", "properties": {"県": {"enum": ["東京都", "大阪府"]}}, "required": ["県"]}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("sky", "wind")]
FLAGS = ("--dtype", "float32", "--mesh", "tp=1", "--max-length", 1024, "--max-batch-size", 2)
# By the last message: the thought, and what follows it. The rest of a call is left to the random weights.
SCRIPT = {"Rain?": ("Ask.", PLAMO.opening), "Cloudy": ("Again.", PLAMO.opening), "Calm": ("Done.", f"No rain.{TAG}")}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = write_family(tmp_path_factory.mktemp("plamo"), "PLaMo 3")
    tokenizer, biases = load_tokenizer(folder), []
    scripts = [
        (f"{last}{TAG}assistant<|plamo:msg|>", f"{x}".join(PLAMO.thought) + y) for last, (x, y) in SCRIPT.items()
    ]
    for before, said in [*scripts, ("s:plamo|>", TAG)]:
        context, ids = (tokenizer.encode(text, add_special_tokens=False) for text in (before, said))
        biases += [[context + ids[: at + 1], 100.0] for at in range(len(ids))]
    edit_json(folder / "generation_config.json", sequence_bias=biases)
    return folder


@pytest.fixture(scope="module")
def client(source):
    with serving(source, *FLAGS) as (_, client):
        yield client


def post(client, path, **body):
    return client.post(str(client.base_url).removesuffix("/v1/") + path, body=body, cast_to=object)


@pytest.mark.slow
@pytest.mark.parametrize("streams", [False, True])
def test_a_tool_loop_of_three_turns_with_thoughts(client, streams):
    messages, results = [user("Rain?")], iter(["Cloudy", "Calm"])
    for thought, _ in SCRIPT.values():
        fields = {"model": "model", "messages": messages, "tools": TOOLS, "seed": 0, "reasoning_effort": "high"}
        if streams:
            with client.chat.completions.stream(**fields, stream_options={"include_usage": True}) as stream:
                reply = stream.get_final_completion()
        else:
            reply = client.chat.completions.create(**fields)
        (choice,) = reply.choices
        assert choice.message.reasoning_content == thought
        assert len(thought) <= reply.usage.completion_tokens_details.reasoning_tokens < reply.usage.completion_tokens
        messages.append(choice.message)
        if thought != "Done.":
            assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
            content = next(results)
            for call in reversed(choice.message.tool_calls):
                jsonschema.validate(json.loads(call.function.arguments), SCHEMA)
                messages.append({"role": "tool", "tool_call_id": call.id, "content": content})
    assert (choice.finish_reason, choice.message.content) == ("stop", "No rain.")


@pytest.mark.slow
def test_the_ids_of_a_prompt_and_its_reply(client, source):
    tokenizer, chat = load_tokenizer(source), {"model": "model", "messages": [user("Calm")]}
    prompt = tokenizer.encode_chat(chat["messages"])
    whole = client.chat.completions.create(**chat, extra_body={"return_token_ids": True})
    assert whole.prompt_token_ids == prompt == post(client, "/tokenize", **chat)["tokens"]
    said = post(client, "/detokenize", tokens=whole.choices[0].token_ids)["prompt"]
    assert said == "Done.".join(PLAMO.thought) + f"No rain.{TAG}"

    usage = {"include_usage": True, "continuous_usage_stats": True}
    first, *others, last = client.chat.completions.create(
        **chat, stream=True, stream_options=usage, extra_body={"return_token_ids": True}
    )
    assert (first.prompt_token_ids, first.usage.completion_tokens, last.usage) == (prompt, 0, others[-1].usage)
    ids = []
    for chunk in others:
        ids += chunk.choices[0].token_ids
        assert chunk.usage.completion_tokens == len(ids)
    assert ids == whole.choices[0].token_ids


@pytest.mark.slow
@pytest.mark.parametrize("adds", [True, False])
def test_special_tokens_and_a_minimum_in_a_completion(client, source, adds):
    tokenizer = load_tokenizer(source)
    counted = post(client, "/v1/tokenize", prompt="ab" * 2000, add_special_tokens=adds, return_token_strs=True)
    assert counted["tokens"] == tokenizer.encode("ab" * 2000, adds)
    assert (counted["count"], counted["max_model_len"]) == (len(counted["token_strs"]), 1024)
    tag = tokenizer.codec.token_id(TAG)
    extra = {"add_special_tokens": adds, "skip_special_tokens": adds, "min_tokens": 2, "return_token_ids": True}
    bias = {tokenizer.eos_id: 100, tag: 50}
    (choice,) = client.completions.create(model="model", prompt="ab", logit_bias=bias, extra_body=extra).choices
    assert (choice.prompt_token_ids, choice.token_ids) == (tokenizer.encode("ab", adds), [tag, tag, tokenizer.eos_id])
    assert choice.text == ("" if adds else TAG * 2)
    for path, body in (("/tokenize", {}), ("/detokenize", {"tokens": [999]}), ("/tokenize", {"prompt": "a", "n": 1})):
        with pytest.raises(openai.BadRequestError):
            post(client, path, **body)


def read(builder, defaults=None, **fields):
    body = protocol.parse(protocol.ChatBody, json.dumps({"messages": [user("Q")], "seed": 0} | fields).encode())
    return requests.groups_for(requests.read(body, builder, 0, defaults), builder)[0].request


def test_what_cannot_change_an_answer_is_accepted_and_what_could_is_refused(tmp_path):
    builder = family_builder(tmp_path, "Llama 3.1")
    idle = {"store": True, "prediction": {"content": "a"}, "prompt_cache_retention": "24h", "verbosity": "medium"}
    idle |= {"prompt_cache_options": {}, "reasoning_effort": "high", "add_special_tokens": False, "echo": False}
    assert read(builder, **idle) == read(builder)
    noted = assistant("A", cache_control={}, annotations=[{}], reasoning={"id": 1}, name="An agent", tool_responses=[1])
    assert read(builder, messages=[user("Q"), noted]) == read(builder, messages=[user("Q"), assistant("A")])
    changing = {"verbosity": "low", "moderation": {"model": "a"}, "web_search_options": {}, "truncate_prompt_tokens": 9}
    changing |= {"echo": True, "bad_words": ["a"], "chat_template": "a", "messages": [user("Q", images=["a"])]}
    for key, value in changing.items():
        with pytest.raises(protocol.ApiError) as refusal:
            read(builder, **{key: value})
        assert refusal.value.body["error"]["param"] == key


def test_the_servers_template_kwargs_give_way_to_a_requests(tmp_path):
    translate, qwen = (family_builder(tmp_path / name, name) for name in ("translate", "Hermes"))
    for own, language in ((None, "ja"), ({"target_lang": "fr"}, "fr")):
        request = read(translate, {"target_lang": "ja"}, chat_template_kwargs=own)
        assert translate.tokenizer.decode(request.prompt.ids).endswith(f"{TAG}{language}<|plamo:msg|>")
        assert request.prompt.form.turn_end_tokens == [TAG]
    off = {"enable_thinking": False}
    assert read(qwen, off).prompt.ids == read(qwen, reasoning_effort="none").prompt.ids != read(qwen).prompt.ids
    assert read(qwen, off, reasoning_effort="low").prompt.ids == read(qwen).prompt.ids
