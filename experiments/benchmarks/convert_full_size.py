"""Converts a synthetic checkpoint with PLaMo 3 31B's widths, beside `cp` and `sync` on the same files. Linux only.

It needs twice the checkpoint in free disk: 1.1 GB, and 0.96 GB a layer. `--preset` takes another model's widths,
and its MXFP4 or FP8.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from checkpoints_convert.blocks import Index, index_shape
from checkpoints_convert.leaves import TensorInfo
from checkpoints_convert.mapping import DTYPES, Weights, tensor_shapes
from checkpoints_convert.safetensors_io import write_safetensors
from jaxllm.checkpoints.layout import stored_leaves
from jaxllm.families import describe
from jaxllm.families.presets import config_path
from jaxllm.files import read_json


class Noise(Weights):
    """Random bits, which no file system can compress."""

    generator = np.random.default_rng(0)

    def read_tensor(self, name: str, index: Index) -> np.ndarray:
        dtype = DTYPES[self.tensors[name].dtype]
        return self.generator.integers(0, 256**dtype.itemsize, index_shape(index), f"u{dtype.itemsize}").view(dtype)


def write_source(folder: Path, layers: int, values: type[Noise] = Noise, preset: str = "plamo3-31b") -> None:
    config = read_json(config_path(preset)) | {"num_hidden_layers": layers}
    leaves = stored_leaves(describe(config, "preset"))
    shapes = tensor_shapes(leaves)
    tensors = {
        name: TensorInfo(next(iter(leaf.dtypes), "BF16"), shapes[name]) for leaf in leaves for name in leaf.tensors
    }
    write_safetensors(values(leaves, "", tensors, "noise"), folder, lambda _: None)
    (folder / "config.json").write_text(json.dumps(config))


def measure(command: list[str], source: Path, target: Path) -> tuple[float, int]:
    """Seconds from a cold start until all is on disk, and the peak of anonymous memory."""
    os.sync()
    for path in source.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start, peak = time.perf_counter(), 0
    with psutil.Popen([*command, source, target]) as child:
        while child.poll() is None:
            memory = child.memory_info()
            peak = max(peak, memory.rss - memory.shared)
            time.sleep(0.02)
    assert child.returncode == 0
    os.sync()
    seconds = time.perf_counter() - start
    shutil.rmtree(target)
    return seconds, peak


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", default="plamo3-31b")
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--folder", default=".", help="on the disk to test")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        source, target = Path(folder, "source"), Path(folder, "target")
        write_source(source, args.layers, preset=args.preset)
        print(f"{args.layers} layers, {sum(path.stat().st_size for path in source.iterdir()) / 1e9:.1f} GB")
        copying, _ = measure(["cp", "-r", "--reflink=never"], source, target)
        converting, peak = measure([sys.executable, "-m", "jaxllm", "convert"], source, target)
    print(f"cp and sync {copying:.0f} s, convert {converting:.0f} s, ratio {converting / copying:.2f}")
    print(f"peak anonymous memory {peak / 1e6:.0f} MB")
