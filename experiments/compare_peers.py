"""Prefill and decode speed on CPU beside transformers, on the same weights and prompt, in one run.

Needs the parity extra. The engines take turns within each round, so that a noisy machine affects all alike.
"""

import argparse
import json
import platform
import statistics
import time
from collections.abc import Callable

import jax
import numpy as np
import torch
import transformers

import jaxllm

Generate = Callable[[list[int], int], object]


def ours(model: str) -> tuple[str, Generate]:
    lm = jaxllm.load(model)

    def generate(prompt: list[int], tokens: int) -> object:
        return lm.generate(prompt, max_new_tokens=tokens, temperature=0, ignore_eos=True)

    return f"jaxllm {lm.model.dtype}", generate


def peer(model: str, dtype: str) -> tuple[str, Generate]:
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype)).eval()

    @torch.inference_mode()
    def generate(prompt: list[int], tokens: int) -> object:
        ids = torch.tensor([prompt])
        mask = torch.ones_like(ids)
        return loaded.generate(ids, attention_mask=mask, max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False)

    return f"transformers {dtype}", generate


def speeds(generate: Generate, prompt: list[int], new_tokens: int) -> dict[str, float]:
    """Tokens a second. Decode is the extra time that `new_tokens` more take."""
    seconds = []
    for tokens in (1, 1 + new_tokens):
        start = time.perf_counter()
        generate(prompt, tokens)
        seconds.append(time.perf_counter() - start)
    return {"prefill": len(prompt) / seconds[0], "decode": new_tokens / (seconds[1] - seconds[0])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()

    engines = dict([ours(args.model), peer(args.model, "float32"), peer(args.model, "bfloat16")])
    prompt = np.random.default_rng(0).integers(100, 4000, args.prompt_tokens).tolist()
    rounds = [
        {name: speeds(generate, prompt, args.new_tokens) for name, generate in engines.items()}
        for _ in range(1 + args.rounds)
    ][1:]  # the first one warms up
    phases = ("prefill", "decode")
    medians = {name: {p: statistics.median(r[name][p] for r in rounds) for p in phases} for name in engines}
    own, *peers = medians.values()
    ratios = {phase: own[phase] / max(other[phase] for other in peers) for phase in phases}
    versions = f"Python {platform.python_version()}, JAX {jax.__version__}, transformers {transformers.__version__}"
    if args.json:
        print(json.dumps({"versions": versions, "tokens_per_second": medians, "ratio_to_best_peer": ratios}))
        return
    print(f"{versions}\n{'tokens a second':24}{'prefill':>9}{'decode':>9}")
    for name, row in medians.items():
        print(f"{name:24}{row['prefill']:9.0f}{row['decode']:9.1f}")
    print(f"{'ratio to the best peer':24}{ratios['prefill']:9.2f}{ratios['decode']:9.2f}")


if __name__ == "__main__":
    main()
