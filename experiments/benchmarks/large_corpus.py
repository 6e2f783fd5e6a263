"""Time and anonymous memory until `jaxllm train` has made its first step, on 50 and 500 MB of text. Linux only."""

import argparse
import json
import os
import random
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from jaxllm.families.presets import config_path
from jaxllm.files import read_json

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOST_GROWTH_MB, MOST_RATIO = 200, 12


def write_corpus(path: Path, megabytes: int) -> None:
    """Lines of Python's own library in a random order. In JSONL, each record has two of them."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    lines, rng = [line for source in sources for line in source.read_text("utf-8").splitlines(True)], random.Random(0)
    with path.open("w", encoding="utf-8") as file:
        while file.tell() < megabytes * 10**6:
            texts = ["".join(rng.choices(lines, k=2)) for _ in range(1000)]
            file.writelines(texts if path.suffix == ".txt" else (json.dumps({"text": x}) + "\n" for x in texts))


def first_step(folder: Path, data: Path, run: str) -> tuple[float, float]:
    """The seconds that a run of one step takes, and the peak megabytes of all its processes together."""
    flags = {"model": folder / "tiny.json", "tokenizer": TOKENIZER, "data": data, "output": folder / run}
    flags |= {"token-cache": folder / "tokens", "steps": "1", "batch-size": "1", "validation-split": "0"}
    command = [sys.executable, "-m", "jaxllm", "train", *(f"--{name}={value}" for name, value in flags.items())]
    start, peak = time.perf_counter(), 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as child:
        while child.poll() is None:
            with suppress(psutil.Error):
                sizes = [process.memory_info() for process in (child, *child.children(recursive=True))]
                peak = max(peak, sum(size.rss - size.shared for size in sizes))
            time.sleep(0.05)
    assert child.returncode == 0
    return time.perf_counter() - start, peak / 1e6


def measure(suffix: str, megabytes: int, parent: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory(dir=parent) as name:
        folder, data = Path(name), Path(name, f"corpus{suffix}")
        config = read_json(config_path("plamo3-tiny")) | {
            "vocab_size": 49152,
            "hidden_size": 32,
            "num_hidden_layers": 1,
        }
        (folder / "tiny.json").write_text(json.dumps(config | {"max_position_embeddings": 256}))
        write_corpus(data, megabytes)
        seconds, peak = first_step(folder, data, "first")
        written = {path: path.stat().st_mtime_ns for path in (folder / "tokens").glob("*/*")}
        seconds_again, _ = first_step(folder, data, "second")
        assert written == {path: path.stat().st_mtime_ns for path in (folder / "tokens").glob("*/*")}
        return {"seconds": seconds, "peak_mb": peak, "second_run_seconds": seconds_again}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=50, help="of the smaller corpus")
    parser.add_argument("--folder", default=os.curdir, help="on a disk with room for three times the larger corpus")
    args = parser.parse_args()
    misses = 0
    for suffix in (".txt", ".jsonl"):
        small, large = (measure(suffix, size, args.folder) for size in (args.megabytes, 10 * args.megabytes))
        growth, ratio = large["peak_mb"] - small["peak_mb"], large["seconds"] / small["seconds"]
        print(
            json.dumps({"kind": suffix, "small": small, "large": large, "growth_mb": growth, "ratio": ratio}),
            flush=True,
        )
        misses += growth > MOST_GROWTH_MB or ratio > MOST_RATIO
    sys.exit(misses)
