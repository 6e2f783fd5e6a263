"""Parity on real weights: `pytest --checkpoint PATH`. Without the option it runs on a tiny model."""

import subprocess
import sys

import numpy as np
import pytest

import jaxllm
from jaxllm.analysis.reference import run_reference
from jaxllm.checkpoints.opening import open_source
from tests.support.checkpoints import random_ids
from tests.support.models import assert_close

TOKENS = 24
WINDOW = 8  # far below a real one, so that a short text crosses it


@pytest.fixture(scope="module")
def source(request, plamo):
    return request.config.getoption("--checkpoint") or plamo


@pytest.fixture(scope="module")
def window(source):
    return WINDOW if open_source(source).description.spec.window else None


@pytest.fixture(scope="module")
def lm(source, window):
    return jaxllm.load(source, dtype="float32", max_length=2 * TOKENS, max_batch_size=1, window=window)


@pytest.fixture(scope="module")
def ids(lm):
    return random_ids(1, TOKENS, lm.tokenizer.vocab_size if lm.tokenizer else lm.model.spec.vocab_size)


@pytest.fixture(scope="module")
def expected(source, lm, ids, window, tmp_path_factory):
    opened = open_source(source)
    converted = opened.manifest.weights == "orbax"
    folder = jaxllm.export(source, tmp_path_factory.mktemp("export")) if converted else opened.folder
    return run_reference(folder, ids, window)


def assert_close_for_its_size(actual, expected):
    """Real logits reach the tens and real residuals the thousands, and float32's error grows with them."""
    assert_close(actual, expected, 1e-4 * max(1, np.abs(expected).max()))


def test_each_block(lm, ids, expected):
    for actual, wanted in zip(lm.block_outputs(ids), expected.block_outputs, strict=True):
        assert_close_for_its_size(actual, wanted)


def test_logits(lm, ids, expected):
    assert_close_for_its_size(lm.logits(ids), expected.logits)


def test_chunked_prefill_and_decode(lm, ids, expected):
    cache = jaxllm.init_cache(lm.model, 1, TOKENS)
    logits, cache = jaxllm.prefill(lm.model, cache, ids[:, :13], chunk_size=8)
    for position in range(13, TOKENS):
        assert_close_for_its_size(logits, expected.logits[:, position - 1])
        logits, cache = jaxllm.decode(lm.model, cache, ids[:, position])


@pytest.mark.exhaustive
def test_the_option_takes_a_path_outside_the_checkout(request, plamo):
    command = [sys.executable, "-m", "pytest", "-q", "--collect-only", "--checkpoint", plamo]
    listed = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True, check=True).stdout
    assert {line.split("::")[0] for line in listed.splitlines() if "::" in line} == {"tests/parity/test_checkpoint.py"}
