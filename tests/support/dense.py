"""Tiny random checkpoints of Gemma 3, Mistral and Qwen. Each config leaves out keys whose defaults matter."""

import ml_dtypes

from tests.support.checkpoints import LLAMA, YARN, llama_shapes, random_tensors, write_checkpoint

_SIZES = LLAMA | {"num_attention_heads": 8, "num_hidden_layers": 2}
MISTRAL = _SIZES | {"model_type": "mistral", "sliding_window": 5}
QWEN2 = _SIZES | {"model_type": "qwen2", "rope_theta": 1e6, "sliding_window": 5, "max_window_layers": 1}
QWEN3 = QWEN2 | {"model_type": "qwen3", "head_dim": 16}
# It has two periods, and then two local layers, as the real sizes end on.
GEMMA3_TEXT = _SIZES | {
    "model_type": "gemma3_text",
    "num_hidden_layers": 8,
    "sliding_window_pattern": 3,
    "sliding_window": 5,
    "head_dim": 16,
    "query_pre_attn_scalar": 21,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
GEMMA3 = {
    "model_type": "gemma3",
    "text_config": GEMMA3_TEXT | {"num_hidden_layers": 2, "sliding_window_pattern": 2},
    "vision_config": {
        "model_type": "siglip_vision_model",
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 28,
        "patch_size": 14,
        "vision_use_head": False,
    },
    "mm_tokens_per_image": 4,
}
FAMILIES = {"gemma3": GEMMA3_TEXT, "mistral": MISTRAL, "qwen2": QWEN2, "qwen3": QWEN3}
VARIANTS = {
    "gemma3 with a tower": GEMMA3,
    "gemma3 with a tower, untied": GEMMA3 | {"tie_word_embeddings": False},
    "gemma3 with its own thetas": GEMMA3["text_config"] | {"rope_theta": 300, "rope_local_base_freq": 20},
    "mistral nemo": MISTRAL | {"sliding_window": None, "head_dim": 16},
    "ministral": MISTRAL | {"head_dim": 8, "layer_types": ["full_attention", "sliding_attention"]},
    "qwen2, tied, 7 queries to a key": QWEN2
    | {"tie_word_embeddings": True, "hidden_size": 56, "num_attention_heads": 7, "num_key_value_heads": 1},
    "qwen2 with its window on": QWEN2 | {"use_sliding_window": True},
    "qwen3 with yarn, and its default head": {k: v for k, v in QWEN3.items() if k != "head_dim"}
    | {"rope_scaling": YARN},
}
CONFIGS = FAMILIES | VARIANTS


def write_dense(folder, config, *, shards=1, module_names=False, dtype=ml_dtypes.bfloat16):
    """With `module_names`, a Gemma 3 with a tower is saved under transformers' own names for its modules."""
    text = config.get("text_config", config)
    tied = config.get("tie_word_embeddings", text["model_type"] == "gemma3_text")
    shapes = _text_shapes(text | {"tie_word_embeddings": tied})
    if "text_config" in config:
        tower = _tower_shapes(config["vision_config"], text["hidden_size"])
        if module_names:
            shapes = {name.replace("model.", "model.language_model."): shape for name, shape in shapes.items()}
            shapes |= {f"model.{name}": shape for name, shape in tower.items()}
        else:
            shapes = {f"language_model.{name}": shape for name, shape in shapes.items()} | tower
    norm_centre = 0.0 if text["model_type"] == "gemma3_text" else 1.0
    return write_checkpoint(folder, config, random_tensors(shapes, norm_centre, dtype), shards)


def _text_shapes(config):
    family, dim = config["model_type"], config["hidden_size"]
    shapes = llama_shapes({"head_dim": 128} | config if family == "qwen3" else config)
    for layer in range(config["num_hidden_layers"]):
        at = f"model.layers.{layer}"
        rows = {part: shapes[f"{at}.self_attn.{part}_proj.weight"][0] for part in "qkv"}
        if family == "qwen2":
            shapes |= {f"{at}.self_attn.{part}_proj.bias": (rows[part],) for part in "qkv"}
        if family in ("qwen3", "gemma3_text"):
            head_dim = rows["q"] // config["num_attention_heads"]
            shapes |= {f"{at}.self_attn.{part}_norm.weight": (head_dim,) for part in "qk"}
        if family == "gemma3_text":
            shapes |= {f"{at}.{place}_feedforward_layernorm.weight": (dim,) for place in ("pre", "post")}
    return shapes


def _tower_shapes(config, text_dim):
    """Every width of this tower is the same."""
    dim, root = config["hidden_size"], "vision_tower.vision_model"
    linears = [*(f"self_attn.{part}_proj" for part in ("q", "k", "v", "out")), "mlp.fc1", "mlp.fc2"]
    weights = {
        **{f"encoder.layers.0.{name}": (dim, dim) for name in linears},
        **{f"encoder.layers.0.layer_norm{number}": (dim,) for number in (1, 2)},
        "post_layernorm": (dim,),
        "embeddings.patch_embedding": (dim, 3, 14, 14),
    }
    return {
        **{f"{root}.{name}.weight": shape for name, shape in weights.items()},
        **{f"{root}.{name}.bias": (dim,) for name in weights},
        f"{root}.embeddings.position_embedding.weight": (4, dim),
        "multi_modal_projector.mm_input_projection_weight": (dim, text_dim),
        "multi_modal_projector.mm_soft_emb_norm.weight": (dim,),
    }
