"""Checks and times one GPU in under 8 minutes, and downloads nothing: python experiments/gpu_check.py

First the kernels against the portable path. Then PLaMo 3 with random weights, scanned and unstacked, beside the
roofline and beside transformers' Gemma 3 at the same shapes, which needs a CUDA build of torch. Each case has a process
of its own, so that it finds the card empty. `--presets plamo3-tiny --context 64` tries the script on a CPU.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from functools import partial
from typing import Any

from peers import Run, transformers_run

from jaxllm import costs
from jaxllm.checkpoints.source import open_config
from jaxllm.hardware import Hardware
from jaxllm.spec import ModelSpec

SECONDS, NEW_TOKENS = 465, 32


def kernel_errors(spec: ModelSpec) -> dict[str, Any]:
    import jax

    from jaxllm.kernels.choose import attention_error, preferred_backend
    from jaxllm.sharding import build_mesh

    backend, layers = preferred_backend(build_mesh({}, jax.devices())), (spec.period[0], spec.period[-1])
    errors = [attention_error(backend, x.attention, jax.numpy.bfloat16, int8=y) for x in layers for y in (False, True)]
    assert all(error < 5e-2 for error in errors), errors
    return {"device": jax.devices()[0].device_kind, "attention": backend.attention, "largest error": max(errors)}


def ours(preset: str, context: int, *, unstacked: bool) -> Run:
    import jaxllm
    from jaxllm.analysis.bench import timed_run

    size = {"max_batch_size": 1, "max_length": context + NEW_TOKENS + 1}
    options: dict[str, Any] = {"dtype": "bfloat16", "mesh": "tp=1", "unstacked": unstacked, **size}
    return partial(timed_run, jaxllm.random_model(preset, **options))


def peer(spec: ModelSpec) -> Run:
    import torch
    import transformers

    blocks = spec.layers
    config = transformers.Gemma3TextConfig(
        vocab_size=spec.vocab_size,
        hidden_size=spec.dim,
        intermediate_size=blocks[0].mlp_dim,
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
        return kernel_errors(spec)
    run = peer(spec) if case == "transformers" else ours(preset, context, unstacked=case == "unstacked")
    runs = [run([[(seed + at) % spec.vocab_size for at in range(context)]], NEW_TOKENS) for seed in range(4)][1:]
    return {phase: statistics.median(each[phase] for each in runs) for phase in ("prefill", "decode")}


def describe(seconds: dict[str, float], spec: ModelSpec, context: int, hardware: Hardware | None) -> str:
    step = seconds["decode"] / NEW_TOKENS
    text = f"decode {1e3 * step:.2f} ms a token, prefill {context / seconds['prefill']:,.0f} tokens a second"
    if not hardware:
        return text
    bound = costs.step_time(spec, costs.ONE_DEVICE, costs.Workload(1, context), hardware).bound
    mfu = costs.prefill_flops(spec, context) / seconds["prefill"] / hardware.chip.flop_rate
    return f"{text}; the roofline bound is {1e3 * bound:.2f} ms, and prefill's MFU {mfu:.0%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--presets", nargs="+", default=["plamo3-8b", "plamo3-31b"])
    parser.add_argument("--context", type=int, default=4096)
    parser.add_argument("--case", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.case:
        print(json.dumps(one_case(args.presets[0], args.case, args.context)))
        return

    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")
    # Unstacked layers are the slowest to compile, so they are what running out of time costs.
    cases = [(preset, case) for case in ("scanned", "transformers", "unstacked") for preset in args.presets]
    deadline, hardware, failed = time.monotonic() + SECONDS, None, False
    for preset, case in [(args.presets[-1], "kernels"), *cases]:
        command = [sys.executable, __file__, "--presets", preset, "--context", str(args.context), "--case", case]
        try:
            done = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=deadline - time.monotonic())
        except subprocess.SubprocessError as error:
            text, failed = "out of time" if isinstance(error, subprocess.TimeoutExpired) else "failed", True
        else:
            result = json.loads(done.stdout.splitlines()[-1])
            if case == "kernels":
                text, hardware = str(result), Hardware.of(result["device"], 1, 1)
            else:
                text = describe(result, open_config(preset).spec, args.context, hardware)
        print(f"{preset}, {case}: {text}", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
