"""Trains a tiny PLaMo 3 on Python's own library with `jaxllm train`, exports it, and samples from the export."""

import json
import subprocess
import sys
from pathlib import Path

from plots import draw
from python_text import library_files

import jaxllm

RUN, EXPORT = Path("build/scratch-run"), Path("build/scratch-export")
recipe = Path(__file__).parents[1] / "configs" / "pretrain-tiny.toml"
data = [word for path in library_files()[::4] for word in ("--data", str(path))]
subprocess.run([sys.executable, "-m", "jaxllm", "train", recipe, *data, "--output", RUN], check=True)

lines = [json.loads(line) for line in (RUN / "metrics.jsonl").read_text().splitlines()]
curves = {key: {line["step"]: line[key] for line in lines if key in line} for key in ("loss", "validation_loss")}
draw(curves, "Nats a byte", "train_from_scratch")

lm = jaxllm.load(jaxllm.export(RUN, EXPORT, overwrite=True), max_length=128, max_batch_size=1)
for prompt in ("def __init__(", "import "):
    print(prompt + lm.generate(prompt, temperature=0.5, seed=0, max_new_tokens=100).text, end="\n\n")
