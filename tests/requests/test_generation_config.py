"""Any generation_config.json that transformers loads is loaded, and nothing in it is dropped without a word."""

import json
import math

import pytest

from jaxllm.requests.generation_config import generation_defaults
from jaxllm.requests.options import SamplingOptions
from tests.support.models import load, refused

CONFIG = {"vocab_size": 100, "max_position_embeddings": 4096}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        (dict.fromkeys(["temperature", "top_k", "top_p", "eos_token_id", "do_sample", "num_beams"]), {}),
        ({"temperature": 0.6, "top_p": 0.9}, {"top_p": 0.9}),
        ({"do_sample": True, "temperature": 0, "top_k": 0}, {}),
        ({"do_sample": True, "top_k": -1, "top_p": 1.5}, {"temperature": 1}),
        ({"top_k": 10**12, "top_p": 0}, {"top_p": 1e-9}),
        ({"top_k": 40.0, "stop_strings": "a"}, {"top_k": 40, "stop": ("a",)}),
        ({"max_length": 20, "max_new_tokens": 10**12}, {"max_new_tokens": 10**12}),
        ({"max_length": 4096, "pad_token_id": -1, "bos_token_id": [10**9], "use_cache": False, "own_key": {}}, {}),
    ],
)
def test_values_that_have_a_meaning_are_applied(stated, expected):
    assert generation_defaults(stated, CONFIG, None).options == SamplingOptions(**expected)


@pytest.mark.parametrize(
    "stated",
    [
        {"temperature": -1},
        {"temperature": math.inf},
        {"top_k": 2.5},
        {"top_p": math.nan},
        {"min_p": 2},
        {"repetition_penalty": 0},
        {"stop_strings": [""]},
        {"eos_token_id": "</s>"},
        {"max_length": 20},
        {"guidance_scale": 3},
        {"watermarking_config": {"bias": 2.0}},
    ],
    ids=str,
)
def test_a_value_that_is_not_applied_is_named_and_spoils_no_other(stated):
    with pytest.warns(UserWarning, match=f"generation_config.json sets {next(iter(stated))} to"):
        defaults = generation_defaults({"do_sample": True, "suppress_tokens": [3]} | stated, CONFIG, 2)
    assert (defaults.options, defaults.stop_ids, defaults.suppressed_ids) == (SamplingOptions(temperature=1), {2}, {3})


@pytest.mark.parametrize("ids", [7, 7.0, [7], [[7]], [-1, None, 100, 10**12, 7]])
def test_ids_in_any_spelling_and_only_those_of_the_vocabulary(ids):
    defaults = generation_defaults({"eos_token_id": ids, "suppress_tokens": ids}, {"text_config": CONFIG}, None)
    assert (defaults.stop_ids, defaults.suppressed_ids, defaults.end_id) == ({7}, {7}, 7)


def with_generation_config(folder, **settings):
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return load(folder, max_length=32, max_batch_size=1)


def test_banned_words_are_never_generated(folder):
    def reply(**settings):
        return with_generation_config(folder, **settings).generate([9], max_new_tokens=3, ignore_eos=True).token_ids

    first, second, _ = reply()
    assert first not in reply(bad_words_ids=[[first]])
    assert reply(bad_words_ids=[[9, first]])[0] != first
    banned = reply(bad_words_ids=[[9, first, second], [5, first]])
    assert (banned[0], banned[1] != second) == (first, True)


@pytest.mark.parametrize("stated", [{"force_words_ids": [[5]]}, {"bad_words_ids": [["a"]]}], ids=str)
def test_a_requirement_that_cannot_be_met_stops_generation(folder, stated):
    with pytest.warns(UserWarning, match="does not apply"):
        lm = with_generation_config(folder, **stated)
    with refused(f"sets {next(iter(stated))}, which jaxllm cannot apply"):
        lm.generate([1])


def test_a_checkpoints_minimum_gives_way_to_the_users_maximum():
    options = generation_defaults({"min_new_tokens": 8}, CONFIG, None).options
    assert [options.updated(given).min_new_tokens for given in ({}, {"max_new_tokens": 3})] == [8, 3]


def test_without_the_file_the_bans_of_config_json_hold():
    config = CONFIG | {"bad_words_ids": [[7], [8, 9]]}
    defaults = generation_defaults({}, config, None)
    assert (defaults.suppressed_ids, defaults.rules.bad_words) == ({7}, ((8, 9),))
    assert not generation_defaults({"top_k": 3}, config, None).suppressed_ids
