"""What the GPU compiler makes of full-size steps, as Markdown tables. It needs no card: make gpu-table"""

from functools import partial

import jax.numpy as jnp

import jaxllm
from jaxllm.analysis.compiling import lower_step, model_on_hardware
from jaxllm.analysis.gpu_compile import compile_for_card
from jaxllm.checkpoints.opening import open_config
from jaxllm.checkpoints.source import forms_in
from jaxllm.devices.hardware import Hardware
from jaxllm.spec.storage import Storage
from tests.support.full_size import trace_step

MAX_LENGTH = 8192
CASES = [  # the preset, the cards, the batch, and how the weights are quantized
    ("plamo3-31b", "h100", 1, None),
    ("plamo3-31b", "h100", 8, None),
    ("plamo3-31b", "h100-8", 8, None),
    ("plamo3-31b", "h100", 1, "int8"),
    ("plamo3-31b", "h100", 1, "int4"),
    ("gemma4-31b", "h100", 1, None),
    ("gemma4-26b-a4b", "h100", 1, None),
    ("gemma4-26b-a4b", "h100", 8, None),
    ("gemma4-e2b", "h100", 1, None),
    ("gemma4-e4b", "h100", 1, None),
    ("gemma3-27b", "h100", 1, None),
    ("mistral-7b", "h100", 1, None),
    ("qwen2.5-7b", "h100", 1, None),
    ("qwen3-8b", "h100", 1, None),
    ("mixtral-8x7b", "h100-2", 1, None),
    ("qwen3-30b-a3b", "h100", 1, None),
    ("qwen3-30b-a3b-fp8", "h100", 1, None),
    ("gpt-oss-20b", "h100", 1, None),
    ("deepseek-v3", "h100-16", 1, None),
]
STEPS = [(1, "h100"), (8, "h100"), (256, "h100"), (2048, "h100"), (2048, "h100-8")]
STORAGES = {
    "BF16": Storage(),
    "FP8": Storage("fp8"),
    "FP8 and an int8 cache": Storage("fp8", int8_cache=True),
    "int4": Storage("int4"),
}

print("| Model | Cards | Batch | Weights | CUDA graphs | Host waits | Launches a layer | MB copied |")
print("|---" * 8 + "|")
for preset, cards, rows, quantize in CASES:
    description, hardware = open_config(preset), Hardware.parse(cards)
    spec, storage = description.spec, Storage.of(quantize, forms=forms_in(description))
    model = model_on_hardware(spec, hardware, {"tp": hardware.devices}, jnp.bfloat16, storage=storage)
    program = compile_for_card(partial(lower_step, jaxllm.decode, model, (rows,), MAX_LENGTH), model.backend)
    cells = [preset, hardware.devices, rows, storage.quantized_as or "BF16", program.cuda_graphs, program.host_waits]
    cells += [f"{program.launches / len(spec.layers):.1f}", f"{program.copied_bytes / 1e6:.1f}"]
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)

print(f"\n| The engine's step of plamo3-31b, in tokens | Cards | Launches a layer: {' | '.join(STORAGES)} |")
print("|---" * (2 + len(STORAGES)) + "|")
for tokens, cards in STEPS:
    spec, hardware = open_config("plamo3-31b").spec, Hardware.parse(cards)
    cells = [tokens, hardware.devices]
    for storage in STORAGES.values():
        model = model_on_hardware(spec, hardware, {"tp": hardware.devices}, jnp.bfloat16, storage=storage)
        program = compile_for_card(trace_step(model, tokens, max_length=spec.context_length).lower, model.backend)
        assert program.cuda_graphs == 1
        cells.append(f"{program.launches / len(spec.layers):.1f}")
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
