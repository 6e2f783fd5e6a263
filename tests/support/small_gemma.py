"""Tiny random checkpoints in the layout of Gemma 4 E2B and E4B."""

import ml_dtypes
import numpy as np

from tests.support.checkpoints import GEMMA, changed, gemma_shapes, random_tensors, write_checkpoint

ROOT = "model.language_model"
# Both segments repeat, so each is scanned, and layers 2 and 3 lend from the second entries of their stacks.
SMALL_GEMMA = changed(GEMMA, {"attention_k_eq_v": None, "num_global_key_value_heads": None}) | {
    "num_hidden_layers": 8,
    "layer_types": ["sliding_attention", "full_attention"] * 4,
    "num_kv_shared_layers": 4,
    "use_double_wide_mlp": True,
    "num_key_value_heads": 2,
    "hidden_size_per_layer_input": 12,
    "vocab_size_per_layer_input": 96,
    "rms_norm_eps": 1e-3,  # large enough that a factor before a norm shows
}
SHALLOW = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
}
VARIANTS = {
    "as E2B": {},
    "as E4B, with a period that the sharing cuts": {"use_double_wide_mlp": False, "num_kv_shared_layers": 3},
    "only per-layer inputs": SHALLOW | {"num_kv_shared_layers": 0},
    "only sharing, of values from keys": SHALLOW
    | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
}
# A few of the towers' tensors, some of them scalars.
TOWERS = {
    "model.vision_tower.encoder.layers.0.self_attn.q_proj.linear.weight": (8, 8),
    "model.vision_tower.encoder.layers.0.self_attn.q_proj.input_min": (),
    "model.audio_tower.layers.0.lconv1d.depthwise_conv1d.weight": (8, 1, 5),
    "model.audio_tower.layers.0.lconv1d.linear_end.output_max": (),
    "model.embed_vision.embedding_projection.weight": (32, 8),
    "model.embed_audio.embedding_projection.weight": (32, 8),
}


def write_small_gemma(folder, *, released=True, towers=False, shards=1, **changes):
    """A release stores keys' and values' weights for the sharing layers too. A newer save does not."""
    text = changed(SMALL_GEMMA, changes)
    dim, width, count = (text[key] for key in ("hidden_size", "hidden_size_per_layer_input", "num_hidden_layers"))
    shapes = gemma_shapes(text, ROOT)
    for layer in range(count - text["num_kv_shared_layers"], count):
        at, rows = f"{ROOT}.layers.{layer}", text["intermediate_size"] * (1 + text["use_double_wide_mlp"])
        shapes |= {f"{at}.mlp.{name}_proj.weight": (rows, dim) for name in ("gate", "up")}
        shapes[f"{at}.mlp.down_proj.weight"] = (dim, rows)
        for name in () if released else ("k_proj", "v_proj", "k_norm"):
            shapes.pop(f"{at}.self_attn.{name}.weight", None)
    if width:
        shapes[f"{ROOT}.embed_tokens_per_layer.weight"] = (text["vocab_size"], count * width)
        shapes[f"{ROOT}.per_layer_model_projection.weight"] = (count * width, dim)
        shapes[f"{ROOT}.per_layer_projection_norm.weight"] = (width,)
        own = {"per_layer_input_gate": (width, dim), "per_layer_projection": (dim, width)}
        own["post_per_layer_input_norm"] = (dim,)
        shapes |= {f"{ROOT}.layers.{layer}.{name}.weight": own[name] for layer in range(count) for name in own}
    tensors = random_tensors(shapes, 1.0, ml_dtypes.bfloat16)
    config = {"model_type": "gemma4", "text_config": text, "vision_config": None, "audio_config": None}
    if towers:
        rng = np.random.default_rng(1)
        tensors |= {name: np.array(rng.normal(size=shape), ml_dtypes.bfloat16) for name, shape in TOWERS.items()}
        config |= {f"{name}_config": {"use_clipped_linears": True} for name in ("vision", "audio")}
    return write_checkpoint(folder, config, tensors, shards)
