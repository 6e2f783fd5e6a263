"""Cutting a text without changing its tokens."""

import random

import pytest

from jaxllm import load_tokenizer
from jaxllm.text import cuts
from jaxllm.training.data.reader import Reader, Rules
from tests.support.tokenizers import KINDS, random_text, write_kind


@pytest.fixture(params=KINDS)
def tokenizer(request, tmp_path):
    return load_tokenizer(write_kind(tmp_path, request.param))


def test_windows_count_as_encoding_every_prefix_does(tokenizer, monkeypatch):
    rng = random.Random(0)
    text = "".join(rng.choice("a \n") * 300 if rng.random() < 0.05 else random_text(rng, 20) for _ in range(100))
    places, ids = sorted(rng.sample(range(len(text)), 80)), tokenizer.codec.encode(text)

    def made(margin):
        monkeypatch.setattr(cuts, "_MARGIN", margin)
        return list(cuts.tokens_before(places, ids, len(text), lambda a, b, _: tokenizer.codec.encode(text[a:b])))

    expected = made(10**9)  # no window is then worth encoding
    assert made(32) == expected
    assert {cut.is_clean for cut in expected} == {True, False}


def test_a_prompt_keeps_its_ids_and_a_completion_decodes_to_the_join(tokenizer):
    rng, encode = random.Random(0), tokenizer.codec.encode
    for _ in range(300):
        prompt, completion = "b" + random_text(rng, 4), random_text(rng, rng.randint(1, 4))
        own, rest = cuts.continued(prompt, completion, encode, tokenizer.decode)
        assert (own, tokenizer.decode(own + rest)) == (encode(prompt), prompt + completion)


def test_a_long_text_in_blocks_has_the_ids_of_the_whole(tokenizer, monkeypatch):
    monkeypatch.setattr(cuts, "BLOCK", 300)
    text, reader = random_text(random.Random(0), 5000), Reader(tokenizer, Rules(tokenizer.vocab_size, None, 64))
    blocks = list(reader.blocks(text[at : at + 777] for at in range(0, len(text), 777)))
    assert len(blocks) > 20
    assert [id_ for block in blocks for id_ in reader.block_ids(block)] == tokenizer.encode_prompt(text)
