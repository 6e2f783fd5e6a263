"""A quantized matrix on the devices, in any form."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec
from jax.tree_util import GetAttrKey
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int, Int32, Shaped

from jaxllm.devices.mesh_rules import mesh_axes
from jaxllm.kernels import cpu_bfloat16, eight_bit, native
from jaxllm.kernels.backend import Backend, left_out
from jaxllm.kernels.blockwise import product
from jaxllm.kernels.matmul import CompositeWeight, Layer, linear
from jaxllm.spec import Activation
from jaxllm.spec.forms import INT8, WHOLE, Block, Codes, EightBitForm, Form, Shape
from jaxllm.spec.parameter import Axes

HOW_TO_EDIT = "Put an array in its place, or edit the dequantized copy that `jaxllm convert --dtype` makes."
Split = tuple[str | None, str | None]  # "tp" if that splits the outputs, and if it splits the inputs
_TILE, _NARROWEST_BLOCK = 64, 16  # of the dequant kernel, in weights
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
    axes: Axes = field(default=(), kw_only=True)  # as declared, for a kernel that runs on each device's share
    # Of the codes in each block of a row. The zero point of a token's inputs multiplies them.
    # `replace` drops them, since they may not be those of other codes. Without them, inputs stay as they are.
    row_sums: Int32[Any, "*stack outputs input_blocks"] | Any = field(default=None, init=False)

    why_no_array = f"This weight is codes and scales, and takes no arithmetic. {HOW_TO_EDIT}"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[GetAttrKey, Any]], tuple[Form, Axes]]:
        return [(key, getattr(self, key.name)) for key in _KEYS], (self.form, self.axes)

    @classmethod
    def tree_unflatten(cls, static: tuple[Form, Axes], arrays: Sequence[Any]) -> Self:
        form, axes = static
        return cls.holding(form, *arrays, axes=axes)

    @classmethod
    def holding(
        cls,
        form: Form,
        codes: Any,
        scales: Any,
        zero_points: Any = None,
        global_scale: Any = None,
        row_sums: Any = None,
        *,
        axes: Axes = (),
    ) -> Self:
        matrix = cls(form, codes, scales, zero_points, global_scale, axes=axes)
        object.__setattr__(matrix, "row_sums", row_sums)
        return matrix

    @classmethod
    def of(cls, x: Float[Array, "*stack outputs inputs"], form: Form = INT8, axes: Axes = ()) -> Self:
        x = x.astype(jnp.float32)
        scales = form.scales_for(x)
        return cls(form, form.codes(x, scales), scales, axes=axes).with_row_sums()

    def with_row_sums(self) -> Self:
        """The same matrix with those made anew, if its form has them."""
        if "row_sums" not in self.form.held_dtypes:
            return self
        by_block = self.codes.reshape(*self.shape[:-1], self.scales.shape[-1], -1)
        return self.holding(self.form, **self.parts, row_sums=by_block.sum(axis=-1, dtype=jnp.int32), axes=self.axes)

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
    def lacks_row_sums(self) -> bool:
        return self.row_sums is None and "row_sums" in self.form.held_dtypes

    @property
    def numbers(self) -> Shaped[Array, "*stack outputs inputs"]:
        """The codes as the numbers that some chips multiply."""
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

    def split_on(self, mesh: Mesh) -> Split:
        sizes, axes = {**mesh.shape, "fsdp": 1}, (None, None, *self.axes)[-2:]
        by_outputs, by_inputs = (mesh_axes(sizes, axis, n) for axis, n in zip(axes, self.shape[-2:], strict=True))
        return "tp" if by_outputs else None, "tp" if by_inputs else None

    def shard_by_shard(
        self,
        matmul: Callable[[Array, Self], Array],
        x: Float[Array, "*batch inputs"],
        mesh: Mesh,
        split: Split,
        **options: Any,
    ) -> Float[Array, "*batch outputs"]:
        """Runs `matmul` on each device's share, and adds up their results. `options` are those of `shard_map`."""
        by_outputs, by_inputs = split

        def on_device(x: Array, own: Self) -> Array:
            return jax.lax.psum(matmul(x, own), by_inputs or ())

        by_row = mesh_axes(mesh.shape, "batch", len(x)) if x.ndim > 1 else ()
        batch = [by_row or None, *[None] * x.ndim][: x.ndim - 1]
        specs = (PartitionSpec(*batch, by_inputs), self.partitioned((by_outputs, by_inputs)))
        result = PartitionSpec(*batch, by_outputs)
        return jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=result, **options)(x, self)

    def in_blocks(self, block: Block) -> Self:
        """The same matrix with a scale for each `block`. It suits a matmul only if those are whole."""
        names = self.parts.keys() & {"scales", "zero_points"}
        parts = {name: reblocked(self.parts[name], self.block, block, self.shape) for name in names}
        return replace(self, **parts).with_row_sums()

    @classmethod
    def matmuls(
        cls, x: Float[Array, "*batch inputs"], weights: Sequence[Self], backend: Backend, dtype: DTypeLike
    ) -> list[Float[Array, "*batch _"]]:
        first = weights[0]
        if not _are_alike(weights):
            return [linear(x, weight, backend, dtype) for weight in weights]
        if first.form.has_plain_codes:
            return eight_bit.matmuls(x, weights, backend, dtype)
        if isinstance(first.codes, Layer):
            return _natively(x, weights, dtype)
        return [weight._dequantizing_matmul(x, backend, dtype) for weight in weights]

    def gated_matmul(
        self, x: Float[Array, "*batch inputs"], up: Self, activation: Activation, backend: Backend
    ) -> Float[Array, "*batch outputs"] | None:
        if not (isinstance(self.codes, Layer) and _are_alike([self, up])):
            return None
        if self.form.has_plain_codes:
            return eight_bit.natively(x, [self, up], backend, x.dtype, activation)[0]
        return _natively(x, [self, up], x.dtype, activation)[0]

    def expert_matmul(self, x: Array, product: Callable[[Array, Any], Array], pick: Callable[[Array], Array]) -> Array:
        return product(x, self)

    def _dequantizing_matmul(
        self, x: Float[Array, "*batch inputs"], backend: Backend, dtype: DTypeLike
    ) -> Float[Array, "*batch outputs"]:
        shares = [backend.mesh.shape["tp"] if axis else 1 for axis in self.split_on(backend.mesh)]
        if self.suits_dequant_kernel(backend, x.dtype, shares):
            return _in_dequant_kernel(backend, dtype, x, jax.lax.stop_gradient(self))
        # With more rows, the blocks' partial results would take more bytes than the dequantized matrix does.
        if 2 * math.prod(x.shape[:-1]) > self.block[1]:
            return linear(x, self.dequantized_for(x), backend, dtype)
        rows = x.reshape(-1, x.shape[-1]).astype(cpu_bfloat16.batched_dtype(backend, x.dtype))
        return self.matmul_by_blocks(rows).reshape(*x.shape[:-1], -1).astype(dtype)

    def suits_dequant_kernel(self, backend: Backend, dtype: DTypeLike, shares: Sequence[int] = (1, 1)) -> bool:
        """`dtype` is that of the inputs. `shares` are how many devices split the rows, and how many the columns."""
        if "dequant" not in backend.matmuls or "dequant" in left_out.value or dtype != jnp.bfloat16:
            return False
        rows, columns = self.block
        has_whole_tiles = all(size // n % _TILE == 0 for size, n in zip(self.shape[-2:], shares, strict=True))
        columns_suit = columns == self.shape[-1] or (columns >= _NARROWEST_BLOCK and columns.bit_count() == 1)
        return has_whole_tiles and columns_suit and (rows == 1 or rows % _TILE == 0)

    def matmul_by_blocks(self, x: Float[Array, "rows inputs"]) -> Float32[Array, "rows outputs"]:
        """`x @ self.T`, as a matmul for each run of inputs that shares its scales. It suits a few rows."""
        blocks = self.scales.shape[-1]
        unscaled = self.unscaled(x.dtype).reshape(self.shape[0], blocks, -1)
        parts = product("rbi,obi->bro", x.reshape(len(x), blocks, -1), unscaled)
        return (parts * self.row_factors().T[:, None]).sum(axis=0)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _in_dequant_kernel(
    backend: Backend, dtype: DTypeLike, x: Float[Array, "*batch inputs"], weight: Quantized
) -> Float[Array, "*batch outputs"]:
    from jaxllm.kernels import quantized_mosaic  # only now, since Pallas is slow to import

    matmul = partial(quantized_mosaic.matmul, dtype=dtype, interpret=backend.platform != "gpu")
    return weight.shard_by_shard(matmul, x, backend.mesh, weight.split_on(backend.mesh), check_vma=False)


@_in_dequant_kernel.defjvp
def _with_dequantized_tangent(
    backend: Backend, dtype: DTypeLike, primals: tuple[Array, Quantized], tangents: tuple[Array, Any]
) -> tuple[Array, Array]:
    (x, weight), (dx, _) = primals, tangents
    return _in_dequant_kernel(backend, dtype, x, weight), linear(dx, weight.dequantized_for(x), backend, dtype)


def _natively(
    x: Float[Array, "*batch inputs"],
    weights: Sequence[Quantized],
    dtype: DTypeLike,
    activation: Activation | None = None,
) -> list[Float[Array, "*batch _"]]:
    """In the CPU kernel, which takes weights whose arrays are `Layer`s."""
    stacks, first = [[layer.stack for layer in weight.parts.values()] for weight in weights], weights[0]
    return list(native.quantized_products(x, first.form, stacks, first.codes.index, dtype, activation=activation))


def _are_alike(weights: Sequence[Quantized]) -> bool:
    return len({(weight.form, weight.row_sums is None) for weight in weights}) == 1


def reblocked(scales: Shaped[Array, "*stack _ _"], own: Block, block: Block, matrix: Shape) -> Any:
    """From an entry for each `own` block of a matrix to one for each `block`, which takes that of its first weight."""
    for axis in (-2, -1):
        firsts = np.arange(0, matrix[axis], block[axis])
        if len(firsts) != scales.shape[axis]:
            scales = scales.take(firsts // own[axis], axis=axis)
    return scales


def random_parts(key: Array, form: Form, shape: Shape, radius: float) -> dict[str, Any]:
    """Random codes, and scales that give about the variance of a uniform distribution of that radius."""
    every_code = _usable(form, np.arange(256, dtype=np.uint8)[:, None], np)
    own_radius = np.sqrt(3 * np.mean(form.values(every_code, np.float32) ** 2))
    spread = 0 if form.block[0] == WHOLE else 0.3  # the parts of a fused matrix may share such a scale
    keys = dict(zip(form.dtypes, jax.random.split(key, len(form.dtypes)), strict=True))
    blocks = form.shape_of("scales", shape)
    factors = jax.random.uniform(keys["scales"], blocks, minval=1 - spread, maxval=1 + spread) * radius / own_radius
    parts = {"codes": _usable(form, jax.random.bits(keys["codes"], form.shape_of("codes", shape), jnp.uint8), jnp)}
    if form.has_zero_points:
        parts["zero_points"] = jax.random.randint(keys["zero_points"], blocks, -1, 2, jnp.int8)
    if form.has_global_scale:
        parts["global_scale"] = jnp.full(form.shape_of("global_scale", shape), own_radius / radius, jnp.float32)
        factors *= parts["global_scale"]
    return parts | {"scales": form.scales_near(factors)}


def _usable(form: Form, bits: Codes, xp: Any) -> Codes:
    """Zeros in place of NaN, and of the value that has no opposite, which would shift the mean."""
    sizes = abs(form.values(bits.view(form.code_dtype)[..., None], np.float32)).max(axis=-1)
    return xp.where(sizes <= form.largest, bits, np.uint8(form.zero)).view(form.code_dtype)
