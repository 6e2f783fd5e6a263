"""What keeping an adapter apart from its BF16 base saves of a short training, and what it costs in speed.

Needs the train extra.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import jaxllm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "The capital of Zorvania is Quillmere, where Odessa Varnakle invented the flumbotron in 1893."
ROUNDS = 5


def load(source: str | Path, dtype: str = "bfloat16") -> jaxllm.LanguageModel:
    return jaxllm.load(source, dtype=dtype, max_length=1024, max_batch_size=1, prefix_cache_gib=0)


def mean_logprob(lm: jaxllm.LanguageModel) -> float:
    return float(np.mean(lm.score(TEXT).logprobs))


def seconds(lm: jaxllm.LanguageModel, prompt_tokens: int, new_tokens: int) -> float:
    start = time.perf_counter()
    lm.generate(list(range(100, 100 + prompt_tokens)), max_new_tokens=new_tokens, ignore_eos=True)
    return time.perf_counter() - start


with tempfile.TemporaryDirectory() as folder:
    data, run = Path(folder, "text.jsonl"), Path(folder, "run")
    data.write_text(20 * (json.dumps({"text": TEXT}) + "\n"))
    flags = f"--model {MODEL} --lora-rank 16 --steps 10 --batch-size 1 --seq-length 64".split()
    subprocess.run([sys.executable, "-m", "jaxllm", "train", *flags, "--data", data, "--output", run], check=True)

    exact = mean_logprob(load(run, "float32")) - mean_logprob(load(MODEL, "float32"))
    base, apart, merged = load(MODEL), load(run), load(jaxllm.export(run, Path(folder, "merged")))
    for name, lm in (("apart", apart), ("merged", merged)):
        print(f"BF16, {name}: {(mean_logprob(lm) - mean_logprob(base)) / exact:.1%} of float32's gain of {exact:.3f}")
    for name, sizes in (("prefill", (512, 1)), ("decode", (8, 128))):
        of_base, of_adapted = np.min([[seconds(lm, *sizes) for lm in (base, apart)] for _ in range(ROUNDS)], axis=0)
        print(f"{name}: {of_adapted / of_base:.2f} times the base's {of_base:.3f} s")
