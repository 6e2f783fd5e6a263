"""transformers as a second opinion. It has no PLaMo 3, which is therefore rewritten as a Gemma 3."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float, Int, UInt8
from safetensors.numpy import save_file

from jaxllm.analysis.reference import open_reference
from jaxllm.analysis.reference.plamo3 import Plamo3
from jaxllm.errors import optional_import


def load_peer(folder: Path, window: int | None, scratch: Path) -> Any:
    """In float32, on the CPU. No code of the checkpoint's is run."""
    torch, transformers = (optional_import(name, "parity") for name in ("torch", "transformers"))
    if isinstance(open_reference(folder), Plamo3):
        folder = as_gemma3(folder, scratch / "gemma3", window)
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if window:
        config.get_text_config().sliding_window = window
    options = {"config": config, "dtype": torch.float32, "use_safetensors": True, "trust_remote_code": False}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).requires_grad_(False)


def logits(model: Any, ids: Int[np.ndarray, "batch time"]) -> Float[np.ndarray, "batch time vocab"]:
    import torch

    return model(torch.tensor(ids)).logits.numpy()


def image_tokens(model: Any, image: UInt8[np.ndarray, "height width 3"]) -> Float[np.ndarray, "tokens dim"]:
    """What Gemma 4's tower makes of an image that is already resized."""
    import torch

    side = model.config.vision_config.patch_size
    rows, columns = image.shape[0] // side, image.shape[1] // side
    patches = image.reshape(rows, side, columns, -1).swapaxes(1, 2).reshape(1, rows * columns, -1)
    places = [(column, row) for row in range(rows) for column in range(columns)]
    features = model.get_image_features(torch.tensor(patches / 255, dtype=torch.float32), torch.tensor([places]))
    return features.pooler_output[0].numpy()


def as_gemma3(source: Path, target: Path, window: int | None = None) -> Path:
    """Offsets are folded into the norms, fused matrices are split, and Gemma's scaling of the embedding is undone."""
    model = open_reference(source, window)
    assert isinstance(model, Plamo3)
    config, size = model.config, model.config.get("head_dim", 128)
    heads, kv_heads, layers = config["num_attention_heads"], config["num_key_value_heads"], config["num_hidden_layers"]

    def read(name: str) -> np.ndarray:
        return model.tensor(f"{name}.weight").astype(np.float32)

    embedding = read("model.embed_tokens")
    tensors = {
        "model.embed_tokens": embedding / (1 if config.get("scale_embedding") else config["hidden_size"] ** 0.5),
        "lm_head": embedding if model.tied else read("lm_head")[: config["vocab_size"]],
        "model.norm": read("model.norm"),
    }
    for layer in range(layers):
        at = f"model.layers.layers.{layer}"
        projections = (
            *np.split(read(f"{at}.mixer.qkv_proj"), [heads * size, (heads + kv_heads) * size]),
            read(f"{at}.mixer.o_proj"),
        )
        mlp = (*np.split(read(f"{at}.mlp.gate_up_proj"), 2), read(f"{at}.mlp.down_proj"))
        block = {
            **{f"self_attn.{name}_proj": x for name, x in zip("qkvo", projections, strict=True)},
            **{f"self_attn.{name}_norm": read(f"{at}.mixer.{name}_norm") for name in "qk"},
            **{f"mlp.{name}_proj": x for name, x in zip(("gate", "up", "down"), mlp, strict=True)},
            "input_layernorm": read(f"{at}.pre_mixer_norm"),
            "pre_feedforward_layernorm": read(f"{at}.pre_mlp_norm"),
            # Gemma 3's gain is always 1 + w.
            "post_attention_layernorm": read(f"{at}.post_mixer_norm") + (0.2 - 1),
            "post_feedforward_layernorm": read(f"{at}.post_mlp_norm") + (5**-1.5 - 1),
        }
        tensors |= {f"model.layers.{layer}.{name}": value for name, value in block.items()}
    (local_theta, _, _), (theta, factor, length) = (model.rope(is_global=flag) for flag in (False, True))
    yarn = {"rope_type": "yarn", "factor": float(factor), "original_max_position_embeddings": length}
    gemma = {
        **{key: value for key, value in config.items() if key.endswith(("_size", "_heads", "_layers"))},
        "model_type": "gemma3_text",
        "hidden_activation": "silu",
        "head_dim": size,
        "query_pre_attn_scalar": size,
        "rms_norm_eps": model.epsilon,
        "tie_word_embeddings": False,
        "max_position_embeddings": int(factor * length) or config["max_position_embeddings"],
        "sliding_window": model.window,
        "layer_types": ["full_attention" if model.is_global(x) else "sliding_attention" for x in range(layers)],
        "rope_parameters": {
            "truncate": False,  # transformers reads it here, and not beside the other YaRN keys
            "sliding_attention": {"rope_type": "default", "rope_theta": local_theta},
            "full_attention": {"rope_theta": theta, **(yarn if factor != 1 else {"rope_type": "default"})},
        },
    }
    target.mkdir()
    (target / "config.json").write_text(json.dumps(gemma))
    save_file({f"{name}.weight": value for name, value in tensors.items()}, target / "model.safetensors")
    return target
