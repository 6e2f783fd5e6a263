import jax
import numpy as np
import pytest

from jaxllm.analysis.reference import run_reference
from jaxllm.engine.speculation import look_up
from tests.support import checkpoints
from tests.support.models import assert_close, load, refused

SIZE = {"max_batch_size": 4, "max_length": 120}
PROMPTS = [[5], [7, 8, 9] * 6, *checkpoints.random_ids(3, 70).tolist()]
TOKENIZER_SIZE = checkpoints.FIRST_BYTE_ID + 256 + len(checkpoints.PIECES)


@pytest.fixture(scope="module")
def plain(plamo):
    return load(plamo, **SIZE)


@pytest.fixture(scope="module")
def drafted(plamo, tmp_path_factory):
    """Its draft is the model with a disturbed final norm, so that guesses are often right and often wrong."""
    draft = checkpoints.write_plamo(tmp_path_factory.mktemp("draft"))
    checkpoints.edit_tensors(draft, {"model.norm.weight": np.random.default_rng(0).normal(0, 0.4, 32).astype("f4")})
    return load(plamo, draft=draft, draft_tokens=3, **SIZE)


def check_unchanged(lm, plain):
    """The window is far shorter than a reply, so rings wrap over guesses that were rolled back."""
    penalties = {"repetition_penalty": 1.3, "frequency_penalty": 0.1, "logit_bias": {9: 1}, "min_new_tokens": 30}
    for options in ({}, penalties, {"temperature": 0.3, "top_k": 4, "seed": 1}):
        options |= {"max_new_tokens": 61, "ignore_eos": True, "logprobs": 0}
        for actual, expected in zip(lm.generate(PROMPTS, **options), plain.generate(PROMPTS, **options), strict=True):
            assert (actual.token_ids, actual.text) == (expected.token_ids, expected.text)
            assert_close(actual.logprobs, expected.logprobs)
    assert 0.05 < lm._engine.statistics.accepted_guesses / lm._engine.statistics.guessed_tokens < 0.95


def test_a_draft_changes_no_token(drafted, plain):
    check_unchanged(drafted, plain)
    whole = plain.generate("abc", temperature=1, seed=0, ignore_eos=True, max_new_tokens=40)
    options = {"temperature": 1, "seed": 0, "ignore_eos": True, "stop": whole.text[9:12]}
    assert drafted.generate("abc", **options) == plain.generate("abc", **options)


@pytest.mark.slow
def test_lookup_changes_no_token_on_a_mesh(plamo, plain):
    check_unchanged(load(plamo, draft="lookup", mesh="dp=2,tp=2", **SIZE | {"max_batch_size": 2}), plain)


@pytest.mark.slow
def test_samples_keep_the_models_distribution(plamo, drafted):
    """Three tokens among the best two each: the last two come from steps that check guesses."""
    prompt, count, expected = PROMPTS[1][:4], 800, {(): 1.0}
    for _ in range(3):
        logits = run_reference(plamo, [[*prompt, *path] for path in expected]).logits[:, -1, :TOKENIZER_SIZE]
        expected = {
            (*path, int(token)): chance * float(share)
            for (path, chance), row in zip(expected.items(), logits, strict=True)
            for token, share in zip(np.argsort(-row)[:2], jax.nn.softmax(-np.sort(-row)[:2]), strict=True)
        }
    options = {"temperature": 1, "top_k": 2, "max_new_tokens": 3, "ignore_eos": True}
    replies = drafted.generate([{"prompt": prompt, "seed": seed} for seed in range(count)], **options)
    drawn = [tuple(reply.token_ids) for reply in replies]
    assert set(drawn) == set(expected)
    chi_squared = sum((drawn.count(path) - count * chance) ** 2 / (count * chance) for path, chance in expected.items())
    assert chi_squared < 24.3  # 7 degrees, p = 0.001


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        ([1, 2, 3, 4, 5, 9, 2, 3, 6, 1, 2, 3], [4, 5, 9]),  # the longest match
        ([2, 3, 4, 5, 2, 3, 6, 7, 2, 3], [6, 7, 2]),  # then the latest
        ([8, 8, 8], [8, 8, 8]),
        ([1, 2, 3, 2], []),
        ([1], []),
    ],
)
def test_look_up(ids, expected):
    assert look_up(np.array(ids), 3) == expected


def test_bad_drafts(plamo, tmp_path):
    for options, message in (
        ({"draft_tokens": 3}, "needs a draft"),
        ({"draft": "lookup", "draft_tokens": 16}, "from 1 to 15"),
        ({"draft": tmp_path / "absent"}, "The draft: .*absent"),
        ({"draft": checkpoints.write_plamo(tmp_path / "other", vocab_size=312)}, "312 ids"),
    ):
        with refused(message):
            load(plamo, **options)
