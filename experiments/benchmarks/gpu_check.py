"""Checks and times one GPU in under 8 minutes, and downloads nothing: python experiments/benchmarks/gpu_check.py

It tries the kernels against the portable path, and times PLaMo 3 31B and Gemma 4 26B-A4B with random weights. The peer
is transformers' Gemma 3 at PLaMo's shapes, which needs a CUDA build of torch. Each case has a process of its own, so
that it finds the card empty. `--dense plamo3-tiny --experts plamo3-tiny --context 64` tries the script on a CPU.
`--case plamo3-31b int8` runs one case, with no time limit. The cases on which no aim depends run only in that way.
The case `widened` holds the weights of an MXFP4 or FP8 preset in BF16.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import time
import warnings
from functools import partial
from typing import Any

import numpy as np
from peers import Run, transformers_run

from jaxllm.checkpoints.opening import open_config
from jaxllm.checkpoints.source import forms_in
from jaxllm.devices import costs
from jaxllm.devices.hardware import Hardware
from jaxllm.families.description import Description
from jaxllm.spec import AttentionSpec, ModelSpec
from jaxllm.spec.storage import RECIPES, Storage

SECONDS, NEW_TOKENS = 465, 32
CASES = ("kernels", "jaxllm", "transformers", "batch-8", *RECIPES, "widened", "no-mosaic", "lora")
# The aims on an H100. The last is the rate reported for vLLM.
MOST_MS_A_TOKEN, LEAST_MFU, LEAST_EXPERT_RATE = 24, 0.55, 177


def kernels_that_pass(spec: ModelSpec) -> dict[str, Any]:
    import jax

    from jaxllm.devices.sharding import build_mesh
    from jaxllm.kernels.choose import preferred_backend
    from jaxllm.kernels.trials import checked_backend

    warnings.filterwarnings("error", "Using a slower path")
    backend = checked_backend(preferred_backend(build_mesh({}, jax.devices())), spec, jax.numpy.bfloat16)
    return {"device": jax.devices()[0].device_kind, "attention": backend.attention, "experts": backend.experts}


def ours(preset: str, rows: int, context: int, case: str) -> Run:
    import jaxllm
    from jaxllm.analysis.bench import timed_run

    options: dict[str, Any] = {"max_batch_size": rows, "max_length": context + 128}
    if case in RECIPES:
        options["quantize"] = case
    if case == "widened":
        options["overrides"] = {"quantization_config": None}
    return partial(timed_run, jaxllm.random_model(preset, dtype="bfloat16", mesh="tp=1", **options))


def lora_step(preset: str, context: int) -> dict[str, Any]:
    import optax

    import jaxllm
    from jaxllm import training

    lm = jaxllm.random_model(preset, dtype="bfloat16", mesh="tp=1", max_batch_size=1, max_length=context)
    optimizer, times = optax.adamw(1e-4), [time.perf_counter()]
    state, step = training.init_state(lm, optimizer, lora=training.Lora(16)), training.make_step(optimizer)
    ids, losses = np.random.default_rng(0).integers(10, 110, (1, context)), []
    for _ in range(4):
        state, metrics = step(state, ids)
        losses.append(float(metrics["loss"]))
        times.append(time.perf_counter())
    first, *warm = np.diff(times).tolist()
    return {"step seconds": statistics.median(warm), "seconds of the first": first, "losses": losses}


def peer(spec: ModelSpec) -> Run:
    import torch
    import transformers

    blocks = spec.layers
    assert blocks[0].mlp
    assert isinstance(blocks[0].attention, AttentionSpec)
    config = transformers.Gemma3TextConfig(
        vocab_size=spec.vocab_size,
        hidden_size=spec.dim,
        intermediate_size=blocks[0].mlp.width,
        num_hidden_layers=len(blocks),
        num_attention_heads=blocks[0].attention.heads,
        num_key_value_heads=blocks[0].attention.kv_heads,
        head_dim=blocks[0].attention.head_dim,
        sliding_window=spec.window,
        layer_types=["sliding_attention" if block.attention.window else "full_attention" for block in blocks],
        tie_word_embeddings=spec.head_rows is None,
    )
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        return transformers_run(transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16").eval())


def one_case(preset: str, case: str, context: int) -> dict[str, Any]:
    spec = open_config(preset).spec
    if case == "kernels":
        return kernels_that_pass(spec)
    if case == "lora":
        return lora_step(preset, context)
    if case == "no-mosaic":
        os.environ["JAXLLM_MOSAIC"] = "off"
    rows, start = 8 if case == "batch-8" else 1, time.perf_counter()
    run = peer(spec) if case == "transformers" else ours(preset, rows, context, case)
    loaded = time.perf_counter()
    # Varied tokens, so that they choose varied experts.
    batches = np.random.default_rng(0).integers(10, spec.vocab_size // 2, (4, rows, context)).tolist()
    first, *warm = (run(prompts, NEW_TOKENS) for prompts in batches)
    return {
        "ms a token": 1e3 * statistics.median(each["decode"] for each in warm) / NEW_TOKENS,
        "prefill seconds": statistics.median(each["prefill"] for each in warm) / rows,
        "seconds to load": loaded - start,
        "seconds to the first token": first["prefill"],
    }


def beside_the_card(
    times: dict[str, float], description: Description, context: int, card: Hardware
) -> dict[str, float]:
    spec, work = description.spec, costs.Workload(1, context, storage=Storage(forms=forms_in(description)))
    bound = costs.step_time(spec, costs.ONE_DEVICE, work, card).bound
    mfu = costs.prefill_flops(spec, context) / times["prefill seconds"] / card.chip.flop_rate
    return {"roofline bound, ms": 1e3 * bound, "MFU": mfu}


def print_aims(dense: dict[str, float], its_peer: dict[str, float], experts: dict[str, float]) -> None:
    """A figure that is missing is NaN, which meets no aim."""
    step, prefill, mfu = (dense.get(name, math.nan) for name in ("ms a token", "prefill seconds", "MFU"))
    decode_ratio = its_peer.get("ms a token", math.nan) / step
    prefill_ratio = its_peer.get("prefill seconds", math.nan) / prefill
    rate = 1e3 / experts.get("ms a token", math.nan)
    aims = {
        f"Decode takes {step:.1f} ms a token, for at most {MOST_MS_A_TOKEN}": step <= MOST_MS_A_TOKEN,
        f"Prefill's MFU is {mfu:.0%}, for at least {LEAST_MFU:.0%}": mfu >= LEAST_MFU,
        f"Decode is {decode_ratio:.2f} times as fast as transformers": decode_ratio > 1,
        f"Prefill is {prefill_ratio:.2f} times as fast as transformers": prefill_ratio > 1,
        f"With experts, decode gives {rate:.0f} tokens a second, for over {LEAST_EXPERT_RATE}": rate
        > LEAST_EXPERT_RATE,
    }
    for text, met in aims.items():
        print(f"{text}: {'met' if met else 'NOT MET'}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dense", default="plamo3-31b")
    parser.add_argument("--experts", default="gemma4-26b-a4b")
    parser.add_argument("--context", type=int, default=4096)
    parser.add_argument("--case", nargs=2, metavar=("PRESET", "CASE"), help=f"Run only one of: {', '.join(CASES)}.")
    args = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")
    if args.case:
        if args.case[1] not in CASES:
            parser.error(f"The case must be one of: {', '.join(CASES)}.")
        print(json.dumps(one_case(args.case[0], args.case[1], args.context)))
        return

    aimed_at = [(args.dense, "jaxllm"), (args.dense, "transformers"), (args.experts, "jaxllm")]
    cases = [(args.experts, "kernels"), *aimed_at]
    deadline, card = time.monotonic() + SECONDS, None
    results: dict[tuple[str, str], dict[str, Any]] = {}
    for preset, case in cases:
        command = [sys.executable, __file__, "--context", str(args.context), "--case", preset, case]
        try:
            done = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=deadline - time.monotonic())
        except subprocess.SubprocessError as error:
            print(f"{preset}, {case}: {'out of time' if isinstance(error, subprocess.TimeoutExpired) else 'failed'}")
            continue
        result = results[preset, case] = json.loads(done.stdout.splitlines()[-1])
        if case == "kernels":
            card = Hardware.of(result["device"], 1, 1)
        elif card:
            result |= beside_the_card(result, open_config(preset), args.context, card)
        print(f"{preset}, {case}: {result}", flush=True)
    print_aims(*(results.get(case, {}) for case in aimed_at))
    sys.exit(len(results) < len(cases))


if __name__ == "__main__":
    main()
