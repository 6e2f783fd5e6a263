"""Tiny random checkpoints in the publishers' layouts, written without the package's help."""

import json
import re

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file

# Two periods of one local and one global layer. The real period of 8 compiles four times slower.
PLAMO = {
    "model_type": "plamo3",
    "vocab_size": 304,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "window_size": 4,
    "sliding_window_pattern": 2,
    "rope_theta": 1000000,
    "rope_local_theta": 10000,
    "rope_scaling_factor": 256.0,
    "initial_context_length": 4096,
    "max_position_embeddings": 1024,
    "eos_token_id": 1,
}
LLAMA = {
    "model_type": "llama",
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
}
GEMMA = {
    "model_type": "gemma4_text",
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 8,
    "num_global_key_value_heads": 2,
    "global_head_dim": 16,
    "attention_k_eq_v": True,
    "sliding_window": 4,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 3.0,
    "max_position_embeddings": 256,
}
EXPERTS = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 24}
VISION = {
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 12,
    "position_embedding_size": 256,
    "standardize": True,
}
PICTURE_MARKERS = ("boi", "eoi", "image", "video")
SEEING_TEMPLATE = (
    "{% for m in messages %}<|plamo:tag|>{{ m.role }}<|plamo:msg|>{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text or '<|plamo:' + part.type + '|>' }}{% endfor %}{% endif %}{% endfor %}"
    "<|plamo:tag|>assistant<|plamo:msg|>"
)
GEMMA_VARIANTS = {
    "dense, the real period and a forced global layer": {"layer_types": None, "num_hidden_layers": 7},
    "experts": EXPERTS,
    "own V, untied, no cap": {"attention_k_eq_v": None, "tie_word_embeddings": False, "final_logit_softcapping": None},
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
PLAMO_VARIANTS = {
    "yarn, the real period": {"sliding_window_pattern": 8, "num_hidden_layers": 16},
    "4k window": {"rope_scaling_factor": None, "initial_context_length": None},
    "untied and padded": {"tie_word_embeddings": False, "vocab_size": 203, "num_key_value_heads": 1},
    "leftover layer, scaled embedding": {"num_hidden_layers": 5, "scale_embedding": True},
}
LLAMA_VARIANTS = {
    "llama 1": {"num_key_value_heads": None},
    "llama 3.2": {"rope_theta": 500000.0, "rope_scaling": LLAMA3_ROPE, "tie_word_embeddings": True, "head_dim": 8},
    "new spelling": {"rope_parameters": LLAMA3_ROPE | {"rope_theta": 500000.0}},
    "yarn": {"rope_scaling": YARN},
    "yarn, tuned": {"rope_scaling": YARN | {"beta_fast": 4, "beta_slow": 0.5, "mscale": 2, "mscale_all_dim": 1}},
    "linear": {"rope_scaling": {"rope_type": "linear", "factor": 2.0}},
}

MARKERS = [f"<|plamo:{name}|>" for name in ("unk", "bos", "eos", "pad", "tag", "msg")]
FIRST_BYTE_ID = len(MARKERS)
PIECES = {**dict.fromkeys("abcdefgh \n", -3.0), "ab": -4.0, "bc": -4.0, "aaa": -5.0, "  ": -4.0, "野家": -5.0}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|plamo:tag|>{{ m.role }}<|plamo:msg|>{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<|plamo:tag|>assistant<|plamo:msg|>{% endif %}"
)


def changed(config, changes):
    """None removes a key."""
    return {key: value for key, value in (config | changes).items() if value is not None}


def plamo_shapes(config):
    dim, width, size, vocab = (config[key] for key in ("hidden_size", "intermediate_size", "head_dim", "vocab_size"))
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    block = {
        "mixer.qkv_proj": ((heads + 2 * kv_heads) * size, dim),
        "mixer.o_proj": (dim, heads * size),
        "mixer.q_norm": (size,),
        "mixer.k_norm": (size,),
        "mlp.gate_up_proj": (2 * width, dim),
        "mlp.down_proj": (dim, width),
        **dict.fromkeys(("pre_mixer_norm", "post_mixer_norm", "pre_mlp_norm", "post_mlp_norm"), (dim,)),
    }
    head = None if config.get("tie_word_embeddings", True) else (vocab + 15) // 16 * 16
    return _shapes(config, "model.layers.layers", block, head)


def llama_shapes(config):
    dim, width, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    size, kv_heads = config.get("head_dim", dim // heads), config.get("num_key_value_heads", heads)
    block = {
        "self_attn.q_proj": (heads * size, dim),
        "self_attn.k_proj": (kv_heads * size, dim),
        "self_attn.v_proj": (kv_heads * size, dim),
        "self_attn.o_proj": (dim, heads * size),
        "mlp.gate_proj": (width, dim),
        "mlp.up_proj": (width, dim),
        "mlp.down_proj": (dim, width),
        "input_layernorm": (dim,),
        "post_attention_layernorm": (dim,),
    }
    return _shapes(config, "model.layers", block, None if config.get("tie_word_embeddings") else config["vocab_size"])


def gemma_shapes(config, root="model"):
    dim, width, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    shapes = {f"{root}.embed_tokens.weight": (config["vocab_size"], dim), f"{root}.norm.weight": (dim,)}
    kinds = config.get("layer_types") or ["sliding_attention"] * 5 + ["full_attention"] * 2
    for layer, kind in enumerate(kinds):
        shared = kind == "full_attention" and config.get("attention_k_eq_v")
        size = config["global_head_dim" if kind == "full_attention" else "head_dim"]
        kv_rows = size * config["num_global_key_value_heads" if shared else "num_key_value_heads"]
        norms = ["input", "post_attention", "pre_feedforward", "post_feedforward"]
        block = {
            "self_attn.q_proj.weight": (heads * size, dim),
            **{f"self_attn.{part}_proj.weight": (kv_rows, dim) for part in ("k" if shared else "kv")},
            "self_attn.o_proj.weight": (dim, heads * size),
            **{f"self_attn.{part}_norm.weight": (size,) for part in "qk"},
            **{f"mlp.{part}_proj.weight": (width, dim) for part in ("gate", "up")},
            "mlp.down_proj.weight": (dim, width),
            **{f"{name}_layernorm.weight": (dim,) for name in norms},
            "layer_scalar": (1,),
        }
        if count := config.get("num_experts"):
            norms = ["post_feedforward_layernorm_1", "post_feedforward_layernorm_2", "pre_feedforward_layernorm_2"]
            block |= {
                "router.proj.weight": (count, dim),
                "router.scale": (dim,),
                "router.per_expert_scale": (count,),
                "experts.gate_up_proj": (count, 2 * config["moe_intermediate_size"], dim),
                "experts.down_proj": (count, dim, config["moe_intermediate_size"]),
                **{f"{name}.weight": (dim,) for name in norms},
            }
        shapes |= {f"{root}.layers.{layer}.{name}": shape for name, shape in block.items()}
    return shapes | ({} if config.get("tie_word_embeddings", True) else {"lm_head.weight": (config["vocab_size"], dim)})


def _shapes(config, prefix, block, head_rows):
    dim = config["hidden_size"]
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], dim), "model.norm.weight": (dim,)}
    for layer in range(config["num_hidden_layers"]):
        shapes |= {f"{prefix}.{layer}.{name}.weight": shape for name, shape in block.items()}
    return shapes | ({"lm_head.weight": (head_rows, dim)} if head_rows else {})


def write_plamo(folder, *, dtype=ml_dtypes.bfloat16, shards=1, tokenizer=False, **changes):
    config = changed(PLAMO, changes)
    write_checkpoint(folder, config, random_tensors(plamo_shapes(config), 0.0, dtype), shards)
    return write_tokenizer(folder) if tokenizer else folder


def write_llama(folder, *, dtype=ml_dtypes.bfloat16, shards=1, **changes):
    config = changed(LLAMA, changes)
    return write_checkpoint(folder, config, random_tensors(llama_shapes(config), 1.0, dtype), shards)


def write_gemma(folder, *, dtype=ml_dtypes.bfloat16, shards=1, **changes):
    config = changed(GEMMA, changes)
    return write_checkpoint(folder, config, random_tensors(gemma_shapes(config), 1.0, dtype), shards)


HEAD, HEAD_SAVINGS = "lm_head.weight", ("equal", "differs", "alone")


def write_tied(write, folder, saving):
    """A config that ties the head, and a stored head all the same. Also gives the embedding and head that are meant."""
    name = "model.embed_tokens.weight"
    embedding = read_tensors(write(folder, tie_word_embeddings=True))[name]
    head = embedding.copy()
    if saving == "differs":
        head[-1] = -head[-1]  # as when only a new token's row was trained
    edit_tensors(folder, {HEAD: head, name: None if saving == "alone" else embedding})
    return folder, embedding, head


def random_tensors(shapes, norm_centre, dtype):
    """Norm weights are random too: at their initial values a missing multiply would not show."""
    rng = np.random.default_rng(0)
    return {
        name: (
            rng.normal(norm_centre, 0.2, shape) if len(shape) == 1 else rng.normal(0, shape[-1] ** -0.5, shape)
        ).astype(dtype)
        for name, shape in shapes.items()
    }


def write_seeing_gemma(folder, vision=(), **text_changes):
    """With a tokenizer of bytes, whose first ids after the usual markers are those of pictures."""
    text = changed(GEMMA, {"vocab_size": 304, "use_bidirectional_attention": "vision", "max_position_embeddings": 4096})
    text, tower = changed(text, text_changes), changed(VISION, dict(vision))
    dim, root = tower["hidden_size"], "model.vision_tower"
    blocks = gemma_shapes(tower | {"vocab_size": 1, "layer_types": ["local"] * tower["num_hidden_layers"]}, "encoder")
    shapes = gemma_shapes(text, "model.language_model") | {
        f"{root}.patch_embedder.input_proj.weight": (dim, 768),
        f"{root}.patch_embedder.position_embedding_table": (2, tower["position_embedding_size"], dim),
        **{f"{root}.std_{name}": (dim,) for name in ("bias", "scale") if tower.get("standardize")},
        "model.embed_vision.embedding_projection.weight": (text["hidden_size"], dim),
        **{f"{root}.{x.replace('_proj', '_proj.linear')}": y for x, y in blocks.items() if re.search(r"\d.*weight", x)},
    }
    ids = {f"{name}_token_id": FIRST_BYTE_ID + 256 + at for at, name in enumerate(PICTURE_MARKERS)}
    config = {"model_type": "gemma4", "text_config": text, "vision_config": tower, "audio_config": None, **ids}
    write_checkpoint(folder, config, random_tensors(shapes, 1.0, ml_dtypes.bfloat16))
    write_tokenizer(folder, {})
    with (folder / "tokenizer.jsonl").open("a") as file:
        file.writelines(json.dumps([f"<|plamo:{name}|>", 0.0, "CONTROL"]) + "\n" for name in PICTURE_MARKERS)
    (folder / "chat_template.jinja").write_text(SEEING_TEMPLATE)
    edit_json(
        folder / "processor_config.json", image_processor={"max_soft_tokens": 70}, video_processor={"num_frames": 3}
    )
    return folder


def random_image(height, width, seed=0):
    return np.random.default_rng([seed, height, width]).integers(256, size=(height, width, 3), dtype=np.uint8)


def write_checkpoint(folder, config, tensors, shards=1):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    files = [f"model-{n + 1:05d}-of-{shards:05d}.safetensors" for n in range(shards)]
    weight_map = {name: files[n % shards] if shards > 1 else "model.safetensors" for n, name in enumerate(tensors)}
    for file in set(weight_map.values()):
        save_file({k: v for k, v in tensors.items() if weight_map[k] == file}, folder / file, {"format": "pt"})
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def write_tokenizer(folder, pieces=PIECES):
    rows = [[marker, 0.0, "CONTROL"] for marker in MARKERS]
    rows += [[f"<0x{byte:02X}>", 0.0, "BYTE"] for byte in range(256)]
    rows += [[piece, score, "NORMAL"] for piece, score in pieces.items()]
    lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    (folder / "tokenizer.jsonl").write_text(lines, "utf-8")
    config = {
        "add_bos_token": True,
        "bos_token": MARKERS[1],
        "eos_token": {"content": MARKERS[1]},
        "break_around_repeated_chars_threshold": 4,
        "break_around_consecutive_spaces_threshold": 2,
        "chat_template": TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def read_tensors(folder):
    return {name: value for path in folder.glob("*.safetensors") for name, value in load_file(path).items()}


def edit_json(path, **changes):
    path.write_text(json.dumps(changed(json.loads(path.read_text()) if path.exists() else {}, changes)))


def edit_tensors(folder, changes):
    save_file(changed(read_tensors(folder), changes), folder / "model.safetensors")


def bits(tensors):
    return {name: (value.dtype, value.shape, value.tobytes()) for name, value in tensors.items()}


def random_ids(batch, time, vocab=96, seed=0):
    return np.random.default_rng(seed).integers(0, vocab, (batch, time))
