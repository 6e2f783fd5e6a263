"""A quantized matrix on the devices, in any form."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jax.tree_util import GetAttrKey
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int, Int32, Shaped

from jaxllm.kernels import cpu_bfloat16, eight_bit, native
from jaxllm.kernels.backend import Backend
from jaxllm.kernels.blockwise import product
from jaxllm.kernels.matmul import CompositeWeight, Layer, linear
from jaxllm.spec import Activation
from jaxllm.spec.forms import INT8, WHOLE, Block, EightBitForm, Form, Shape

HOW_TO_EDIT = "Put an array in its place, or edit the dequantized copy that `jaxllm convert --dtype` makes."
_KEYS = [GetAttrKey(name) for name in ("codes", "scales", "zero_points", "global_scale", "row_sums")]


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True)
class Quantized(CompositeWeight):
    """`form` says what the arrays mean. Their shapes give the size of a block, and every block is whole."""

    form: Form
    codes: Shaped[Any, "*stack outputs bytes"]
    scales: Shaped[Any, "*stack output_blocks input_blocks"]
    zero_points: Shaped[Any, "*stack output_blocks input_blocks"] | None = None
    global_scale: Float32[Any, "*stack 1 1"] | None = None
    # Of the codes in each block of a row. The zero point of a token's inputs multiplies them.
    # `replace` drops them, since they may not be those of other codes. Without them, inputs stay as they are.
    row_sums: Int32[Any, "*stack outputs input_blocks"] | Any = field(default=None, init=False)

    why_no_array = f"This weight is codes and scales, and takes no arithmetic. {HOW_TO_EDIT}"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[GetAttrKey, Any]], Form]:
        return [(key, getattr(self, key.name)) for key in _KEYS], self.form

    @classmethod
    def tree_unflatten(cls, form: Form, arrays: Sequence[Any]) -> Self:
        return cls.holding(form, *arrays)

    @classmethod
    def holding(
        cls,
        form: Form,
        codes: Any,
        scales: Any,
        zero_points: Any = None,
        global_scale: Any = None,
        row_sums: Any = None,
    ) -> Self:
        matrix = cls(form, codes, scales, zero_points, global_scale)
        object.__setattr__(matrix, "row_sums", row_sums)
        return matrix

    @classmethod
    def of(cls, x: Float[Array, "*stack outputs inputs"], form: Form = INT8) -> Self:
        """The nearest matrix with a scale for each row."""
        assert isinstance(form, EightBitForm)
        x = x.astype(jnp.float32)
        scales = form.row_scales(x)
        return cls(form, form.codes(x, scales), scales).with_row_sums()

    def with_row_sums(self) -> Self:
        """The same matrix with those made anew, if its form has them."""
        if "row_sums" not in self.form.held_dtypes:
            return self
        by_block = self.codes.reshape(*self.shape[:-1], self.scales.shape[-1], -1)
        return self.holding(self.form, **self.parts, row_sums=by_block.sum(axis=-1, dtype=jnp.int32))

    @property
    def parts(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.form.dtypes}

    @property
    def shape(self) -> Shape:
        return (*self.codes.shape[:-1], self.codes.shape[-1] * self.form.codes_a_byte)

    @property
    def block(self) -> Block:
        return self.block_of("scales")

    def block_of(self, part: str) -> Block:
        rows, columns = self.parts[part].shape[-2:]
        return self.shape[-2] // rows, self.shape[-1] // columns

    @property
    def has_own_dtypes(self) -> bool:
        """BF16 scales are held as float32 if they were stored in another float."""
        dtypes = ((self.parts[name].dtype, own) for name, own in self.form.dtypes.items())
        return all(dtype == own or (dtype, own) == (jnp.float32, "bfloat16") for dtype, own in dtypes)

    @property
    def has_plain_codes(self) -> bool:
        """Whether a kernel can take the codes for a matrix of numbers, and leave the scales to its results."""
        return isinstance(self.form, EightBitForm) and self.form.block[1] == WHOLE

    @property
    def lacks_row_sums(self) -> bool:
        return self.row_sums is None and "row_sums" in self.form.held_dtypes

    @property
    def numbers(self) -> Shaped[Array, "*stack outputs inputs"]:
        """That matrix."""
        assert isinstance(self.form, EightBitForm)
        return self.form.numbers(self.codes)

    def unscaled(self, dtype: DTypeLike) -> Float[Array, "*stack outputs inputs"]:
        """The matrix without its factors, which BF16 holds exactly."""
        values = self.form.values(self.codes, dtype)
        if self.zero_points is None:
            return values
        rows, columns = self.block
        return values - self.zero_points.astype(dtype).repeat(rows, axis=-2).repeat(columns, axis=-1)

    def row_factors(self) -> Float32[Array, "*stack outputs input_blocks"]:
        return self.form.factors(self.scales, self.global_scale).repeat(self.block[0], axis=-2)

    def as_array(self, dtype: DTypeLike) -> Float[Array, "*stack outputs inputs"]:
        return (self.unscaled(jnp.float32) * self.row_factors().repeat(self.block[1], axis=-1)).astype(dtype)

    def dequantized_for(self, x: Float[Array, "..."]) -> Float[Array, "*stack outputs inputs"]:
        """The matrix in the dtype of `x`, made no earlier than `x` is. Otherwise a loop might keep every layer's."""
        tied, _ = jax.lax.optimization_barrier((self, jax.lax.stop_gradient(x)))
        return tied.as_array(x.dtype)

    def rows(
        self, ids: Int[Array, "*batch"], take: Callable[[Array, Array], Array], dtype: DTypeLike
    ) -> Float[Array, "*batch inputs"]:
        taken: Any = {name: take(x, ids // self.block_of(name)[0]) for name, x in self.parts.items()}
        return replace(self, **taken).as_array(dtype)

    def partitioned(self, spec: Sequence[Any]) -> Self:
        def of_part(array: Array) -> PartitionSpec:
            return PartitionSpec(*(axes if size > 1 else None for axes, size in zip(spec, array.shape, strict=True)))

        return jax.tree.map(of_part, self)

    def in_blocks(self, block: Block) -> Self:
        """The same matrix with a scale for each `block`. It suits a matmul only if those are whole."""
        names = self.parts.keys() & {"scales", "zero_points"}
        parts = {name: reblocked(self.parts[name], self.block, block, self.shape) for name in names}
        return replace(self, **parts).with_row_sums()

    @classmethod
    def matmuls(
        cls, x: Float[Array, "*batch inputs"], weights: Sequence[Self], backend: Backend, dtype: DTypeLike
    ) -> list[Float[Array, "*batch _"]]:
        if _have_alike_plain_codes(weights):
            return eight_bit.matmuls(x, weights, backend, dtype)
        if len(weights) > 1:
            return [linear(x, weight, backend, dtype) for weight in weights]
        return [weights[0]._dequantizing_matmul(x, backend, dtype)]

    def gated_matmul(
        self, x: Float[Array, "*batch inputs"], up: Self, activation: Activation, backend: Backend
    ) -> Float[Array, "*batch outputs"] | None:
        if not (isinstance(self.codes, Layer) and _have_alike_plain_codes([self, up])):
            return None
        return eight_bit.natively(x, [self, up], backend, x.dtype, activation)[0]

    def expert_matmul(self, x: Array, product: Callable[[Array, Any], Array], pick: Callable[[Array], Array]) -> Array:
        return product(x, self)

    def _dequantizing_matmul(
        self, x: Float[Array, "*batch inputs"], backend: Backend, dtype: DTypeLike
    ) -> Float[Array, "*batch outputs"]:
        if isinstance(self.codes, Layer):
            stacks = [layer.stack for layer in self.parts.values()]
            return native.quantized_product(x, self.form, stacks, self.codes.index).astype(dtype)
        # With more rows, the blocks' partial results would take more bytes than the dequantized matrix does.
        if 2 * math.prod(x.shape[:-1]) > self.block[1]:
            return linear(x, self.dequantized_for(x), backend, dtype)
        rows = x.reshape(-1, x.shape[-1]).astype(cpu_bfloat16.batched_dtype(backend, x.dtype))
        return self.matmul_by_blocks(rows).reshape(*x.shape[:-1], -1).astype(dtype)

    def matmul_by_blocks(self, x: Float[Array, "rows inputs"]) -> Float32[Array, "rows outputs"]:
        """`x @ self.T`, as a matmul for each run of inputs that shares its scales. It suits a few rows."""
        blocks = self.scales.shape[-1]
        unscaled = self.unscaled(x.dtype).reshape(self.shape[0], blocks, -1)
        parts = product("rbi,obi->bro", x.reshape(len(x), blocks, -1), unscaled)
        return (parts * self.row_factors().T[:, None]).sum(axis=0)


def _have_alike_plain_codes(weights: Sequence[Quantized]) -> bool:
    kinds = {(weight.form, weight.row_sums is None) for weight in weights}
    return len(kinds) == 1 and weights[0].has_plain_codes


def reblocked(scales: Shaped[Array, "*stack _ _"], own: Block, block: Block, matrix: Shape) -> Any:
    """From an entry for each `own` block of a matrix to one for each `block`, which takes that of its first weight."""
    for axis in (-2, -1):
        firsts = np.arange(0, matrix[axis], block[axis])
        if len(firsts) != scales.shape[axis]:
            scales = scales.take(firsts // own[axis], axis=axis)
    return scales
