import random

import pytest

from jaxllm import load_tokenizer
from jaxllm.text.streaming import TextStream
from tests.support.checkpoints import FIRST_BYTE_ID


@pytest.fixture(scope="module")
def tokenizer(plamo):
    return load_tokenizer(plamo)


def streamed(tokenizer, ids, stop=()):
    stream, pieces = TextStream(tokenizer, tokenizer.encode("𠮷"), stop), []
    for id_ in ids:
        if not stream.stopped:
            pieces.append(stream.push(id_))
    return [piece for piece in (*pieces, stream.finish()) if piece]


def as_bytes(text):
    return [FIRST_BYTE_ID + byte for byte in text.encode()]


def test_a_byte_at_a_time_never_splits_a_character(tokenizer):
    assert streamed(tokenizer, as_bytes("𠮷野家🍣")) == list("𠮷野家🍣")


def test_stop_strings(tokenizer):
    assert streamed(tokenizer, as_bytes("𠮷野家🍣"), ["家🍣"]) == ["𠮷", "野"]
    assert streamed(tokenizer, as_bytes("𠮷野家"), ["家🍣"]) == ["𠮷", "野", "家"]
    assert streamed(tokenizer, tokenizer.encode("a<|plamo:tag|>b", False), ["<|plamo:tag|>"]) == ["a"]


def test_pieces_join_to_the_whole_text_even_for_broken_bytes(tokenizer):
    rng = random.Random(0)
    alphabet = [*as_bytes("𠮷é"), *tokenizer.encode("ab c野家a")]
    for _ in range(300):
        ids, stop = rng.choices(alphabet, k=12), rng.choice(["aa", "b ", "家a", "é"])
        assert "".join(streamed(tokenizer, ids, [stop])) == tokenizer.decode(ids).split(stop)[0]
