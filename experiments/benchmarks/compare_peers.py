"""Speed on CPU beside llama.cpp and transformers, on the same weights, threads and prompts, in one run.

Needs the peers extra. The engines take turns within each round, so that a noisy machine affects all alike.
Each has a process of its own, since their thread libraries slow each other down in one.
"""

import argparse
import json
import platform
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
from peers import LlamaCpp, Run, quantize_to_q4_0, transformers_run, write_gguf

LONG, SHORT, ROWS = 512, 128, 16  # one long prompt, and a batch of short ones
COLUMNS = (f"prefill {LONG}", "decode x1", f"decode x{ROWS}")
RATIOS = {
    "BF16 / llama.cpp BF16": ("jaxllm BF16", ["llama.cpp BF16"]),
    "int8 / llama.cpp Q8_0": ("jaxllm int8", ["llama.cpp Q8_0"]),
    "w8a8 / llama.cpp Q8_0": ("jaxllm w8a8", ["llama.cpp Q8_0"]),
    "int4 / llama.cpp Q4_0": ("jaxllm int4", ["llama.cpp Q4_0"]),
    "w8a8 / our BF16": ("jaxllm w8a8", ["jaxllm BF16"]),
    "BF16 / transformers' best": ("jaxllm BF16", ["transformers float32", "transformers bfloat16"]),
}
ENGINES = (
    "jaxllm BF16",
    "jaxllm int8",
    "jaxllm w8a8",
    "jaxllm fp8",
    "jaxllm int4",
    "llama.cpp BF16",
    "llama.cpp Q8_0",
    "llama.cpp Q4_0",
    "transformers float32",
    "transformers bfloat16",
)
PROBE = [list(range(100, 132))]


def convert(model: str, folder: Path) -> None:
    """Writes llama.cpp's files, and the logits by which it is checked to hold the same model."""
    import torch
    import transformers

    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="float32")
    np.save(folder / "logits.npy", loaded(torch.tensor(PROBE)).logits[0, -1].detach().numpy())
    for kind in ("BF16", "Q8_0"):
        write_gguf(loaded, folder / kind, kind)
    quantize_to_q4_0(folder / "BF16", folder / "Q4_0")


@cache
def opened(engine: str, model: str, folder: Path, threads: int, length: int) -> list[tuple[Run, Run]]:
    """For one row and for the batch, in each of the settings that may be the engine's best."""
    name, kind = engine.split()
    if name == "jaxllm":
        import jaxllm
        from jaxllm.analysis.bench import timed_run

        quantize = None if kind == "BF16" else kind
        lm = jaxllm.load(model, dtype="bfloat16", quantize=quantize, max_batch_size=ROWS, max_length=length)
        return [(partial(timed_run, lm),) * 2]
    if name == "transformers":
        import torch
        import transformers

        torch.set_num_threads(threads)
        return [(transformers_run(transformers.AutoModelForCausalLM.from_pretrained(model, dtype=kind)),) * 2]
    start = partial(LlamaCpp, folder / kind, threads, length)
    one = start(1, flash=True)
    likeness = np.corrcoef(one.logits(PROBE)[0], np.load(folder / "logits.npy"))[0, 1]
    assert likeness > (0.9 if kind == "Q4_0" else 0.99), "it holds another model"
    return [(one, start(ROWS, flash=True)), (start(1, flash=False), start(ROWS, flash=False))]


def speeds(seed: int, new_tokens: int, *engine: Any) -> list[list[float]]:
    """Tokens a second in each setting. The prompts are new in each round, so that no engine can reuse a prefix."""
    rng, rows = np.random.default_rng(seed), []
    prompts = [rng.integers(100, 4000, shape).tolist() for shape in ((1, LONG), (ROWS, SHORT))]
    for runs in opened(*engine, LONG + new_tokens + 1):
        time.sleep(0.3)  # for the last engine's threads to stop spinning
        one, batch = (run(own, new_tokens) for run, own in zip(runs, prompts, strict=True))
        rows.append([LONG / one["prefill"], new_tokens / one["decode"], ROWS * new_tokens / batch["decode"]])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", nargs="+", choices=ENGINES, default=ENGINES, help="all are in memory at once")
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()

    from jaxllm.kernels.native.build import thread_count

    rounds: dict[str, list[Any]] = {engine: [] for engine in args.only}
    own_process = partial(ProcessPoolExecutor, 1, get_context("spawn"))
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        with own_process() as converter:
            converter.submit(convert, args.model, Path(folder)).result()
        processes = {engine: stack.enter_context(own_process()) for engine in rounds}
        for seed in range(1 + args.rounds):  # the first one warms up
            for engine, process in processes.items():
                which = (engine, args.model, Path(folder), thread_count())
                rounds[engine].append(process.submit(speeds, seed, args.new_tokens, *which).result())
    table = {engine: np.median(own[1:], axis=0).max(axis=0).tolist() for engine, own in rounds.items()}
    ratios = {
        label: [table[own][at] / max(table[peer][at] for peer in peers) for at in range(3)]
        for label, (own, peers) in RATIOS.items()
        if {own, *peers} <= table.keys()
    }
    packages = ", ".join(f"{name} {version(name)}" for name in ("jax", "llama-cpp-python", "transformers"))
    setting = f"{args.model}, {thread_count()} threads, Python {platform.python_version()}, {packages}"
    if args.json:
        print(json.dumps({"setting": setting, "columns": COLUMNS, "tokens_per_second": table, "ratios": ratios}))
        return
    print(setting, f"\n{'tokens a second':26}", *(f"{column:>12}" for column in COLUMNS))
    for rows, digits in ((table, 1), (ratios, 2)):
        for name, row in rows.items():
            print(f"{name:26}", *(f"{value:12.{digits}f}" for value in row))


if __name__ == "__main__":
    main()
