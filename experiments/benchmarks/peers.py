"""Other engines behind one function, for the comparisons: prompts and a count in, seconds for each phase out."""

import ctypes
import inspect
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Run = Callable[[list[list[int]], int], dict[str, float]]
_GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{name}_proj": f"attn_{name}" for name in "qkv"},
    **{f"mlp.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
}


def transformers_run(model: Any) -> Run:
    """A bare greedy loop, which is quicker than its `generate`."""
    import torch

    # Older versions have another name for the cache, and would ignore the new one without a word.
    cache_name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"

    @torch.inference_mode()
    def run(prompts: list[list[int]], new_tokens: int) -> dict[str, float]:
        tokens, cache, times = torch.tensor(prompts, device=model.device), None, [time.perf_counter()]
        for step in range(1 + new_tokens):
            output = model(tokens, **{cache_name: cache}, use_cache=True, logits_to_keep=1)
            tokens, cache = output.logits.argmax(-1), getattr(output, cache_name)
            if step in (0, new_tokens):
                tokens.tolist()  # waits for the device
                times.append(time.perf_counter())
        return {"prefill": times[1] - times[0], "decode": times[2] - times[1]}

    return run


def write_gguf(model: Any, path: Path, kind: str, tokenizer: Any = None) -> None:
    """A transformers Llama, with matrices as `kind`: BF16 or Q8_0. A server also needs its byte-level BPE tokenizer."""
    import gguf

    config, writer, stored = model.config, gguf.GGUFWriter(path, "llama"), gguf.GGMLQuantizationType[kind]
    writer.add_tokenizer_model("gpt2" if tokenizer else "none")
    if tokenizer:
        merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
        writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
        writer.add_token_merges([" ".join(pair) for pair in merges])
        writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    for name, parameter in model.named_parameters():
        values = parameter.detach().float().numpy()
        if ".q_proj" in name or ".k_proj" in name:  # llama.cpp rotates neighbouring lanes, not halves
            values = values.reshape(-1, 2, config.head_dim // 2, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        for old, new in _GGUF_NAMES.items():
            name = name.replace(old, new)
        if values.ndim == 1:
            writer.add_tensor(name, values)
        else:
            writer.add_tensor(name, gguf.quants.quantize(values, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize_to_q4_0(source: Path, target: Path) -> None:
    """As `llama-quantize` does, which gives the head more bits."""
    import llama_cpp as api

    settings = api.llama_model_quantize_default_params()
    settings.ftype = api.LLAMA_FTYPE_MOSTLY_Q4_0
    if status := api.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(settings)):
        raise RuntimeError(f"llama_model_quantize returned {status}")


class LlamaCpp:
    """Through its C interface."""

    def __init__(self, path: Path, threads: int, length: int, rows: int, *, flash: bool) -> None:
        import llama_cpp as api

        self._api, self._quiet = api, api.llama_log_callback(lambda *_: None)
        api.llama_log_set(self._quiet, ctypes.c_void_p(0))
        api.llama_backend_init()
        model = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
        settings = api.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max, settings.n_batch = rows * length, rows, rows * length
        settings.n_threads = settings.n_threads_batch = threads
        settings.flash_attn_type = int(flash)
        self._context: Any = api.llama_init_from_model(model, settings)
        self._batch = api.llama_batch_init(rows * length, 0, 1)
        self._vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))

    def __call__(self, prompts: list[list[int]], new_tokens: int) -> dict[str, float]:
        start = time.perf_counter()
        tokens = self.logits(prompts).argmax(-1)
        prefilled = time.perf_counter()
        for step in range(new_tokens):
            tokens = self.logits(tokens[:, None].tolist(), len(prompts[0]) + step).argmax(-1)
        return {"prefill": prefilled - start, "decode": time.perf_counter() - prefilled}

    def logits(self, rows: list[list[int]], start: int = 0, *, after_each: bool = False) -> np.ndarray:
        """After the last token of each row, or after each token."""
        api, batch, width = self._api, self._batch, len(rows[0])
        if start == 0:
            api.llama_memory_clear(api.llama_get_memory(self._context), False)
        batch.n_tokens = len(rows) * width
        for at in range(batch.n_tokens):
            row, column = divmod(at, width)
            batch.token[at], batch.pos[at] = rows[row][column], start + column
            batch.logits[at] = after_each or column == width - 1
            batch.n_seq_id[at], batch.seq_id[at][0] = 1, row
        if status := api.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        shape = (batch.n_tokens if after_each else len(rows), self._vocabulary)
        return np.ctypeslib.as_array(api.llama_get_logits(self._context), shape)
