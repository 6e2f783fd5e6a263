"""Where a text can be cut without changing its tokens, and the tokens of what follows a cut."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

Encode = Callable[[str], list[int]]
# The ids of `text[start:end]`, encoded in the way that `text[:length]` is. The arguments are start, end and length.
EncodePart = Callable[[int, int, int], list[int]]

BLOCK = 2**15  # characters of a long text that are encoded at once; the library takes hundreds of bytes a token
_MARGIN = 128  # characters, at first
_AGREEMENT = 8  # tokens
_FEW_KINDS = 4  # of token, in a run of one character
# Some tokenizers put a space before a text. After one of these, which join with little, they do not.
_ANCHORS = ("", "\n", "\ue000")


class Cut(NamedTuple):
    tokens: int  # of the whole text's, those that survive the cut
    is_clean: bool  # whether the text before the cut has no others


class Block(NamedTuple):
    text: str
    before: str  # the end of the block before it
    is_last: bool


def tokens_before(cuts: Iterable[int], ids: list[int], length: int, encode: EncodePart) -> Iterator[Cut]:
    """Makes each of the rising `cuts` in a text of `length` characters and these `ids`, in linear time.

    A cut changes only the tokens near it. So each count follows from the last and from a window around the two cuts.
    The window is widened until its tokens agree with `ids`, or until the whole prefix is as quick to encode.
    """
    last_cut = last_count = 0

    def cut_at(cut: int, margin: int) -> Cut | None:
        start, end = last_cut - margin, min(cut + margin, length)
        if cut <= 3 * (end - start):  # a window is encoded three times
            return _compared(ids, encode(0, cut, cut))
        window = encode(start, end, length)
        (before, _), (after, is_clean) = (_compared(window, encode(start, at, at)) for at in (last_cut, cut))
        margins = [window[:before], *[window[after:]] * (end < length)]
        if any(len(set(tokens)) <= _FEW_KINDS for tokens in margins):  # how a long run divides depends on its ends
            return None
        offset = last_count - before  # from a place in the window to the same in `ids`
        low, high = min(before, after) - _AGREEMENT, max(before, after) + _AGREEMENT
        agrees = low >= max(0, -offset) and window[low:high] == ids[offset + low : offset + high]
        return Cut(offset + after, is_clean) if agrees else None

    for cut in cuts:
        margin = _MARGIN
        while (made := cut_at(cut, margin)) is None:
            margin *= 4
        last_cut, last_count = cut, made.tokens
        yield made


def continued(
    prompt: str, rest: str, encode: Encode, decode: Callable[[list[int]], str]
) -> tuple[list[int], list[int]]:
    """The ids that `prompt` has alone, and ids after them with which they decode to `prompt + rest`."""
    own, joint = encode(prompt), encode(prompt + rest)
    shared, is_clean = _compared(joint, own)
    if not is_clean:
        for anchor in _ANCHORS:
            anchored = encode(anchor + rest)
            skipped, is_apart = _compared(anchored, encode(anchor))
            if is_apart and decode(own + anchored[skipped:]) == decode(joint):
                return own, anchored[skipped:]
    return joint[:shared], joint[shared:]


def in_blocks(pieces: Iterable[str], encode: Encode) -> Iterator[Block]:
    """The text that the pieces join to, cut where its tokens allow. Only about a block of it is held at a time."""
    held = before = ""
    for piece in pieces:
        held, start = held + piece, 0
        while len(held) - start > BLOCK + _MARGIN:
            places = range(start + BLOCK, start + BLOCK - _MARGIN, -1)
            cut = next((at for at in places if _is_clean_at(held, at, encode)), places[0])
            yield Block(held[start:cut], before, is_last=False)
            before, start = held[cut - _MARGIN : cut], cut
        held = held[start:]
    yield Block(held, before, is_last=True)


def _is_clean_at(text: str, at: int, encode: Encode) -> bool:
    return _compared(encode(text[at - _MARGIN : at + _MARGIN]), encode(text[at - _MARGIN : at])).is_clean


def _compared(whole: list[int], prefix: list[int]) -> Cut:
    if whole[: len(prefix)] == prefix:
        return Cut(len(prefix), is_clean=True)
    pairs = enumerate(zip(whole, prefix, strict=False))
    return Cut(next((at for at, (a, b) in pairs if a != b), len(whole)), is_clean=False)
