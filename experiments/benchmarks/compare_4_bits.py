"""What int4 and llama.cpp's Q4_0 each lose beside the same engine's BF16, on the same tokens. Needs the peers extra."""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import transformers
from peers import LlamaCpp, quantize_to_q4_0, write_gguf

import jaxllm
from jaxllm.kernels.native.build import thread_count

Logits = Callable[[list[int]], np.ndarray]


def report(name: str, plain: Logits, quantized: Logits, rows: list[list[int]]) -> None:
    losses, divergences = [], []
    for row in rows:
        before, after = (np.asarray(jax.nn.log_softmax(logits(row)[:-1])) for logits in (plain, quantized))
        losses.append([-own[np.arange(len(own)), row[1:]] for own in (before, after)])
        divergences.append((np.exp(before) * (before - after)).sum(axis=-1))
    in_bf16, in_4_bits = np.exp(np.concatenate(losses, axis=1).mean(axis=1))
    rise, divergence = in_4_bits / in_bf16 - 1, np.concatenate(divergences).mean()
    print(f"{name:15} perplexity {in_bf16:.3f} to {in_4_bits:.3f} ({rise:+.2%}), KL divergence {divergence:.4f}")


def ours(model: str, quantize: str | None, length: int) -> Logits:
    lm = jaxllm.load(model, dtype="bfloat16", quantize=quantize, max_length=length)
    return lambda row: np.asarray(lm.logits([row]))[0]


def theirs(path: Path, length: int) -> Logits:
    engine = LlamaCpp(path, thread_count(), length, 1, flash=True)
    return lambda row: engine.logits([row], after_each=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--length", type=int, default=2048, help="The text is cut into rows of so many tokens.")
    args = parser.parse_args()

    ids = transformers.AutoTokenizer.from_pretrained(args.model)(args.text.read_text()).input_ids
    rows = [ids[start : start + args.length] for start in range(0, len(ids) - 1, args.length)]
    report("jaxllm int4", ours(args.model, None, args.length), ours(args.model, "int4", args.length), rows)
    with tempfile.TemporaryDirectory() as folder:
        plain, quantized = Path(folder, "BF16"), Path(folder, "Q4_0")
        write_gguf(transformers.AutoModelForCausalLM.from_pretrained(args.model), plain, "BF16")
        quantize_to_q4_0(plain, quantized)
        report("llama.cpp Q4_0", theirs(plain, args.length), theirs(quantized, args.length), rows)


if __name__ == "__main__":
    main()
