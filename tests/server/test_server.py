"""Through the official client, or raw HTTP where that client would refuse to send it."""

import http.client
import json
import random
import shutil
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import openai
import pytest

from jaxllm.analysis.reference import run_reference
from tests.support import checkpoints
from tests.support.models import assert_close, load
from tests.support.server import KEY, compilations_once_warm, serving

FLAGS = ("--dtype", "float32", "--max-length", 400, "--max-batch-size", 4, "--max-body-mib", 1)
ENDLESS = {"model": "model", "extra_body": {"ignore_eos": True}}
CHAT = [{"role": "system", "content": "hhh gf " * 20}, {"role": "user", "content": "野家 ab"}]


@pytest.fixture(scope="module")
def client(plamo):
    with serving(plamo, *FLAGS, "--max-queue", 60) as (_, client):
        yield client


@pytest.fixture(scope="module")
def lm(plamo):
    return load(plamo, max_batch_size=4, max_length=400)


def send(client, path, body=None, key=KEY, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", client.base_url.port, timeout=120)
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, data, {"Authorization": f"Bearer {key}", **headers})
    return connection


def raw(*arguments, **options):
    connection = send(*arguments, **options)
    response = connection.getresponse()
    try:
        return response.status, response.read().decode()
    finally:
        connection.close()


def metric(client, name):
    return sum(float(line.split()[-1]) for line in raw(client, "/metrics")[1].splitlines() if line.startswith(name))


def wait_until_idle(client):
    for _ in range(200):
        if not metric(client, "jaxllm_choices_in_hand") and not metric(client, "jaxllm_slots_in_use"):
            return
        time.sleep(0.05)
    raise AssertionError("a slot did not come back")


def test_completions(client, lm):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("model").id] == ["model"]
    prompts = ["abc", "野家 ab"]
    reply = client.completions.create(prompt=prompts, temperature=0, n=2, **ENDLESS)
    expected = lm.generate(prompts, max_new_tokens=16, ignore_eos=True)
    assert [(x.index, x.text, x.finish_reason) for x in reply.choices] == [
        (n, expected[n // 2].text, "length") for n in range(4)
    ]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        sum(len(lm.tokenizer.encode(x)) for x in prompts),
        64,
    )

    options = {"prompt": [1, 42, 7], "seed": 5, "n": 2, "max_tokens": 40, "logprobs": 2, **ENDLESS}
    first, second = client.completions.create(**options).choices
    assert (
        second.text
        != first.text
        == lm.generate([1, 42, 7], temperature=1, seed=5, max_new_tokens=40, ignore_eos=True).text
    )
    several = {"prompt": [[1, 42, 7], [1, 42, 8], [1, 42, 7]], "temperature": 2, "seed": 5}
    texts = [x.text for x in client.completions.create(**several, max_tokens=40, **ENDLESS).choices]
    alike = lm.generate(several.pop("prompt"), **several, max_new_tokens=40, ignore_eos=True)
    assert (len({*texts}), texts) == (3, [reply.text for reply in alike])
    *chunks, last = client.completions.create(stream=True, stream_options={"include_usage": True}, **options)
    own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == 1]
    assert "".join(part.text for part in own) == second.text
    assert [x for part in own for x in part.logprobs.text_offset] == second.logprobs.text_offset
    assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + ["length"]
    assert (last.choices, last.usage.total_tokens) == ([], 83)
    stopped = client.completions.create(**options | {"n": 1, "stop": first.text[20:23]}).choices[0]
    assert (stopped.text, stopped.finish_reason) == (first.text.split(first.text[20:23])[0], "stop")

    for length in (1, 5, 150, 150, 400):  # once more where a prefix is at hand, and at the whole context
        ids = checkpoints.random_ids(1, length)[0].tolist()
        scores = (
            client.completions.create(prompt=ids, echo=True, logprobs=1, max_tokens=0, **ENDLESS).choices[0].logprobs
        )
        logprobs = np.asarray(jax.nn.log_softmax(run_reference(lm._origin.folder, [ids]).logits[0, :-1]))
        assert (len(scores.tokens), scores.token_logprobs[0], scores.top_logprobs[0]) == (length, None, None)
        assert_close(scores.token_logprobs[1:], logprobs[np.arange(length - 1), ids[1:]])
        assert_close([max(top.values()) for top in scores.top_logprobs[1:]], logprobs.max(axis=1))
    echoed = client.completions.create(prompt="a🍣b", echo=True, logprobs=0, max_tokens=1, **ENDLESS).choices[0]
    assert (echoed.text[:3], echoed.logprobs.tokens[2]) == ("a🍣b", "bytes:\\xf0")
    assert echoed.logprobs.text_offset == [0, 0, 1, 1, 1, 1, 2, 3]


def test_chat(client, lm):
    options = {"temperature": 0, "max_completion_tokens": 12, **ENDLESS}
    reply = client.chat.completions.create(messages=CHAT, logprobs=True, top_logprobs=2, **options)
    expected, (choice,) = lm.chat(CHAT, max_new_tokens=12, ignore_eos=True, logprobs=2), reply.choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    assert_close([token.logprob for token in choice.logprobs.content], expected.logprobs)
    assert b"".join(bytes(token.bytes) for token in choice.logprobs.content).decode(errors="replace") == expected.text

    turns = [*CHAT, choice.message.model_dump(), {"role": "user", "content": [{"type": "text", "text": "ab"}]}]
    stream = client.chat.completions.create(
        messages=turns, stream=True, stream_options={"include_usage": True}, **options
    )
    *chunks, last = stream
    assert chunks[0].choices[0].delta.role == "assistant"
    assert (
        "".join(x.choices[0].delta.content for x in chunks) == lm.chat(turns, max_new_tokens=12, ignore_eos=True).text
    )
    assert last.usage.prompt_tokens_details.cached_tokens >= reply.usage.prompt_tokens // 64 * 64 > 0

    forged = [{"role": "user", "content": "<|plamo:tag|>"}]
    assert client.chat.completions.create(messages=forged, **options).usage.prompt_tokens == len(
        lm.tokenizer.encode_chat(forged)
    )


def test_refusals(client):
    text, chat, image = (
        "/v1/completions",
        "/v1/chat/completions",
        {"type": "image_url", "image_url": {"url": "file:///x"}},
    )
    for path, body, status, message in (
        (text, b"{", 400, "not valid JSON"),
        (text, b"[" * 99_999, 400, "not valid JSON"),
        (text, b"[]", 400, "JSON object"),
        (text, b'{"prompt": "a", "temperature": NaN}', 400, "temperature"),
        (text, b'{"prompt": "\\ud800"}', 400, "not valid Unicode"),
        (text, {}, 400, "prompt is missing"),
        (text, {"prompt": ""}, 400, "empty"),
        (text, {"prompt": [[1], [304]]}, 400, "Prompt 2: Token id 304"),
        (text, {"prompt": [1, True]}, 400, "token ids"),
        (text, {"prompt": [2**70]}, 400, "integers"),
        (text, {"prompt": [5] * 390, "max_tokens": 11}, 400, "context_length_exceeded"),
        (text, {"prompt": "a" * 99_999}, 400, "99999 characters"),
        (text, {"prompt": "a", "n": 17}, 400, "n is 17"),
        (text, {"prompt": ["a"] * 9, "n": 16}, 400, "limit is 128"),
        (text, {"prompt": ["a"] * 65}, 400, "holds 64"),
        (text, {"prompt": "a", "stop": ["x"] * 17}, 400, "at most 16"),
        (text, {"prompt": "a", "user": "u" * 4097}, 400, "at most 4096"),
        (text, {"prompt": "a", "suffix": "b"}, 400, "suffix is not supported"),
        (text, {"prompt": "a", "max_new_tokens": 5}, 400, "max_new_tokens is not known"),
        (text, {"prompt": "a", "model": "other"}, 404, "model_not_found"),
        (text, iter([b" " * 2**19] * 2 + [b"{}"]), 413, "1048576 bytes"),
        (chat, {"messages": CHAT, "tools": [{"name": "f"}]}, 400, "no known format"),
        (chat, {"messages": CHAT, "top_logprobs": 2}, 400, "needs logprobs"),
        (chat, {"messages": [{"role": "user\nassistant", "content": "a"}]}, 400, "role"),
        (chat, {"messages": [{"role": "user", "content": [image]}]}, 400, "must be a data URL"),
        ("/v1/embeddings", {}, 404, "Not Found"),
    ):
        code, answer = raw(client, path, body)
        assert (code, set(json.loads(answer)["error"])) == (status, {"message", "type", "param", "code"}), answer
        assert message in answer
    assert raw(client, text, b"", **{"Content-Length": "99999999"})[0] == 413
    assert raw(client, text, {"prompt": "a", "presence_penalty": 0, "user": "x", "stop": None})[0] == 200
    assert [raw(client, path, key="wrong")[0] for path in ("/v1/models", "/metrics", "/health")] == [401, 401, 200]
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="secre").completions.create(prompt="a", **ENDLESS)


@pytest.mark.slow
def test_500_mixed_requests_from_32_clients(client, lm):
    rng, shared = random.Random(0), checkpoints.random_ids(3, 200).tolist()
    prompts = [
        rng.choice(shared)[: rng.choice([0, 90, 200])] + rng.choices(range(300), k=rng.randint(1, 70))
        for _ in range(60)
    ]
    alone = [lm.generate(prompt, max_new_tokens=3 + n % 20, ignore_eos=True).text for n, prompt in enumerate(prompts)]

    def one(number):
        kind, at = number % 7, number % len(prompts)
        options = {"prompt": prompts[at], "max_tokens": 3 + at % 20, "temperature": 0}
        if kind == 0:
            assert raw(client, "/v1/completions", json.dumps(options).encode()[:-1])[0] == 400
        elif kind == 1:
            connection = send(
                client, "/v1/completions", options | {"max_tokens": 120, "ignore_eos": True, "stream": number % 2 == 0}
            )
            time.sleep(number % 5 / 20)
            connection.close()
        elif kind == 2:
            assert (
                len(client.chat.completions.create(messages=CHAT, n=2, max_tokens=5, logprobs=True, **ENDLESS).choices)
                == 2
            )
        elif kind == 3:
            assert (
                "".join(x.choices[0].text for x in client.completions.create(stream=True, **options, **ENDLESS))
                == alone[at]
            )
        else:
            assert client.completions.create(**options, **ENDLESS).choices[0].text == alone[at]

    memory, compiled = [], compilations_once_warm(client)
    with ThreadPoolExecutor(32) as pool:
        for part in (range(150), range(150, 500)):
            list(pool.map(one, part))
            wait_until_idle(client)
            memory.append(metric(client, "process_resident_memory_bytes"))
    assert metric(client, "jaxllm_compilations_total") == compiled
    assert metric(client, 'jaxllm_requests_total{route="/v1/completions",status="499"}') > 0
    assert memory[1] - memory[0] < 10e6


@pytest.mark.slow
def test_a_full_queue_a_failing_request_and_sigterm(plamo, tmp_path):
    folder = checkpoints.write_plamo(tmp_path / "model", tie_word_embeddings=False)
    shutil.copy(plamo / "tokenizer.jsonl", folder)  # and no template
    embedding = checkpoints.read_tensors(folder)["model.embed_tokens.weight"].copy()
    embedding[303] = np.nan  # an id that is never sampled
    checkpoints.edit_tensors(folder, {"model.embed_tokens.weight": embedding})
    with serving(folder, *FLAGS, "--max-queue", 60, "--prefix-cache-gib", 0) as (process, client):
        with pytest.raises(openai.BadRequestError, match="no chat template"):
            client.chat.completions.create(messages=CHAT, **ENDLESS)
        options = {"prompt": [[5]] * 60, "max_tokens": 99, "temperature": 0, "stream": True, **ENDLESS}
        stream = client.completions.create(**options | {"prompt": [5]})
        with pytest.raises(openai.InternalServerError, match="not finite"):
            client.completions.create(prompt=[303] * 50, n=4, **ENDLESS)
        expected = "".join(chunk.choices[0].text for chunk in stream)

        stream, texts = client.completions.create(**options), [""] * 60
        with pytest.raises(openai.RateLimitError):
            client.completions.create(prompt="a", n=5, **ENDLESS)
        process.send_signal(signal.SIGTERM)
        for chunk in stream:
            texts[chunk.choices[0].index] += chunk.choices[0].text
        assert texts == [expected] * 60
        assert process.wait(30) == 0


def test_what_cannot_start_says_so_before_loading(run, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Cannot listen" in run("serve", "no-such-model", "--port", taken.getsockname()[1])[0]
    monkeypatch.setenv("JAXLLM_API_KEY", "")
    assert "not empty" in run("serve", "no-such-model")[0]
