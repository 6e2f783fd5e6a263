"""Tokens a second of a full AdamW step on CPU, beside transformers with PyTorch's AdamW, on one model and batch.

Needs the parity extra. The two take turns within each round, so that a noisy machine affects both alike.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import numpy as np
import optax
import torch
import transformers

import jaxllm
from jaxllm import training

RATE, DECAY = 1e-5, 0.01


def ours(model: str, ids: np.ndarray) -> Callable[[], float]:
    optimizer = optax.adamw(RATE, weight_decay=DECAY)
    state, step = training.init_state(jaxllm.load(model, dtype="float32"), optimizer), training.make_step(optimizer)

    def run() -> float:
        nonlocal state
        state, metrics = step(state, ids)
        return float(metrics["loss"])

    return run


def peer(model: str, ids: np.ndarray) -> Callable[[], float]:
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).train()
    # Fused, as transformers' Trainer has it.
    optimizer = torch.optim.AdamW(loaded.parameters(), RATE, weight_decay=DECAY, fused=True)

    def run() -> float:
        loss = loaded(torch.tensor(ids), labels=torch.tensor(ids), use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--seq-length", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    ids = np.random.default_rng(0).integers(100, 4000, (args.batch_size, args.seq_length))
    steps = {"jaxllm": ours(args.model, ids), "transformers": peer(args.model, ids)}
    rates: dict[str, list[float]] = {name: [] for name in steps}
    losses = {}
    for _ in range(1 + args.rounds):
        for name, step in steps.items():
            start = time.perf_counter()
            losses[name] = step()
            rates[name].append(ids.size / (time.perf_counter() - start))
    medians = {name: statistics.median(each[1:]) for name, each in rates.items()}  # the first round warms up
    for name, median in medians.items():
        print(f"{name:13}{median:7.1f} tokens a second, last loss {losses[name]:.4f}")
    print(f"ratio {medians['jaxllm'] / medians['transformers']:.2f}")


if __name__ == "__main__":
    main()
