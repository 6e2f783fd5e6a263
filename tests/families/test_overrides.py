import json
import warnings

import numpy as np
import pytest

import jaxllm
from jaxllm.checkpoints.opening import open_config
from jaxllm.families.overrides import check_unread_keys, overridden
from jaxllm.families.presets import config_path, preset_names
from jaxllm.requests.generation_config import generation_defaults
from tests.support.checkpoints import GEMMA, LLAMA, PLAMO, random_ids
from tests.support.models import assert_close, cached_logits, refused

IDS = random_ids(1, 8)
ONE_PERIOD = PLAMO | {"num_hidden_layers": 2}
SWITCHES = {
    "qk_norm": False,
    "post_norms": False,
    "value_norm": True,
    "norm_offsets": False,
    "local_attention": False,
    "rope": False,
    "activation": "gelu_tanh",
    "attention_scale": 2,
    "embedding_scale": 3.0,
    "logit_cap": 0.5,
}


def model(config=ONE_PERIOD, **overrides):
    return jaxllm.random_model(config, mesh="tp=1", max_length=16, overrides=overrides)


@pytest.fixture(scope="module")
def stock():
    return model().logits(IDS)


@pytest.mark.parametrize("name", [x if x == "qk_norm" else pytest.param(x, marks=pytest.mark.slow) for x in SWITCHES])
def test_each_switch_changes_the_logits(stock, name):
    assert np.abs(model(**{name: SWITCHES[name]}).logits(IDS) - stock).max() > 1e-3


def test_all_switches_together_decode_as_they_run():
    lm = model(**SWITCHES)
    assert not [path for path in lm.model.values() if "query_norm" in path or "post_" in path]
    assert_close(cached_logits(lm.model, IDS, 6), np.asarray(lm.logits(IDS))[:, 5:])


def test_a_norm_can_be_added_to_a_family_without_one():
    assert "blocks.0.attention.key_norm.weight" in model(LLAMA, qk_norm=True).model.values()


def test_a_switch_reaches_every_part_of_a_layer():
    layer = overridden(open_config("gemma4-26b-a4b"), {"activation": "silu"}, None).spec.layers[0]
    assert (layer.mlp.activation, layer.experts.activation) == ("silu", "silu")
    layer = overridden(open_config("plamo3-2b"), {"norm_offsets": False}, None).spec.layers[0]
    assert [norm.offset for norm in layer.norms.values()] == [0] * 6


def test_keys_of_the_config_can_be_overridden_and_exported(tmp_path):
    lm = model(intermediate_size=16, window_size=3, sliding_window_pattern=2)
    assert (lm.model.spec.layers[0].mlp.width, lm.model.spec.window) == (16, 3)
    assert open_config(jaxllm.export(lm, tmp_path / "out")).spec == lm.model.spec
    nested = open_config({"model_type": "gemma4", "text_config": GEMMA})
    assert overridden(nested, {"hidden_size": 16}, None).spec.dim == 16
    with refused("overrides has qk_norm=False"):
        jaxllm.export(model(qk_norm=False), tmp_path / "ablated")


@pytest.mark.parametrize(
    ("config", "overrides", "message"),
    [
        (PLAMO, {"use_qk_norm": False}, "use_qk_norm=False changes nothing.*qk_norm"),
        (PLAMO, {"sliding_window": 2}, "sliding_window=2 changes nothing"),
        (PLAMO, {"qk_norm": "no"}, "qk_norm is 'no'"),
        (PLAMO, {"hidden_size": -1}, "hidden_size is -1"),
        (LLAMA, {"local_attention": True}, "can only be switched off"),
        (PLAMO | {"use_qk_norm": False}, {}, r"no key use_qk_norm. Give overrides=\{'qk_norm': False\}"),
    ],
)
def test_nothing_is_ignored(config, overrides, message):
    with refused(message):
        model(config, **overrides)


def test_a_key_that_the_family_does_not_read_is_named():
    with pytest.warns(UserWarning, match="does not read these keys of the config: mlp_bias, hiden_size"):
        model(ONE_PERIOD | {"mlp_bias": True, "hiden_size": 8})


@pytest.mark.parametrize("name", preset_names())
def test_presets_have_no_such_key(name):
    with warnings.catch_warnings(action="error"):
        check_unread_keys(json.loads(config_path(name).read_text()), refuse_switches=True)


@pytest.mark.parametrize("config", [ONE_PERIOD, {"model_type": "gemma4", "text_config": GEMMA, "eos_token_id": 1}])
def test_an_override_sets_the_stop_ids(config):
    described = overridden(open_config(config), {"eos_token_id": [5, 7], "pad_token_id": 0}, None)
    assert generation_defaults({}, described.portable_config, None).stop_ids == {5, 7}
