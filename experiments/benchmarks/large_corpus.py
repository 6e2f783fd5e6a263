"""Time and anonymous memory until `jaxllm train` has made its first step, on 50 and 500 MB of text. Linux only."""

import argparse
import json
import os
import random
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


def one_step(folder: Path, data: Path, run: str) -> dict[str, float]:
    """The seconds and the peak megabytes of all its processes, until the data is ready and until the run ends."""
    flags = {"model": folder / "tiny.json", "tokenizer": TOKENIZER, "data": data, "output": folder / run}
    flags |= {"token-cache": folder / "tokens", "steps": "1", "batch-size": "1", "validation-split": "0"}
    command = [sys.executable, "-m", "jaxllm", "train", *(f"--{name}={value}" for name, value in flags.items())]
    start, peak, log = time.perf_counter(), 0.0, folder / "log"
    figures: dict[str, float] = {}
    with log.open("w") as output, psutil.Popen(command, stdout=output, stderr=output) as child:
        while child.poll() is None:
            with suppress(psutil.Error):
                sizes = [process.memory_info() for process in (child, *child.children(recursive=True))]
                peak = max(peak, sum(size.rss - size.shared for size in sizes) / 1e6)
            if not figures and "Training on" in log.read_text():
                figures = {"data_seconds": time.perf_counter() - start, "data_mb": peak}
            time.sleep(0.1)
    assert child.returncode == 0, log.read_text()
    return figures | {"seconds": time.perf_counter() - start, "mb": peak}


def measure(suffix: str, megabytes: int, parent: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory(dir=parent) as name:
        folder, data = Path(name), Path(name, f"corpus{suffix}")
        sizes = {"vocab_size": 49152, "hidden_size": 32, "num_hidden_layers": 1, "max_position_embeddings": 256}
        (folder / "tiny.json").write_text(json.dumps(read_json(config_path("plamo3-tiny")) | sizes))
        write_corpus(data, megabytes)
        first = one_step(folder, data, "first")
        written = {path: path.stat().st_mtime_ns for path in (folder / "tokens").glob("*/*")}
        second = one_step(folder, data, "second")
        assert written == {path: path.stat().st_mtime_ns for path in (folder / "tokens").glob("*/*")}
    figures = first | {f"second_{name}": value for name, value in second.items() if "seconds" in name}
    print(f"{megabytes} MB of {suffix}:", {name: round(value, 1) for name, value in figures.items()}, flush=True)
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=50, help="of the smaller corpus")
    parser.add_argument("--folder", default=os.curdir, help="on a disk with room for three times the larger corpus")
    args = parser.parse_args()
    measure(".txt", 1, args.folder)  # so that every measured run finds its step compiled
    misses = 0
    for suffix in (".txt", ".jsonl"):
        small, large = (measure(suffix, size, args.folder) for size in (args.megabytes, 10 * args.megabytes))
        growth = max(large[name] - small[name] for name in ("data_mb", "mb"))
        ratio = large["data_seconds"] / small["data_seconds"]
        print(f"{suffix}: memory grows by {growth:.0f} MB, and the time until the data is ready by {ratio:.1f} times.")
        misses += growth > MOST_GROWTH_MB or ratio > MOST_RATIO
    sys.exit(misses)
