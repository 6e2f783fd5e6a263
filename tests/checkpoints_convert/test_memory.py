import json
import math
import shutil
import sys
import time

import psutil
import pytest

from checkpoints_convert.leaves import Leaf
from checkpoints_convert.orbax_io import MAX_CHUNK_BYTES, chunk_shape
from tests.support.checkpoints import PLAMO, plamo_shapes


def write_zeros(folder, **changes):
    """A sparse file, so that a large checkpoint takes no time to make."""
    header, size = {}, 0
    for name, shape in plamo_shapes(PLAMO | changes).items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [size, size := size + 2 * math.prod(shape)]}
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(PLAMO | changes))
    with (folder / "model.safetensors").open("wb") as file:
        text = json.dumps(header).encode()
        file.truncate(file.write(len(text).to_bytes(8, "little") + text) + size)
    return folder


def peak_anonymous_bytes(source):
    """Of one process that converts and then exports."""
    script = "import sys, jaxllm; jaxllm.export(jaxllm.convert(*sys.argv[1:3]), sys.argv[3])"
    peak = 0
    with psutil.Popen([sys.executable, "-c", script, source, source.with_name("a"), source.with_name("b")]) as child:
        while child.poll() is None:
            memory = child.memory_info()
            peak = max(peak, memory.rss - memory.shared)
            time.sleep(0.005)
    assert child.returncode == 0
    shutil.rmtree(source.parent)
    return peak


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports anonymous memory")
def test_peak_memory_follows_neither_the_layers_nor_the_largest_tensor(tmp_path):
    widths = {"hidden_size": 1024, "intermediate_size": 2048}
    small = peak_anonymous_bytes(write_zeros(tmp_path / "small" / "s", num_hidden_layers=8, **widths))
    # 540 MB in one tensor, and 420 MB in the layers.
    large = peak_anonymous_bytes(
        write_zeros(tmp_path / "large" / "s", num_hidden_layers=32, vocab_size=2**18, **widths)
    )
    assert large < min(small + 250e6, 1.5e9)


@pytest.mark.parametrize(
    ("shape", "axis"), [((8, 25600, 5120), 1), ((8, 5120, 25600), 2), ((8, 1024, 5120), 1), ((8, 5120, 8192), 2)]
)
def test_chunks_divide_the_31bs_shards(shape, axis):
    chunk = chunk_shape(Leaf("leaf", shape, (), stacked=1, sharded_axis=axis), 2)
    assert shape[axis] // 16 % chunk[axis] == 0
    assert 2 * math.prod(chunk) <= MAX_CHUNK_BYTES
