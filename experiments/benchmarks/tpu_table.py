"""Prints the tables of PLaMo 3 31B's memory on TPU slices, from `jaxllm plan --compile`. It needs no TPU."""

import json
import subprocess
import sys
from typing import Any

from jaxllm.devices.costs import USABLE

SLICES = ("v5e-8", "v5e-16", "v6e-4", "v6e-8", "v6e-32", "v5p-8", "tpu7x-8")
INFERENCE = [*((hardware, 8, 8192) for hardware in SLICES), ("v6e-8", 1, 262144)]
TRAINING = [("v6e-8", 8, 16), ("v5p-32", 16, 0)]  # chips, and so sequences, and LoRA's rank


def planned(hardware: str, batch_size: int, length: int, *more: str) -> dict[str, Any]:
    flags = ["--hardware", hardware, "--batch-size", str(batch_size), "--max-length", str(length), *more]
    command = [sys.executable, "-m", "jaxllm", "plan", "plamo3-31b", *flags, "--compile", "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def gib(*counts: int) -> list[str]:
    return [f"{count / 2**30:.2f}" for count in counts]


row("Slice", "Batch x tokens", "Mesh", "Estimate", "Decode", "Prefill", "Decode's temporaries, MB", "Bytes copied")
row(*["---"] * 8)
for hardware, batch_size, length in INFERENCE:
    plan = planned(hardware, batch_size, length)
    decode, prefill = plan["compiler"]["decode"], plan["compiler"]["prefill"]
    totals = gib(plan["device_bytes"]["total"], decode["total"], prefill["total"])
    row(
        hardware,
        f"{batch_size} x {length:,}",
        plan["mesh"],
        *totals,
        f"{decode['temporaries'] / 1e6:.1f}",
        decode["copied"],
    )

print()
row("Slice", "Method", "Mesh", "Estimate", "Live at the peak", "Reserved", "The chip has")
row(*["---"] * 7)
for hardware, chips, rank in TRAINING:
    plan = planned(hardware, chips, 4096, "--lora-rank", str(rank), "--mesh", f"fsdp={chips}")
    step, memory = plan["compiler"]["train"], plan["device_bytes"]
    sizes = gib(memory["total"], step["live_at_peak"], step["total"], round(memory["usable"] / USABLE))
    row(hardware, f"LoRA, rank {rank}" if rank else "Full AdamW", plan["mesh"], *sizes)
