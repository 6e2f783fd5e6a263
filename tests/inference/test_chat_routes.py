"""Python, prompt files and the server read a chat alike."""

import json

import pytest

from jaxllm.checkpoints.opening import open_source
from jaxllm.inference.intake import NO_MEDIA, Intake
from jaxllm.inference.jobs.prompts import read_prompt_file
from jaxllm.inference.records import encode_record
from jaxllm.server import orders, protocol
from tests.support.chats import TEMPLATES, call, result, user
from tests.support.jobs import write_jsonl
from tests.support.models import load

SYSTEM, THINKING = {"role": "system", "content": "S"}, {"enable_thinking": True}
CHAT = [user("a"), call('{"city": "b"}'), result("c"), user("d")]


@pytest.fixture
def intake(folder):
    (folder / "chat_template.jinja").write_text(TEMPLATES["gemma"])
    return Intake.of(open_source(folder).origin)


def test_prompt_files_and_the_server_give_the_same_ids(intake, tmp_path):
    expected = intake.tokenizer.encode_chat([SYSTEM, *CHAT], chat_template_kwargs=THINKING)
    assert "think" in intake.tokenizer.decode(expected)
    lines = [
        {"messages": [SYSTEM, *CHAT], "chat_template_kwargs": THINKING},
        {"prompt": CHAT, "system": "S", **THINKING},
        {"conversations": [{"from": "human", "value": "a"}, *CHAT[1:]], "system": "S", **THINKING},
    ]
    records = read_prompt_file(write_jsonl(tmp_path / "prompts.jsonl", *lines))
    shown = [encode_record(record, intake, NO_MEDIA).shown for record in records.values()]
    body = json.dumps({"messages": [SYSTEM | {"role": "developer"}, *CHAT], "chat_template_kwargs": THINKING})
    (order,) = orders.read(protocol.parse(protocol.ChatBody, body.encode()), intake).orders
    assert [x.ids for x in (*shown, order)] == [expected] * 4


def test_kwargs_reach_the_template_from_python_and_from_a_flag(intake, folder, run):
    lm, options = load(folder, max_length=128), {"max_new_tokens": 2, "logprobs": 0}
    off, on = (lm.chat([user("a")], chat_template_kwargs=kwargs, **options).logprobs for kwargs in (None, THINKING))
    flags = ["--chat", "--json", "--max-new-tokens", 2, "--logprobs", 0, "--mesh", "tp=1", "--max-length", 128]
    _, out, _ = run("generate", folder, "a", *flags, "--chat-template-kwargs", json.dumps(THINKING))
    assert json.loads(out)["completions"][0]["logprobs"] == pytest.approx(on) != off
