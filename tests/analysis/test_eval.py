import json

import jax
import numpy as np
import pytest

from jaxllm.analysis.reference import run_reference
from tests.support import checkpoints
from tests.support.models import assert_close, load

SIZE = {"max_batch_size": 4, "max_length": 400}


def reference_logprobs(source, ids):
    return np.asarray(jax.nn.log_softmax(run_reference(source, [ids]).logits[0, :-1]))


@pytest.mark.slow
def test_scores_and_perplexity_equal_the_reference(run, plamo, tmp_path):
    lm = load(plamo, **SIZE)
    texts = [checkpoints.random_ids(1, length)[0].tolist() for length in (1, 65, 400)]
    texts.append([5, *lm.generate([5], max_new_tokens=9, ignore_eos=True).token_ids])
    for ids, scores in zip(texts, lm.score(texts), strict=True):
        expected = reference_logprobs(plamo, ids)
        assert_close(scores.logprobs, expected[np.arange(len(ids) - 1), ids[1:]])
        assert (scores.token_ids, scores.is_greedy) == (ids, (expected.argmax(axis=1) == ids[1:]).tolist())

    documents = ["xyz" * 150, "野家"]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
    long, short = map(lm.tokenizer.encode, documents)
    windows = (long[:400], long[:1] + long[400:], short)
    logprobs = np.concatenate([reference_logprobs(plamo, x)[np.arange(len(x) - 1), x[1:]] for x in windows])
    flags = ("--dtype", "float32", "--mesh", "tp=1", "--max-batch-size", 4, "--max-length", 400, "--json")
    report = json.loads(run("eval", plamo, tmp_path / "a.jsonl", *flags)[1])
    assert (report["tokens"], report["perplexity"]) == (
        len(logprobs),
        pytest.approx(np.exp(-logprobs.mean()), rel=1e-5),
    )


def test_bad_input(run, plamo, tmp_path):
    (tmp_path / "empty.txt").write_text("")
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n{"content": "b"}\n')
    for arguments, message in (
        ((), "Give a FILE or --tasks"),
        ((tmp_path / "empty.txt",), "holds no text"),
        ((tmp_path / "a.jsonl",), 'line 2: expected a string under "text"'),
        ((tmp_path / "a.jsonl", "--limit", 3), "--limit needs --tasks"),
    ):
        assert message in run("eval", plamo, *arguments)[0]
