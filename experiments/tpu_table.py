"""Prints the table of PLaMo 3 31B's memory on TPU slices, from `jaxllm plan --compile`. It needs no TPU."""

import json
import subprocess
import sys

SLICES = ("v5e-8", "v5e-16", "v6e-4", "v6e-8", "v6e-32", "v5p-8", "tpu7x-8")
CASES = [*((hardware, 8, 8192) for hardware in SLICES), ("v6e-8", 1, 262144)]


def row(hardware: str, batch_size: int, length: int) -> str:
    flags = ["--hardware", hardware, "--batch-size", str(batch_size), "--max-length", str(length)]
    command = [sys.executable, "-m", "jaxllm", "plan", "plamo3-31b", *flags, "--compile", "--json"]
    plan = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    decode, prefill = plan["compiler"]["decode"], plan["compiler"]["prefill"]
    totals = [f"{figures['total'] / 2**30:.2f}" for figures in (plan["device_bytes"], decode, prefill)]
    cells = [hardware, f"{batch_size} x {length:,}", plan["mesh"], *totals, f"{decode['temporaries'] / 1e6:.1f}"]
    return f"| {' | '.join(cells)} | {decode['copied']} |"


if __name__ == "__main__":
    print("| Slice | Batch x tokens | Mesh | Estimate, GiB | Decode, GiB | Prefill, GiB ", end="")
    print("| Decode's temporaries, MB | Bytes that decode copies |\n" + "|---" * 8 + "|")
    for case in CASES:
        print(row(*case), flush=True)
