import gc
import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import jax
import numpy as np
import pytest

from jaxllm.analysis.reference import run_reference
from jaxllm.engine.scheduler import TokenChunk
from tests.support import checkpoints
from tests.support.chips import load_as
from tests.support.engine import LAUNCH, compilations, wait_until_compiled
from tests.support.models import assert_close, load, refused

SIZE = {"max_batch_size": 4, "max_length": 400}
PROMPTS = [checkpoints.random_ids(1, length, seed=length)[0].tolist() for length in (1, 5, 17, 300, 64, 65, 2)]
TOKENIZER_SIZE = checkpoints.FIRST_BYTE_ID + 256 + len(checkpoints.PIECES)
SAMPLED = {"max_new_tokens": 12, "temperature": 1.5, "seed": 7, "ignore_eos": True}


@pytest.fixture(scope="module")
def lm(plamo):
    return load(plamo, **SIZE)


def reference_logits(source, prompt, completion):
    return run_reference(source, [prompt + completion.token_ids]).logits[0, len(prompt) - 1 : -1]


def test_greedy_batches_equal_the_reference_also_in_used_slots(plamo, lm):
    completions = lm.generate(PROMPTS, max_new_tokens=9, ignore_eos=True, logprobs=3)
    for prompt, completion in zip(PROMPTS, completions, strict=True):
        logprobs = np.asarray(jax.nn.log_softmax(reference_logits(plamo, prompt, completion)))
        assert completion.token_ids == logprobs[:, :TOKENIZER_SIZE].argmax(-1).tolist()
        assert (len(completion.token_ids), completion.finish_reason) == (9, "length")
        assert_close(completion.logprobs, logprobs[np.arange(9), completion.token_ids])
        assert [list(top) for top in completion.top_logprobs] == np.argsort(-logprobs)[:, :3].tolist()


def test_seeded_sampling_is_the_same_batched_alone_and_on_eight_devices(plamo, lm):
    options = SAMPLED | {"repetition_penalty": 1.5, "top_k": 50}
    batched = lm.generate(PROMPTS, **options)
    assert batched == [lm.generate(prompt, **options) for prompt in PROMPTS]
    assert batched == load(plamo, mesh="dp=2,tp=4", **SIZE).generate(PROMPTS, **options)
    assert batched != lm.generate(PROMPTS, **options | {"seed": 8})
    first, second = lm.generate(["a", "a"], **options | {"seed": None})
    assert first != second


def test_repetition_penalty_counts_the_prompt_and_the_reply(plamo, lm):
    prompt = PROMPTS[2]
    completion = lm.generate(prompt, max_new_tokens=20, repetition_penalty=3, ignore_eos=True)
    for step, logits in enumerate(reference_logits(plamo, prompt, completion)):
        seen = np.unique(prompt + completion.token_ids[:step])
        logits[seen] = np.minimum(logits[seen] / 3, logits[seen] * 3)
        assert completion.token_ids[step] == logits[:TOKENIZER_SIZE].argmax()


@pytest.mark.warm_up
@pytest.mark.parametrize("chip", ["cpu", "gpu", "tpu"])
def test_nothing_compiles_after_the_first_request(plamo, monkeypatch, chip):
    if chip == "cpu":
        lm, prompts = load(plamo, **SIZE), PROMPTS
    else:  # these have more shapes, so they get a small engine
        lm, prompts = load_as(chip, plamo, monkeypatch, max_batch_size=2, max_length=64), [x[:40] for x in PROMPTS]
    lm.generate("a", max_new_tokens=1)
    wait_until_compiled(lm)
    with compilations() as events:
        for count in (1, 2, 7):
            lm.generate(prompts[:count], max_new_tokens=6, temperature=count, top_k=count, top_p=1 / count, seed=count)
        assert events == []
        jax.jit(lambda x: x + 1)(1)
        assert events


@pytest.mark.warm_up
def test_hidden_states_and_scores_compile_nothing_for_a_new_length(plamo):
    lm, ids = load(plamo, **SIZE), checkpoints.random_ids(5, 400)
    lm.hidden_states(ids[:1, :3])
    lm.score(ids[0, :3])
    wait_until_compiled(lm)
    with compilations() as events:
        hidden = lm.hidden_states(ids, [400, 1, 129, 64, 7])
        lm.score(PROMPTS)
    assert not [name for name in events if "mlir" in name]
    is_real = np.arange(400)[:, None] < np.array([400, 1, 129, 64, 7])[:, None, None]
    assert_close(hidden, np.where(is_real, lm.model.hidden_states(ids), 0))
    with refused("401 tokens.*Raise max_length"):
        lm.hidden_states([[5] * 401])


def test_stop_ids(folder, lm):
    free = lm.generate("abc", **SAMPLED).token_ids
    # The prompt holds the BOS, which is also a stop id.
    checkpoints.edit_json(folder / "generation_config.json", eos_token_id=[1, free[4]])
    completion = load(folder, **SIZE).generate("abc", **SAMPLED | {"ignore_eos": False})
    assert (completion.token_ids, completion.finish_reason) == (free[:5], "stop")
    assert completion.text == lm.tokenizer.decode(free[:4])


def test_stop_strings_and_streaming(lm):
    options = SAMPLED | {"max_new_tokens": 60}
    whole = lm.generate("abc", **options)
    assert whole.text == lm.tokenizer.decode(whole.token_ids) == "".join(lm.stream("abc", **options))
    stop = whole.text[20:23]
    stopped = lm.generate("abc", stop=stop, **options)
    assert (stopped.text, stopped.finish_reason) == (whole.text.split(stop)[0], "stop")
    assert "".join(lm.stream("abc", stop=[stop], **options)) == stopped.text


def test_interleaved_and_abandoned_streams(lm):
    expected = [completion.text for completion in lm.generate(PROMPTS, **SAMPLED)]
    abandoned = [lm.stream("a", **SAMPLED | {"max_new_tokens": 390}) for _ in range(4)]
    for stream in abandoned:
        next(stream)
    for stream in abandoned:
        stream.close()
    before = lm._engine.statistics.decode_tokens
    rounds = itertools.zip_longest(*(lm.stream(prompt, **SAMPLED) for prompt in PROMPTS), fillvalue="")
    assert ["".join(pieces) for pieces in zip(*rounds, strict=True)] == expected
    assert lm._engine.statistics.decode_tokens - before == len(PROMPTS) * 11


def test_a_dropped_engine_frees_its_cache_without_the_collector(lm):
    """A loop that trains and generates makes an engine for each new set of weights."""
    lm.generate("a", repetition_penalty=2, max_new_tokens=2)  # so that the copy traces nothing
    copy = lm.with_weights(lm.model)
    copy.generate("a", repetition_penalty=2, max_new_tokens=2)
    runner = weakref.ref(copy._engine._dispatcher.runner)
    gc.disable()
    try:
        del copy
        assert runner() is None
    finally:
        gc.enable()


def test_threads_share_the_engine(lm):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda prompt: lm.generate(prompt, **SAMPLED), PROMPTS)) == lm.generate(PROMPTS, **SAMPLED)


@pytest.mark.parametrize("place", ["before launch", "text", "device"])
def test_a_failure_spares_the_other_requests(lm, monkeypatch, place):
    """A program that fails takes the cache with it, and so every sequence that is running."""
    engine, expected = lm._engine, lm.generate("a", **SAMPLED)
    running, bad, beside, waiting = engine.groups_for([*"abaa"], [SAMPLED, SAMPLED | {"n": 2}, SAMPLED, SAMPLED])
    targets = {"before launch": (TokenChunk, "tokens"), "text": (bad.first._reader, "push"), "device": LAUNCH}

    def fail(first, *_, tokens=TokenChunk.tokens, **__):
        if isinstance(first, TokenChunk) and first.sequence is not bad.first:
            return tokens(first)
        raise MemoryError

    with engine.running([running]):
        engine.step()
        with engine.running([bad, beside, waiting]):
            with monkeypatch.context() as patch, pytest.raises(MemoryError) if place == "device" else nullcontext():
                patch.setattr(*targets[place], fail)
                while not bad.first.done:
                    engine.step()
            assert "MemoryError" in str(bad.first.error)
            for other in (running, beside):
                assert other.first.error if place == "device" else engine.result(other) == expected
            assert engine.result(waiting) == expected


@pytest.mark.parametrize("launches", [0, 1, 3])
def test_it_recovers_from_an_interrupt(lm, monkeypatch, launches):
    expected, launch, count = lm.generate("a", **SAMPLED), getattr(*LAUNCH), itertools.count()

    def interrupt(*arguments):
        if next(count) == launches:
            raise KeyboardInterrupt
        return launch(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(*LAUNCH, interrupt)
        lm.generate("a", **SAMPLED)
    assert lm.generate("a", **SAMPLED) == expected


def test_ids_beyond_the_tokenizer_are_never_sampled(lm):
    completions = lm.generate(["a"] * 4, max_new_tokens=100, temperature=100, ignore_eos=True)
    assert max(max(completion.token_ids) for completion in completions) < TOKENIZER_SIZE < lm.model.spec.vocab_size


def test_limits(lm):
    full = lm.generate([5] * 397, max_new_tokens=50, ignore_eos=True)
    assert (len(full.token_ids), full.finish_reason) == (3, "length")
    assert lm.generate("a", max_new_tokens=0).token_ids == []
    assert lm.generate([]) == []


def test_chat_equals_its_rendered_prompt(lm):
    rendered = "<|plamo:bos|><|plamo:tag|>user<|plamo:msg|>abc<|plamo:tag|>assistant<|plamo:msg|>"
    assert lm.chat([{"role": "user", "content": "abc"}], **SAMPLED) == lm.generate(rendered, **SAMPLED)


def test_weights_with_nan_give_an_error_and_no_tokens(folder):
    checkpoints.edit_tensors(folder, {"model.norm.weight": np.full(32, np.nan, np.float32)})
    with refused("not finite"):
        load(folder, **SIZE).generate("a")


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        ("", "empty"),
        (["a", []], "Prompt 2: .*empty"),
        ([[304]], "304 is out of range"),
        ([[-1]], "-1 is out of range"),
        ([[1.5]], "integers"),
        (None, "integers"),
        ([[5] * 500], "500 tokens.*400.*Raise max_length"),
        ([[5] * 2000], "2000 tokens.*400.*1024"),
        ("\ud800", "not valid Unicode"),
    ],
)
def test_bad_prompts(lm, prompts, message):
    with refused(message):
        lm.generate(prompts)
