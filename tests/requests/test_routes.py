"""Python, prompt files and the server read a chat alike, and make the same request of it."""

import json
from dataclasses import FrozenInstanceError

import pytest

from jaxllm import generate_file
from jaxllm.batch.prompts import read_prompt_file
from jaxllm.checkpoints.opening import open_source
from jaxllm.devices.cache_size import PageCosts
from jaxllm.requests.prepare import NO_MEDIA, RequestBuilder
from jaxllm.requests.records import encode_record
from jaxllm.server import protocol, requests
from tests.support.chats import TEMPLATES, call, result, user
from tests.support.jobs import write_jsonl
from tests.support.models import load, refused

SYSTEM, THINKING = {"role": "system", "content": "S"}, {"enable_thinking": True}
CHAT = [user("a"), call('{"city": "b"}'), result("c"), user("d")]


@pytest.fixture
def builder(folder):
    (folder / "chat_template.jinja").write_text(TEMPLATES["gemma"])
    return RequestBuilder.of(open_source(folder).origin)


def test_prompt_files_and_the_server_give_the_same_ids(builder, tmp_path):
    expected = builder.tokenizer.encode_chat([SYSTEM, *CHAT], chat_template_kwargs=THINKING)
    assert "think" in builder.tokenizer.decode(expected)
    lines = [
        {"messages": [SYSTEM, *CHAT], "chat_template_kwargs": THINKING},
        {"prompt": CHAT, "system": "S", **THINKING},
        {"conversations": [{"from": "human", "value": "a"}, *CHAT[1:]], "system": "S", **THINKING},
    ]
    records = read_prompt_file(write_jsonl(tmp_path / "prompts.jsonl", *lines))
    encoded = [encode_record(record, builder, NO_MEDIA) for record in records.values()]
    body = json.dumps({"messages": [SYSTEM | {"role": "developer"}, *CHAT], "chat_template_kwargs": THINKING})
    (served,) = requests.read(protocol.parse(protocol.ChatBody, body.encode()), builder).prompts
    assert [x.ids for x in (*encoded, served)] == [expected] * 4


def test_python_a_job_and_the_server_prepare_equal_requests_once_each(builder, folder, tmp_path, monkeypatch):
    lm, made, prepare = load(folder, max_length=400), [], RequestBuilder.prepare
    monkeypatch.setattr(RequestBuilder, "prepare", lambda *x, **y: made.append(prepare(*x, **y)) or made[-1])
    options = {"temperature": 0.7, "seed": 3, "stop": ["x"], "n": 1, "regex": "[ab]+"}
    lm.chat(CHAT, max_new_tokens=2, **options)
    generate_file(lm, [{"messages": CHAT}], tmp_path / "results.jsonl", max_new_tokens=2, **options)
    body = protocol.parse(protocol.ChatBody, json.dumps({"messages": CHAT, "max_tokens": 2, **options}).encode())
    requests.groups_for(requests.read(body, lm._builder), lm._builder)
    assert made == [made[0]] * 3
    with pytest.raises(FrozenInstanceError):
        made[0].scored = True


def test_a_job_names_the_line_that_an_engine_cut_to_fit_cannot_hold(plamo, tmp_path, monkeypatch):
    monkeypatch.setattr(PageCosts, "longest", lambda *_: 512)
    prompts = write_jsonl(tmp_path / "prompts.jsonl", {"prompt": [5]}, {"prompt": [5] * 600})
    with refused("line 2: The prompt has 600 tokens, but max_length is 512"):
        generate_file(plamo, prompts, tmp_path / "results.jsonl", mesh="tp=1")


def test_kwargs_reach_the_template_from_python_and_from_a_flag(builder, folder, run):
    lm, options = load(folder, max_length=128), {"max_new_tokens": 2, "logprobs": 0}
    off, on = (lm.chat([user("a")], chat_template_kwargs=kwargs, **options).logprobs for kwargs in (None, THINKING))
    flags = ["--chat", "--json", "--max-new-tokens", 2, "--logprobs", 0, "--mesh", "tp=1", "--max-length", 128]
    _, out, _ = run("generate", folder, "a", *flags, "--chat-template-kwargs", json.dumps(THINKING))
    assert json.loads(out)["completions"][0]["logprobs"] == pytest.approx(on) != off
