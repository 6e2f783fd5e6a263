"""One array of an Orbax checkpoint: a folder of Zarr chunks, each with a checksum."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorstore as ts
from etils.epath import Path

from checkpoints_convert.blocks import Index, Shape, aligned_empty
from checkpoints_convert.errors import CheckpointError
from checkpoints_convert.paths import in_bucket, resolved


def open_array(path: Path, shape: Shape | None = None) -> ts.TensorStore:
    wrong = "is damaged" if shape is None else f"does not have the shape {list(shape)}"
    with naming(f"{path} is missing, or {wrong}"):
        return ts.open(_store_spec(path, synced=False), read=True, shape=shape).result()


def read_part(array: ts.TensorStore, path: Path, index: Index = ()) -> np.ndarray:
    part = array[index].translate_to[0]
    result = aligned_empty(part.shape, part.dtype.numpy_dtype)
    with naming(f"{path} is damaged or incomplete"):
        ts.array(result, copy=False, write=True).write(part).result()
    return result


def new_array(
    path: Path, shape: Shape, dtype: np.dtype, chunk: Shape, *, creates: bool = True, synced: bool = False
) -> ts.TensorStore:
    """Of several hosts that fill an array, one `creates` it. The others need not wait for that one."""
    metadata = {
        "shape": shape,
        "data_type": dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk}},
        # Weights barely compress, and a checksum costs far less than trying.
        "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}],
    }
    spec = _store_spec(path, synced=synced) | {"metadata": metadata}
    return (ts.open(spec, create=True) if creates else ts.open(spec, open=True, assume_metadata=True)).result()


@contextmanager
def naming(fault: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:  # how TensorStore reports everything, followed by its own state
        gist = str(error).split(" [source")[0].split(" [tensorstore")[0]
        raise CheckpointError(f"{fault}: {gist}") from None


def _store_spec(path: Path, *, synced: bool) -> dict[str, Any]:
    place = f"{resolved(path)}/"
    return {
        "driver": "zarr3",
        "kvstore": place if in_bucket(path) else {"driver": "file", "path": place},
        # By default a lost chunk would read as zeros.
        "fill_missing_data_reads": False,
        "store_data_equal_to_fill_value": True,
        "context": {"file_io_sync": synced},
    }
