"""Adapters with random values, as a run and as PEFT writes them."""

import json
from dataclasses import replace
from unittest import mock

import jax
import numpy as np
import optax
from safetensors.numpy import save_file

from jaxllm import training
from jaxllm.kernels.low_rank import base_of
from jaxllm.spec.storage import Storage
from tests.support.models import load


def write_lora_run(base, folder, **options):
    state, rng = (
        training.init_state(load(base), optax.sgd(0.1), lora=training.Lora(**options)),
        np.random.default_rng(0),
    )
    params = {
        path: jax.device_put(rng.normal(0, 0.1, value.shape).astype(np.float32), value.sharding)
        for path, value in state.params.items()
    }
    state = replace(state, params=params)
    training.save(state, folder)
    return state


def write_peft(folder, base, tensors, **config):
    folder.mkdir(exist_ok=True)
    usual = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "base_model_name_or_path": base and str(base)}
    (folder / "adapter_config.json").write_text(json.dumps(usual | config))
    save_file({f"base_model.model.{key}": x for key, x in tensors.items()}, folder / "adapter_model.safetensors")
    return folder


def random_factors(module, outputs, inputs, rank=2):
    rng = np.random.default_rng(0)
    shapes = {f"{module}.lora_A.weight": (rank, inputs), f"{module}.lora_B.weight": (outputs, rank)}
    return {key: rng.normal(0, 0.2, shape).astype(np.float32) for key, shape in shapes.items()}


def without_adapters(model):
    return model.with_values({path: base_of(value) for path, value in model.values().items()})


def kept_apart():
    """Has float32 models keep their adapters apart too, so that a test can compare that arithmetic closely."""
    return mock.patch.object(Storage, "merges_exactly", return_value=False)
