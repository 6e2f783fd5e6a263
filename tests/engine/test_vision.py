"""Pictures through the engine against one pass without a cache, which the parity tests hold to transformers."""

import base64
import json

import jax
import numpy as np
import openai
import pytest
from PIL import Image

import jaxllm
from jaxllm.engine import placement
from jaxllm.server import requests
from jaxllm.server.protocol import CompletionBody
from tests.support import checkpoints
from tests.support.checkpoints import random_image
from tests.support.models import assert_close, load, refused
from tests.support.server import compilations_once_warm, serving

IMAGE, VIDEO = "<|plamo:image|>", "<|plamo:video|>"
SQUARE, WIDE, OTHER = random_image(50, 50), random_image(30, 100), random_image(50, 50, seed=1)
FRAMES = np.stack([random_image(20, 30, seed) for seed in range(60)])
SIZE = {"max_batch_size": 2, "max_length": 900}
OPTIONS = {"max_new_tokens": 5, "ignore_eos": True, "logprobs": 0}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return checkpoints.write_seeing_gemma(tmp_path_factory.mktemp("seeing"))


@pytest.fixture(scope="module")
def lm(source):
    return load(source, prefix_cache_gib=1, **SIZE)


def test_a_mixed_batch_in_chunks_equals_one_pass_and_reuse_tells_images_apart(lm):
    lm.generate("abc", **OPTIONS)
    assert "tower" not in vars(lm._image_encoder)
    # In the first prompt, a chunk of 512 would end inside the second image.
    texts = [f"ab{IMAGE}{'c' * 420}{IMAGE}d", "abc", f"a{VIDEO}b", *[f"{'e' * 40}{IMAGE}{'f' * 40}"] * 3]
    media = {"images": [[SQUARE, WIDE], None, None, SQUARE, OTHER, SQUARE], "videos": [None, None, FRAMES, *[None] * 3]}
    replies = lm.generate(texts, **media, **OPTIONS)
    rows = [lm.tokenizer.encode(text) + reply.token_ids for text, reply in zip(texts, replies, strict=True)]
    width = max(map(len, rows))
    logprobs = np.asarray(jax.nn.log_softmax(lm.logits([row + [0] * (width - len(row)) for row in rows], **media)))
    added = [65 + 61, 0, 3 * 62 + 3 * 7 - 1 - 1, 65, 65, 65]  # by the pictures, their markers and their times
    for row, reply, more, own in zip(rows, replies, added, logprobs, strict=True):
        end = len(row) + more - 1
        assert_close(reply.logprobs, own[np.arange(end - 5, end), reply.token_ids])
    assert replies[3].logprobs != replies[4].logprobs
    before = lm._engine.statistics.prefill_tokens
    lm.generate(texts[3], images=OTHER, **OPTIONS)
    assert lm._engine.statistics.prefill_tokens - before == len(lm.tokenizer.encode(texts[3])) + 65 - 128


def test_a_reply_to_an_image_goes_on_after_a_preemption(source, lm):
    costs = lm._engine.placement.cache.pages
    small = load(source, cache_gib=costs.bytes_in(costs.frames_for(320)) / 2**30, prefix_cache_gib=0)
    options = OPTIONS | {"max_new_tokens": 150, "images": [SQUARE, WIDE]}
    for actual, expected in zip(*(x.generate(["ab", "cd"], **options) for x in (small, lm)), strict=True):
        assert actual.token_ids == expected.token_ids
        assert_close(actual.logprobs, expected.logprobs)
    assert small._engine.statistics.preemptions


def test_the_ways_to_give_an_image_agree(lm):
    def ask(*content, **media):
        return lm.chat([{"role": "user", "content": [*content, {"type": "text", "text": "ab"}]}], **media, **OPTIONS)

    expected = lm.generate(
        f"<|plamo:tag|>user<|plamo:msg|>{IMAGE}ab<|plamo:tag|>assistant<|plamo:msg|>", images=WIDE, **OPTIONS
    )
    for reply in (ask({"type": "image", "image": WIDE}), ask({"type": "image"}, images=[WIDE]), ask(images=WIDE)):
        assert reply.token_ids == expected.token_ids
    assert (
        lm.generate("ab", images=WIDE, **OPTIONS).token_ids
        == lm.generate(f"{IMAGE}ab", images=WIDE, **OPTIONS).token_ids
    )
    ask({"type": "text", "text": IMAGE[:5]}, {"type": "text", "text": IMAGE[5:]}, images=WIDE)  # it stays text


def test_refusals(lm, source, plamo, tmp_path):
    for prompt, media, message in (
        (IMAGE * 2, {"images": SQUARE}, "more image placeholders than the 1"),
        (IMAGE, {}, "more image placeholders than the 0"),
        (IMAGE, {"images": [SQUARE, WIDE]}, "too few image placeholders"),
        ([5, 6], {"videos": FRAMES}, "too few video placeholders"),
        (f"<|plamo:boi|>{IMAGE * 9}", {"images": SQUARE}, "9 placeholders for a picture of 64"),
        ("a" * 850, {"images": SQUARE}, "917 tokens"),
        ("a", {"images": [SQUARE] * 14 + [b"not reached"]}, "over 900 tokens"),
        ("a", {"images": [SQUARE, b"junk"]}, "Image 2: .*corrupt"),
        (["a", "b"], {"images": SQUARE}, "each of the 2 prompts"),
    ):
        with refused(message):
            lm.generate(prompt, **media)
    with refused("takes only text"):
        load(plamo).generate("a", images=SQUARE)
    with refused("image_tokens must be one of"):
        load(source, image_tokens=100)
    with refused("use_clipped_linears"):
        load(checkpoints.write_seeing_gemma(tmp_path / "a", {"use_clipped_linears": True})).generate("a", images=SQUARE)
    checkpoints.edit_tensors(checkpoints.write_seeing_gemma(tmp_path / "b"), {"model.vision_tower.std_bias": None})
    with refused("missing tensors: model.vision_tower.std_bias"):
        load(tmp_path / "b").generate("a", images=SQUARE)


def test_a_tower_that_does_not_fit_is_refused_and_text_goes_on(source, monkeypatch):
    monkeypatch.setattr(placement, "room_left", lambda *_: 2**23 + 1000)
    cramped = load(source, cache_gib=2**-7, **SIZE)
    with refused("vision tower does not fit.*smaller cache_gib"):
        cramped.generate("a", images=SQUARE)
    assert len(cramped.generate("abc", **OPTIONS).token_ids) == 5


def test_a_placeholder_is_scored_as_a_token_by_the_server_too(lm):
    ids = lm.tokenizer.encode(f"a{IMAGE}b")
    assert lm.score(ids).token_ids == ids
    body = CompletionBody(prompt=ids, echo=True, logprobs=1, max_tokens=0)
    assert requests.read(body, lm._builder).prompts[0].ids == ids


@pytest.mark.exhaustive
def test_the_command_line_and_the_server_on_a_converted_checkpoint(run, lm, source, tmp_path):
    model, path, flags = jaxllm.convert(source, tmp_path / "orbax"), tmp_path / "a.png", ["--dtype", "float32"]
    flags += ["--mesh", "tp=1", "--max-length", 900, "--max-batch-size", 2, "--prefix-cache-gib", 1]
    Image.fromarray(WIDE).save(path)
    expected = lm.chat([{"role": "user", "content": "ab"}], images=[WIDE], **OPTIONS).text
    shown = ("--image", path, "--max-new-tokens", 5, "--ignore-eos")
    assert run("chat", model, *flags, *shown, stdin="ab\n")[1] == expected + "\n"
    assert (
        json.loads(run("generate", model, "ab", "--chat", "--json", *flags[:-2], *shown)[1])["completions"][0]["text"]
        == expected
    )
    with serving(model, *flags) as (_, client):
        compiled = compilations_once_warm(client)

        def ask(url):
            content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "ab"}]
            options = {"model": "model", "max_tokens": 5, "temperature": 0, "extra_body": {"ignore_eos": True}}
            return client.chat.completions.create(messages=[{"role": "user", "content": content}], **options)

        assert (
            ask("data:image/png;base64," + base64.b64encode(path.read_bytes()).decode()).choices[0].message.content
            == expected
        )
        assert compilations_once_warm(client) == compiled
        with pytest.raises(openai.BadRequestError, match="data URL"):
            ask(str(path))
