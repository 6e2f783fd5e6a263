"""float32 against the NumPy float64 reference."""

from dataclasses import replace

import jax
import numpy as np
import pytest

import jaxllm
from jaxllm import families
from jaxllm.analysis import reference
from jaxllm.analysis.reference import run_reference
from jaxllm.families import plamo3
from tests.support.checkpoints import (
    GEMMA_VARIANTS,
    LLAMA_VARIANTS,
    PLAMO_VARIANTS,
    random_ids,
    write_gemma,
    write_llama,
    write_plamo,
)
from tests.support.dense import FAMILIES, write_dense
from tests.support.models import assert_close, load

IDS = random_ids(2, 40)
CASES = {name: (write_plamo, changes) for name, changes in PLAMO_VARIANTS.items()}
CASES |= {f"llama: {name}": (write_llama, changes) for name, changes in LLAMA_VARIANTS.items()}
CASES |= {f"gemma: {name}": (write_gemma, changes) for name, changes in GEMMA_VARIANTS.items()}


@pytest.mark.parametrize("case", CASES)
def test_logits_match_read_directly_and_after_conversion(tmp_path, case):
    write, changes = CASES[case]
    source = write(tmp_path / "source", shards=3, **changes)
    expected = run_reference(source, IDS).logits
    for location in (source, jaxllm.convert(source, tmp_path / "converted")):
        logits = load(location).logits(IDS)
        assert logits.dtype == np.float32
        assert_close(logits, expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_gemma3_mistral_and_qwen(tmp_path, family):
    source = write_dense(tmp_path, FAMILIES[family])
    assert_close(load(source).logits(IDS), run_reference(source, IDS).logits)


def test_block_outputs_come_in_layer_order_with_a_leftover_layer(tmp_path):
    source = write_plamo(tmp_path, num_hidden_layers=5)
    assert_close(load(source).block_outputs(IDS), run_reference(source, IDS).block_outputs)


def test_every_family_has_a_reference():
    assert reference._FAMILIES.keys() == families._FAMILIES.keys()


def test_window_override(plamo):
    assert_close(load(plamo, window=7).logits(IDS), run_reference(plamo, IDS, window=7).logits)


@pytest.mark.parametrize("fault", ["norm offset", "window", "rounded YaRN ramp"])
def test_the_comparison_sees_a_planted_fault(plamo, monkeypatch, fault):
    block, rope = plamo3.BlockSpec, plamo3.rope_spec
    patches = {
        "norm offset": ("BlockSpec", lambda *a, **k: replace(block(*a, **k), post_mlp_norm=k["post_attention_norm"])),
        "window": ("_sees_one_more_key", lambda *_: True),
        "rounded YaRN ramp": ("rope_spec", lambda values, *rest: rope(values | {"truncate": True}, *rest)),
    }
    monkeypatch.setattr(plamo3, *patches[fault])
    assert np.abs(load(plamo).logits(IDS) - run_reference(plamo, IDS).logits).max() > 1e-3


def test_bfloat16_stays_near_float32_with_and_without_the_cache(plamo):
    lm, expected = load(plamo, dtype="bfloat16"), run_reference(plamo, IDS).logits
    assert {leaf.dtype.name for leaf in jax.tree.leaves(lm.model)} == {"bfloat16"}
    _, cache = jaxllm.prefill(lm.model, jaxllm.init_cache(lm.model, 2, 64), IDS[:, :-1])
    cached, _ = jaxllm.decode(lm.model, cache, IDS[:, -1])
    # BF16 keeps 8 bits, so each rounding adds about 0.3%, and there are some tens of them.
    for actual, wanted in ((lm.logits(IDS), expected), (cached, expected[:, -1])):
        assert np.linalg.norm(actual - wanted) < 0.03 * np.linalg.norm(wanted)
