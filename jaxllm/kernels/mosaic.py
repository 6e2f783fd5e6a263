"""What the Mosaic GPU kernels share: launching one, and products on Hopper's tensor cores."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Shaped

Ref = Any
LINES = 64  # the rows of a product on the tensor cores


def kernel(body: Callable[..., None], results: Any, grid: Mapping[str, int], *, interpret: bool) -> Callable[..., Any]:
    """`body` gets references to the inputs and then to the results. It finds its place by the names in `grid`."""
    # No sum here crosses warps, and heads of 512 need the shared memory that would be kept for one.
    options = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Warpgroup, reduction_scratch_bytes=0)
    return plgpu.kernel(
        body,
        out_type=results,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        compiler_params=options,
        interpret=_interpreter() if interpret else None,
    )


def divide(index: Array, divisor: int) -> tuple[Array, Array]:
    """`divmod` for a number that is not negative."""
    return lax.div(index, jnp.int32(divisor)), lax.rem(index, jnp.int32(divisor))


def product_with_transpose(left: Ref, right: Ref) -> Float[Array, "lines columns"]:
    """`left @ right.T`, of two blocks in shared memory."""

    def multiply(total: Ref) -> Array:
        plgpu.wgmma(total, left, right.transpose((1, 0)))
        return total[...]

    return pl.run_scoped(multiply, plgpu.ACC((left.shape[0], right.shape[0]), jnp.float32))


def add_product(
    total: Float[Array, "lines columns"], left: Float[Array, "lines inner"], right: Ref, *, interpret: bool
) -> Float[Array, "lines columns"]:
    """`total + left @ right`, where only `right` is in shared memory."""
    if interpret:  # the interpreter has no product with an operand in registers
        return total + jnp.dot(left, right[...], preferred_element_type=jnp.float32)
    return pl.run_state(lambda ref: plgpu.wgmma(ref, left, right))(plgpu.ACC.init(total))


def accumulate(total: Ref, left: Float[Array, "lines inner"], right: Ref, *, interpret: bool) -> None:
    """Starts `total += left @ right`, of an accumulator, registers and a block in shared memory."""
    if not interpret:
        plgpu.wgmma(total, left, right)
        return

    def through(staged: Ref) -> None:
        staged[...] = left
        plgpu.commit_smem()
        plgpu.wgmma(total, staged, right)

    pl.run_scoped(through, plgpu.SMEM(left.shape, left.dtype))


def load_by_line(vector: Ref) -> Shaped[Array, " lines"]:
    """Reads from global memory, with any stride, so that each thread gets the values of its own lines."""
    load: Any = plgpu.load
    index = [()] if jax.__version_info__ < (0, 11) else []
    return load(vector, *index, layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)


def along_lines(x: Shaped[Array, "*lines"], shape: tuple[int, ...]) -> Shaped[Array, "lines columns"]:
    """Repeats a value for each line, or a scalar."""
    return lax.broadcast_in_dim(x, shape, range(x.ndim))


def store_transposed(target: Ref, x: Float[Array, "lines columns"]) -> None:
    target.transpose((1, 0))[...] = plgpu.layout_cast(x, plgpu.Layout.WGMMA_TRANSPOSED)


def in_bfloat16(block: Ref, use: Callable[[Ref], Array]) -> Array:
    """Calls `use` with a block in shared memory, or with a BF16 copy if it is int8."""
    if block.dtype == jnp.bfloat16:
        return use(block)

    def with_copy(copy: Ref) -> Array:
        copy[...] = block[...].astype(jnp.bfloat16)  # Mosaic itself makes a store wait for the earlier reads
        plgpu.commit_smem()
        return use(copy)

    return pl.run_scoped(with_copy, plgpu.SMEM(block.shape, jnp.bfloat16))


def store_first_lines(target: Ref, x: Float[Array, "lines columns"]) -> None:
    """Stores as many lines of `x` as `target` has. Registers cannot be cut so, but shared memory can."""
    if target.shape == x.shape:
        target[...] = x
        return

    def through(staged: Ref) -> None:
        staged[...] = x
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(staged.at[: target.shape[0]], target)
        plgpu.wait_smem_to_gmem(0)

    pl.run_scoped(through, plgpu.SMEM(x.shape, x.dtype))


def _interpreter() -> Any:
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

    return InterpretGPUParams(out_of_bounds_reads="raise", uninitialized_memory="nan")
