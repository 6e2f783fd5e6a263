"""Decode time against the number of experts, at a preset's widths and with as many active as it has.

The models have random weights, a few layers and a small vocabulary, so that the head hides nothing. They take
turns within each round, so that a noisy machine affects both alike.
"""

import argparse
import statistics
import time
from typing import Any

import numpy as np

import jaxllm
from jaxllm.families.presets import config_path
from jaxllm.files import read_json

STEPS = 16


def seconds_a_step(lm: jaxllm.LanguageModel) -> float:
    cache = jaxllm.init_cache(lm.model, 1, STEPS)
    start = time.perf_counter()
    for token in range(STEPS):  # unlike tokens, which go to unlike experts
        logits, cache = jaxllm.decode(lm.model, cache, np.array([token]))
    logits.block_until_ready()
    return (time.perf_counter() - start) / STEPS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", default="gemma4-26b-a4b")
    parser.add_argument("--experts", type=int, nargs=2, default=(16, 128), help="the two numbers to compare")
    parser.add_argument("--periods", type=int, default=2, help="each of two layers")
    parser.add_argument("--dtype")
    parser.add_argument("--widened", action="store_true", help="hold an MXFP4 or FP8 preset's weights wide")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()

    kinds = ["sliding_attention", "full_attention"] * args.periods
    small: dict[str, Any] = {"vocab_size": 1024, "num_hidden_layers": len(kinds)}
    config = read_json(config_path(args.preset))
    if "text_config" in config:
        config = config["text_config"] | {"model_type": "gemma4_text", "layer_types": kinds}
    if "first_k_dense_replace" in config:
        config |= {"first_k_dense_replace": 1}
    if args.widened:
        config.pop("quantization_config")
    key = next(key for key in ("num_experts", "num_local_experts", "n_routed_experts") if key in config)
    models = [jaxllm.random_model(config | small | {key: n}, dtype=args.dtype, max_length=STEPS) for n in args.experts]
    rounds = [[seconds_a_step(lm) for lm in models] for _ in range(1 + args.rounds)][1:]  # the first one compiles
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    weights = models[0].model.storage.quantized_as or models[0].model.dtype
    for count, median in zip(args.experts, medians, strict=True):
        print(f"{count} experts, {len(kinds)} layers, {weights}: {1000 * median:.1f} ms a step")
    print(f"ratio: {medians[1] / medians[0]:.2f}")


if __name__ == "__main__":
    main()
