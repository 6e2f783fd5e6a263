"""CPU kernels in C++, which read stacked weights and the cache in place. XLA would copy a layer's slice first."""

from collections.abc import Sequence
from itertools import chain

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int, Int32, Shaped

from jaxllm.kernels.blockwise import Attended
from jaxllm.kernels.cpu_bfloat16 import from_storage
from jaxllm.kernels.ring import Chunk, Ring, Span
from jaxllm.spec import Activation
from jaxllm.spec.forms import Form


def products(
    x: Float[Array, "*batch inputs"],
    stacks: Sequence[Shaped[Array, "stack _ inputs"]],
    layer: Int[Array, ""],
    dtype: DTypeLike = jnp.float32,
    scales: Sequence[Float32[Array, "stack _ 1"]] = (),
    row_sums: Sequence[Int32[Array, "stack _ 1"]] = (),
    *,
    activation: Activation | None = None,
) -> Sequence[Float[Array, "*batch _"]]:
    """`x @ stack[layer].T` for each of the stacks, which share a dtype. Codes, in int8 or FP8, come with `scales`.

    With the `row_sums` of int8 codes, each row of `x` is quantized too.
    With an `activation`, the one result is `activation(first) * second`, of which each is rounded to `dtype` first.
    """
    assert all(stack.shape[2:] == x.shape[-1:] and stack.dtype == stacks[0].dtype for stack in stacks)
    assert stacks[0].dtype.name in (("int8", "uint8") if scales else ("float32", "bfloat16"))
    for stack, own in zip(stacks, scales, strict=bool(scales)):
        assert own.dtype == jnp.float32 and own.shape[1:] in ((stack.shape[1], 1), (1, 1))
    for stack, own in zip(stacks, row_sums, strict=bool(row_sums)):
        assert (x.dtype, stack.dtype, own.dtype) == (jnp.bfloat16, jnp.int8, jnp.int32)
        assert x.shape[-1] % 4 == 0 and own.shape[1:] == (stack.shape[1], 1)
    call = jax.ffi.ffi_call("jaxllm_products", _results(x, stacks, dtype, activation), vmap_method="sequential")
    return call(x, layer.astype(jnp.int32), *stacks, *scales, *row_sums, activation=activation or "")


def quantized_products(
    x: Float[Array, "*batch inputs"],
    form: Form,
    stacks: Sequence[Sequence[Shaped[Array, "stack _ _"]]],
    layer: Int[Array, ""],
    dtype: DTypeLike = jnp.float32,
    *,
    activation: Activation | None = None,
) -> Sequence[Float[Array, "*batch _"]]:
    """As `products`, for scales that change along a row. Each stack is the arrays of the form, in their order."""
    for codes, scales, *others in stacks:
        assert codes.itemsize == 1 and codes.shape[2] * form.codes_a_byte == x.shape[-1]
        assert codes.shape[1] % scales.shape[1] == codes.shape[2] % scales.shape[2] == 0
        assert form.codes_a_byte == 1 or scales.shape[1] == codes.shape[1]
        assert scales.dtype in (form.scale_dtype, jnp.float32) and 2 + len(others) == len(form.dtypes)
    results = _results(x, [codes for codes, *_ in stacks], dtype, activation)
    call = jax.ffi.ffi_call("jaxllm_quantized_products", results, vmap_method="sequential")
    return call(x, layer.astype(jnp.int32), *chain(*stacks), form=form.name, activation=activation or "")


def _results(
    x: Array, stacks: Sequence[Array], dtype: DTypeLike, activation: Activation | None
) -> list[jax.ShapeDtypeStruct]:
    assert {x.dtype.name, jnp.dtype(dtype).name} <= {"float32", "bfloat16"}
    results = [jax.ShapeDtypeStruct((*x.shape[:-1], stack.shape[1]), dtype) for stack in stacks]
    if activation:
        assert activation in ("silu", "gelu_tanh") and results == [results[0]] * 2
        results.pop()
    return results


def attend(
    queries: Float[Array, "batch time heads dim"],
    ring: Ring,
    layer: Int[Array, ""],
    span: Span,
    key_ends: Int[Array, " batch"],
    window: int | None,
    scale: float,
    firsts: Int[Array, " entries"] | None = None,
    dtype: DTypeLike = jnp.float32,
) -> Attended:
    """With `firsts`, the queries are one list, in which each entry's tokens begin at that index.

    Unlike the other kernels, it takes and gives unfolded heads: XLA's transposes would cost a tenth of a prefill.
    """
    key_dim, value_dim = ring.keys.shape[4], ring.values.shape[4]
    assert queries.shape[3] in (key_dim, key_dim + value_dim) and key_dim % 2 == queries.shape[3] % 2 == 0
    assert queries.dtype in (jnp.float32, jnp.bfloat16) and bool(ring.scales) == (ring.keys.dtype == jnp.int8)
    results = [jax.ShapeDtypeStruct((*queries.shape[:3], n), own) for n, own in ((value_dim, dtype), (1, jnp.float32))]
    table = (span.rows, jnp.zeros(0)) if span.table is None else span.table
    optional = (jnp.zeros(0) if x is None else x for x in (span.ahead, firsts))
    places = (x.astype(jnp.int32) for x in (layer, *table, span.starts, span.lengths, key_ends, *optional))
    arrays = (queries, ring.keys, ring.values, *places, *ring.scales)
    call = jax.ffi.ffi_call("jaxllm_attention", results, vmap_method="sequential")
    return Attended(*call(*arrays, window=np.int64(window or 2**31), scale=np.float32(scale)))


def write(
    pool: Ring, chunk: Chunk, layer: Int[Array, ""], pages: Int[Array, "batch time"], slots: Int[Array, "batch time"]
) -> Ring:
    """A scatter. XLA's own would be fused with RoPE, and neither would then be vectorised."""
    (olds, structure), news = jax.tree.flatten(pool), jax.tree.leaves(chunk)
    for old, new in zip(olds, news, strict=True):
        assert new.shape == (*pages.shape, old.shape[2], *old.shape[4:]) and slots.shape == pages.shape
        assert new.dtype == from_storage(old).dtype
    places = [x.astype(jnp.int32) for x in (layer, pages, slots)]
    results = [jax.ShapeDtypeStruct(old.shape, old.dtype) for old in olds]
    aliases = {len(places) + number: number for number in range(len(olds))}
    call = jax.ffi.ffi_call("jaxllm_write", results, input_output_aliases=aliases)
    return jax.tree.unflatten(structure, call(*places, *olds, *news))


def summary(logits: Float32[Array, "*batch vocab"]) -> tuple[Int[Array, "*batch"], Float32[Array, "*batch"]]:
    """`argmax` and `logsumexp` of each row."""
    assert logits.dtype == jnp.float32
    results = [jax.ShapeDtypeStruct(logits.shape[:-1], dtype) for dtype in (jnp.int32, jnp.float32)]
    best, log_total = jax.ffi.ffi_call("jaxllm_summary", results)(logits)
    return best, log_total


def zeros(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """They take memory only as they are written."""
    return jax.ffi.ffi_call("jaxllm_zeros", jax.ShapeDtypeStruct(shape, dtype))()
