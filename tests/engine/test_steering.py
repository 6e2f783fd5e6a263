"""Several replies, beams, biases and constraints, through the engine and against the NumPy reference."""

import re

import jax
import numpy as np
import pytest

from jaxllm.analysis.reference import run_reference
from tests.support import checkpoints
from tests.support.chips import load_as
from tests.support.engine import LAUNCH, compilations, programs_run, wait_until_compiled
from tests.support.models import assert_close, load, refused
from tests.support.steering import SCHEMAS, count_valid
from tests.support.tokenizers import write_kind

SIZE = {"max_batch_size": 4, "max_length": 400}
PROMPT = checkpoints.random_ids(1, 11)[0].tolist()
KNOWN = checkpoints.FIRST_BYTE_ID + 256 + len(checkpoints.PIECES)
SAMPLED = {"max_new_tokens": 8, "temperature": 1.5, "seed": 7}
MIXED = [
    {"prompt": PROMPT * 23, "num_beams": 3, "n": 2, "max_new_tokens": 9, "repetition_penalty": 1.3},
    {"prompt": PROMPT * 3, "max_new_tokens": 20, "ignore_eos": True},
    {"prompt": "ab", "json_schema": SCHEMAS[0], "temperature": 1, "seed": 1},
    {"prompt": PROMPT, "n": 3, "repetition_penalty": 2, **SAMPLED},
    {"prompt": PROMPT, "frequency_penalty": 2, "min_new_tokens": 3, "max_new_tokens": 9},
    {"prompt": PROMPT, "min_new_tokens": 2, "max_new_tokens": 12},
]


@pytest.fixture(scope="module")
def lm(plamo):
    return load(plamo, **SIZE)


def logprobs_after(source, texts):
    return np.asarray(jax.nn.log_softmax(run_reference(source, texts).logits[:, -1]))[:, :KNOWN]


def searched(source, prompt, width, limit, stops, length_penalty=1.0):
    """A beam search over the whole vocabulary, without a cache. It gives the finished replies, the best first."""
    beams, finished = [(0.0, [])], []
    for length in range(1, limit + 1):
        totals = logprobs_after(source, [prompt + x for _, x in beams]) + [[score] for score, _ in beams]
        order = np.argsort(-totals, axis=None)
        ranked = [(totals.flat[at], [*beams[at // KNOWN][1], int(at % KNOWN)]) for at in order]
        ended = [(s / length**length_penalty, x) for s, x in ranked[:width] if x[-1] in stops or length == limit]
        finished = sorted(finished + ended, reverse=True)[:width]
        beams = [(score, x) for score, x in ranked if x[-1] not in stops][:width]
        if len(finished) == width and beams[0][0] / length**length_penalty <= finished[-1][0]:
            break
    return [ids for _, ids in finished]


def assert_beams_equal_a_search_without_a_cache(source, lm):
    plain = searched(source, PROMPT, 4, 10, ())
    assert plain[0] != lm.generate(PROMPT, max_new_tokens=10, ignore_eos=True).token_ids
    stops = [plain[0][3], plain[-1][6], *lm.stop_ids]
    cases = [(penalty, width) for penalty, width in ((1, 4), (0, 2), (2.5, 3))]
    records = [{"prompt": PROMPT, "num_beams": width, "n": width, "length_penalty": x} for x, width in cases]
    found = lm.generate(records, max_new_tokens=10, stop_token_ids=stops)
    assert [[x.token_ids for x in own] for own in found] == [
        searched(source, PROMPT, k, 10, stops, x) for x, k in cases
    ]
    assert lm.generate(PROMPT, num_beams=4, max_new_tokens=10, ignore_eos=True).token_ids == plain[0]


def test_beams_past_the_window(plamo, lm):
    assert_beams_equal_a_search_without_a_cache(plamo, lm)
    best = lm.generate(PROMPT, num_beams=3, max_new_tokens=6, logprobs=2, repetition_penalty=1.5)
    assert_close(best.logprobs, lm.score(PROMPT + best.token_ids).logprobs[-6:])
    assert [len(top) for top in best.top_logprobs] == [2] * 6


def test_ranking_beams_sorts_no_vocabulary(lm):
    with programs_run() as programs:
        lm.generate(PROMPT, num_beams=4, max_new_tokens=2)
    # Sampling filters do sort, in a branch that greedy decoding skips.
    with programs_run() as plain:
        lm.generate(PROMPT, max_new_tokens=2)
    assert programs - plain
    assert not any(" sort(" in program.as_text() for program in programs - plain)


@pytest.mark.slow
def test_beams_on_eight_devices_that_each_hold_only_some_of_them(plamo):
    assert_beams_equal_a_search_without_a_cache(plamo, load(plamo, mesh="dp=4,tp=2", **SIZE))


def test_beams_keep_to_a_constraint_and_end_at_a_stop_string(lm):
    found = lm.generate("ab", num_beams=4, n=4, regex="[xyz]{3}|野家")
    assert len({tuple(x.token_ids) for x in found}) == 4
    assert all(re.fullmatch("[xyz]{3}|野家", x.text) and x.finish_reason == "stop" for x in found)
    cut = lm.generate("ab", num_beams=2, regex="[xy]{4}zz[xy]{40}", stop="zz")
    assert (len(cut.text), len(cut.token_ids), cut.finish_reason) == (4, 6, "stop")


@pytest.mark.parametrize("prompt", [PROMPT, [1]], ids=["past the window", "only a stop id"])
def test_n_prefills_once_and_each_reply_is_that_of_its_own_seed(lm, prompt):
    options, before = SAMPLED | {"repetition_penalty": 2}, lm._engine.statistics.prefill_tokens
    replies = lm.generate(prompt, n=4, **options)
    assert lm._engine.statistics.prefill_tokens - before == len(prompt)
    assert len({tuple(reply.token_ids) for reply in replies}) == 4
    assert replies == [lm.generate(prompt, **options | {"seed": 7 + (choice << 48)}) for choice in range(4)]
    assert lm.generate([prompt], n=6, **options)[0][:4] == replies  # more than there are slots
    assert len({reply.text for reply in lm.generate(prompt, n=3, seed=0, max_new_tokens=8)}) == 3


def test_biases_and_penalties_equal_the_reference(plamo, lm):
    bias = dict(enumerate(np.random.default_rng(0).normal(size=KNOWN).tolist())) | {1: -100, 40: 9}
    options = {"logit_bias": bias, "presence_penalty": 1.5, "frequency_penalty": 2, "max_new_tokens": 16}
    ids = lm.generate(PROMPT, **options).token_ids
    logits = run_reference(plamo, [PROMPT + ids]).logits[0, len(PROMPT) - 1 : -1, :KNOWN]
    counts = np.stack([np.bincount(ids[:at], minlength=KNOWN) for at in range(16)])
    assert ids == (logits + list(bias.values()) - 1.5 * (counts > 0) - 2 * counts).argmax(axis=1).tolist()
    assert 1 < ids.count(40) < 16


@pytest.mark.parametrize("options", [{"presence_penalty": 1}, {"logit_bias": {40: 1}}, {"min_new_tokens": 9}], ids=str)
def test_penalties_do_not_wait_for_the_host(lm, monkeypatch, options):
    engine, launch, unread = lm._engine, getattr(*LAUNCH), []
    (group,) = engine.groups_for([PROMPT], [{"max_new_tokens": 9, "ignore_eos": True} | options])

    def watched(*arguments):
        unread.append(group.first.sampled - len(group.first.reply))
        return launch(*arguments)

    monkeypatch.setattr(*LAUNCH, watched)
    with engine.running([group]):
        engine.result(group)
    assert set(unread[unread.index(2) :]) == {2}  # each program's own token, and that of the step before


def test_stop_ids_and_min_new_tokens(lm):
    free = lm.generate(PROMPT, ignore_eos=True, **SAMPLED).token_ids
    stopped = lm.generate(PROMPT, stop_token_ids=[free[2]], ignore_eos=True, **SAMPLED)
    assert (stopped.token_ids, stopped.finish_reason) == (free[:3], "stop")
    eager = {"logit_bias": {lm.stop_ids[0]: 100}}
    assert [len(lm.generate(PROMPT, min_new_tokens=least, **eager).token_ids) for least in (0, 5)] == [1, 6]
    assert lm.generate("a", regex="(xz){9}", stop="z", min_new_tokens=4).text == "xzxzx"


@pytest.mark.exhaustive
def test_two_hundred_sampled_replies_fit_their_schemas(lm):
    for schema in SCHEMAS:
        replies = lm.generate("ab", json_schema=schema, n=100, seed=0, max_new_tokens=120)
        assert count_valid(replies, schema) > 80
        assert len({reply.text for reply in replies}) > 40


def test_a_regex_ends_at_a_stop_id_only_where_it_may(lm):
    reply = lm.generate("a", regex=r"[0-9]{3}-[0-9]+", logit_bias={lm.stop_ids[0]: 100})
    assert re.fullmatch(r"\d{3}-\d", reply.text) and reply.token_ids[-1] == lm.stop_ids[0]
    exact = lm.generate("a", regex="[xy]{3}", max_new_tokens=3, ignore_eos=True)
    assert (len(exact.text), exact.finish_reason) == (3, "stop")


def test_a_records_constraint_and_beams_displace_the_common_options(lm):
    records = [{"regex": "x"}, {"response_format": {"type": "text"}}, {"num_beams": 2}]
    replies = lm.generate([{"prompt": "a", **own} for own in records], json_schema={"const": 7}, **SAMPLED)
    assert [reply.text for reply in replies] == ["x", lm.generate("a", **SAMPLED).text, "7"]


@pytest.mark.slow
def test_beams_see_a_stop_string_as_the_text_has_it(tmp_path):
    """This tokenizer turns a whole run of bytes into U+FFFD if one is invalid, and then the stop is not in the text."""
    lm = load(write_kind(checkpoints.write_llama(tmp_path, vocab_size=325), "byte_fallback"), max_batch_size=2)
    options = {"logit_bias": {0xFF: 90, 0x17: 80}, "frequency_penalty": 20, "max_new_tokens": 4, "stop": "\x17"}
    reply = lm.generate("a", num_beams=2, length_penalty=-1, **options | {"min_new_tokens": 1})
    assert (len(reply.token_ids), "\x17" in reply.text) == (4, False)


def test_no_stop_cuts_json_short(lm):
    stops = {"stop": ".", "stop_token_ids": lm.tokenizer.encode("x", add_special_tokens=False)}
    assert lm.generate("a", json_schema={"const": "x. y"}, **stops).text == '"x. y"'


@pytest.mark.warm_up
def test_a_mixed_batch_equals_each_alone_and_compiles_nothing_more(plamo):
    lm = load(plamo, **SIZE)
    alone = [lm.generate(record) for record in MIXED]
    wait_until_compiled(lm)
    with compilations() as events:
        assert lm.generate(MIXED) == alone
    assert events == []


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["lookup", "draft", "gpu"])
def test_speculation_prefix_reuse_and_a_gpus_shapes_change_no_reply(plamo, lm, monkeypatch, kind):
    options = SIZE | {"prefix_cache_gib": 0.002}
    if kind == "gpu":
        other = load_as("gpu", plamo, monkeypatch, mesh="dp=2", **options | {"max_batch_size": 8})
    else:
        other = load(plamo, draft=plamo if kind == "draft" else kind, **options)
    expected = lm.generate(MIXED)
    assert other.generate(MIXED * 2) == expected * 2
    assert kind == "gpu" or other._engine.statistics.guessed_tokens
    for reply in expected[0]:  # a lane's row holds some other beam than its reply, in which a block ends
        longer = MIXED[0]["prompt"] + reply.token_ids
        assert other.generate(longer, max_new_tokens=3) == lm.generate(longer, max_new_tokens=3)


def test_a_dropped_group_frees_its_slots(lm):
    engine = lm._engine
    with engine.running(engine.groups_for([PROMPT * 30, PROMPT], [{"num_beams": 3}, {"n": 9}])):
        engine.step()
    assert lm.generate(PROMPT, n=4, **SAMPLED)[3].token_ids


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"num_beams": 5}, "Raise max_batch_size"),
        ({"num_beams": 2, "n": 3}, "finds no more"),
        ({"num_beams": 2, "temperature": 0.7}, "does not sample"),
        ({"length_penalty": 2}, "needs num_beams"),
        ({"min_new_tokens": 300}, "max_new_tokens 256"),
        ({"logit_bias": {KNOWN: 1}}, "logit_bias has the id"),
        ({"stop_token_ids": [9999]}, "stop_token_ids has the id"),
        ({"regex": "a", "json_schema": {}}, "not both"),
        ({"response_format": {"type": "yaml"}}, "response_format must be"),
        ({"tools": [{"name": "f"}]}, "needs a chat"),
        ({"temprature": 1}, 'Did you mean "temperature"'),
        ({"guided_json": {}}, 'is called "json_schema"'),
        ({"no_repeat_ngram_size": 2}, "would change the answer"),
    ],
    ids=str,
)
def test_a_record_that_cannot_be_followed_is_refused(lm, options, cause):
    with refused(f"Prompt 2: .*{cause}"):
        lm.generate(["a", {"prompt": "b", **options}])
