"""Moving a state's sharded arrays between the devices and a step's folder. Each host handles only its own shards.

Orbax's own save has no checksums, and when one host's write fails it leaves the others waiting at a barrier.
"""

import math
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np
import tensorstore as ts
from etils.epath import Path
from jaxtyping import Array

from checkpoints_convert.blocks import Index, Shape
from checkpoints_convert.orbax_io import MAX_CHUNK_BYTES
from checkpoints_convert.zarr_io import naming, new_array, read_part
from jaxllm.devices import hosts

_CHUNK_BYTES = 4 * MAX_CHUNK_BYTES
_ARRAYS_AT_ONCE = 4


class HostCopy(NamedTuple):
    """The shards of an array that this host is to write."""

    shape: Shape
    dtype: np.dtype
    chunk: Shape
    shards: list[tuple[Index, np.ndarray]]


def as_plain(array: Array) -> Array:
    """An optimizer may keep a random key, which is stored as its integers."""
    return jax.random.key_data(array) if _is_key(array) else jax.numpy.asarray(array)


def copy_to_host(array: Array) -> HostCopy:
    array = as_plain(array)
    # An array that spans no other host is one that every host has whole.
    writes = hosts.is_first() or not array.is_fully_addressable
    own = [shard for shard in array.addressable_shards if writes and shard.replica_id == 0]
    # On CPU NumPy would share the buffer, which the next step overwrites.
    shards = [(x.index, np.array(x.data) if x.device.platform == "cpu" else np.asarray(x.data)) for x in own]
    chunk = _chunk_within(array.sharding.shard_shape(array.shape), array.dtype.itemsize)
    return HostCopy(array.shape, array.dtype, chunk, shards)


def write_copies(copies: Mapping[Path, HostCopy]) -> None:
    def write(path: Path, copy: HostCopy) -> None:
        with naming(f"Cannot write {path}"):
            array = new_array(path, copy.shape, copy.dtype, copy.chunk, creates=hosts.is_first(), synced=True)
            while copy.shards:  # each is freed as soon as it is written
                index, values = copy.shards.pop()
                array[index].write(values, can_reference_source_data_indefinitely=True).result()

    with ThreadPoolExecutor(_ARRAYS_AT_ONCE) as pool:
        list(pool.map(write, copies.keys(), copies.values()))


def read_like(stored: Mapping[Path, ts.TensorStore], templates: list[Array]) -> Iterator[Array]:
    """Each stored array, with the dtype and sharding of its template."""

    def read(path: Path, template: Array) -> Array:
        plain = as_plain(template)

        def read_shard(index: Index | None) -> np.ndarray:
            return read_part(stored[path], path, index or ()).astype(plain.dtype, copy=False)

        array = jax.make_array_from_callback(plain.shape, plain.sharding, read_shard)
        return jax.random.wrap_key_data(array, impl=jax.random.key_impl(template)) if _is_key(template) else array

    with ThreadPoolExecutor(_ARRAYS_AT_ONCE) as pool:
        yield from pool.map(read, stored.keys(), templates)


def _is_key(array: Array) -> bool:
    return isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _chunk_within(shard: Shape, itemsize: int) -> Shape:
    """A chunk divides the shard, so that no two hosts write one file. It is cut by layers first."""
    chunk = [max(size, 1) for size in shard]
    for axis in range(len(chunk) - 2):
        if math.prod(chunk) * itemsize > _CHUNK_BYTES:
            chunk[axis] = 1
    while math.prod(chunk) * itemsize > _CHUNK_BYTES and (even := [size for size in chunk if size % 2 == 0]):
        chunk[chunk.index(max(even))] //= 2
    return tuple(chunk)
