"""Tiny random checkpoints of the families with experts. The configs leave out keys whose defaults matter."""

import ml_dtypes
import numpy as np

from tests.support.checkpoints import LLAMA, YARN, changed, llama_shapes, random_tensors, write_checkpoint

_SIZES = changed(LLAMA, {"hidden_size": 32, "num_attention_heads": 8, "num_hidden_layers": 2, "rms_norm_eps": None})
# As in the real ones, Mixtral's experts are wider than the model, Qwen3's are narrower, and gpt-oss's are square.
MIXTRAL = _SIZES | {"model_type": "mixtral", "sliding_window": 5}
QWEN3 = _SIZES | {
    "model_type": "qwen3_moe",
    "head_dim": 16,
    "num_experts": 16,
    "moe_intermediate_size": 24,
    "norm_topk_prob": True,
    "sliding_window": 5,
}
GPT_OSS = _SIZES | {
    "model_type": "gpt_oss",
    "intermediate_size": 32,
    "num_hidden_layers": 4,
    "head_dim": 16,
    "num_local_experts": 8,
    "sliding_window": 5,
    "swiglu_limit": 0.8,  # which many gates reach
}
# No two of its sizes are alike, so that one cannot stand in for another.
DEEPSEEK = _SIZES | {
    "model_type": "deepseek_v3",
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "num_key_value_heads": 8,
    "q_lora_rank": 20,
    "kv_lora_rank": 28,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 8,
    "v_head_dim": 6,
    "n_routed_experts": 32,
    "moe_intermediate_size": 24,
    "rms_norm_eps": 1e-2,  # which the latents' norms do not follow
    "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
}
FAMILIES = {"mixtral": MIXTRAL, "qwen3_moe": QWEN3, "gpt_oss": GPT_OSS, "deepseek_v3": DEEPSEEK}
VARIANTS = {
    "mixtral without a window, tied": changed(MIXTRAL, {"sliding_window": None, "tie_word_embeddings": True}),
    "qwen3_moe with dense layers and its window on, not rescaled": changed(
        QWEN3,
        {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [1], "use_sliding_window": True}
        | {"norm_topk_prob": None, "head_dim": None},
    ),
    "gpt_oss with its own settings": GPT_OSS
    | {"num_hidden_layers": 2, "layer_types": ["full_attention", "sliding_attention"], "intermediate_size": 48}
    | {"rope_scaling": YARN, "swiglu_alpha": 0.7, "attention_bias": False},
    "deepseek_v3 without a query latent, groups or dense layers": DEEPSEEK
    | {"q_lora_rank": None, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0, "num_hidden_layers": 2}
    | {"n_shared_experts": 2, "rope_scaling": YARN, "rope_interleave": False, "num_nextn_predict_layers": 0},
    "deepseek_v3 with its own settings": DEEPSEEK
    | {"n_group": 4, "topk_group": 1, "num_experts_per_tok": 7, "norm_topk_prob": False, "routed_scaling_factor": 1.5}
    | {"rope_scaling": YARN | {"mscale": 0.5, "mscale_all_dim": 2.0}, "num_hidden_layers": 2},
}
CONFIGS = FAMILIES | VARIANTS
CHOICE_BIAS = "mlp.gate.e_score_correction_bias"


def write_routed(folder, config, *, shards=1, dtype=ml_dtypes.bfloat16):
    shapes = llama_shapes(config)
    for layer in range(config["num_hidden_layers"]):
        at = f"model.layers.{layer}."
        own = {name.removeprefix(at): shapes.pop(name) for name in list(shapes) if name.startswith(at)}
        shapes |= {at + name: shape for name, shape in _layer_shapes(config, layer, own).items()}
    tensors = random_tensors(shapes, 1.0, dtype)
    for name in tensors:
        if name.endswith(CHOICE_BIAS):  # as float32, and such that biased scores lie on both sides of 0
            tensors[name] = np.random.default_rng(list(name.encode())).normal(-0.7, 0.2, shapes[name]).astype("f")
    return write_checkpoint(folder, config, tensors, shards)


def _layer_shapes(config, layer, llama):
    dim, heads, family = config["hidden_size"], config["num_attention_heads"], config["model_type"]
    count = config.get("num_experts") or config.get("n_routed_experts") or config.get("num_local_experts", 8)
    width = config.get("moe_intermediate_size", config["intermediate_size"])
    rows = {part: llama[f"self_attn.{part}_proj.weight"][0] for part in "qkvo"}
    shapes = {name: shape for name, shape in llama.items() if not name.startswith("mlp.")}

    def by_expert(module, gate, up, down):
        each = {gate: (width, dim), up: (width, dim), down: (dim, width)}
        experts = {f"{module}.experts.{n}.{name}.weight": each[name] for n in range(count) for name in each}
        return experts | {f"{module}.gate.weight": (count, dim)}

    if family == "mixtral":
        return shapes | by_expert("block_sparse_moe", "w1", "w3", "w2")
    if family == "deepseek_v3":
        own = {name: shape for name, shape in llama.items() if not name.startswith("self_attn.")}
        if layer >= config["first_k_dense_replace"]:
            rows = config.get("n_shared_experts", 1) * width
            shared = {"gate": (rows, dim), "up": (rows, dim), "down": (dim, rows)}
            own = {name: shape for name, shape in own.items() if "layernorm" in name}
            own |= {f"mlp.shared_experts.{name}_proj.weight": shape for name, shape in shared.items()}
            own |= by_expert("mlp", "gate_proj", "up_proj", "down_proj") | {CHOICE_BIAS: (count,)}
        return own | _latent_attention_shapes(config)
    if family == "qwen3_moe":
        is_dense = layer in config.get("mlp_only_layers", []) or (layer + 1) % config.get("decoder_sparse_step", 1)
        shapes = llama if is_dense else shapes | by_expert("mlp", "gate_proj", "up_proj", "down_proj")
        return shapes | {f"self_attn.{part}_norm.weight": (rows["q"] // heads,) for part in "qk"}
    if config.get("attention_bias", True):
        shapes |= {f"self_attn.{part}_proj.bias": (rows[part],) for part in rows}
    return shapes | {
        "self_attn.sinks": (heads,),
        "mlp.router.weight": (count, dim),
        "mlp.router.bias": (count,),
        "mlp.experts.gate_up_proj": (count, dim, 2 * width),
        "mlp.experts.gate_up_proj_bias": (count, 2 * width),
        "mlp.experts.down_proj": (count, width, dim),
        "mlp.experts.down_proj_bias": (count, dim),
    }


def _latent_attention_shapes(config):
    dim, heads = config["hidden_size"], config["num_attention_heads"]
    plain, rotary, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    shapes = {
        "kv_a_proj_with_mqa": (config["kv_lora_rank"] + rotary, dim),
        "kv_a_layernorm": (config["kv_lora_rank"],),
        "kv_b_proj": (heads * (plain + value), config["kv_lora_rank"]),
        "o_proj": (dim, heads * value),
    }
    if rank := config["q_lora_rank"]:
        shapes |= {"q_a_proj": (rank, dim), "q_a_layernorm": (rank,), "q_b_proj": (heads * (plain + rotary), rank)}
    else:
        shapes["q_proj"] = (heads * (plain + rotary), dim)
    return {f"self_attn.{name}.weight": shape for name, shape in shapes.items()}
