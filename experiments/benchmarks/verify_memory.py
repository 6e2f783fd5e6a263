"""The peak memory of `jaxllm verify` on a synthetic checkpoint with PLaMo 3 31B's widths and window. Linux only.

It needs 1.1 GB of disk, and 0.96 GB a layer.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from convert_full_size import Noise, write_source

from checkpoints_convert.blocks import Index


class SmallNoise(Noise):
    def read_tensor(self, name: str, index: Index) -> np.ndarray:
        noise = super().read_tensor(name, index)
        return (noise.view(np.uint16) & 0x80FF | 0x3C00).view(noise.dtype)  # of either sign, from 1/128 to 1/32


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--layers", type=int, default=8)
parser.add_argument("--folder", default=".")
args = parser.parse_args()
with tempfile.TemporaryDirectory(dir=args.folder) as folder:
    write_source(Path(folder, "source"), args.layers, SmallNoise)
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "jaxllm", "verify", Path(folder, "source")], check=True)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
print(f"{args.layers} layers: {time.perf_counter() - start:.0f} s, and {peak / 1e9:.1f} GB resident at the peak")
