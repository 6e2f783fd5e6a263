"""An estimate of the on-chip memory (VMEM) that a Pallas TPU kernel needs, from the shapes in its trace."""

import math

from jax.extend.core import jaxprs_in_params

LANES = 128
SUBLANE_BYTES = 32  # a tile has 8 rows of 32-bit values, 16 of BF16 or 32 of int8


def pallas_calls(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive.name == "pallas_call":
            yield equation
        else:
            for inner in jaxprs_in_params(equation.params):
                yield from pallas_calls(inner)


def estimated_bytes(call):
    """The buffers, and room for four of the largest value: in attention, keys, values, scores and their weights."""
    return _buffer_bytes(call) + 4 * _largest_value_bytes(call.params["jaxpr"])


def scalar_bytes(call):
    """Of the arrays that are prefetched into scalar memory (SMEM)."""
    scalars = call.params["jaxpr"].invars[: call.params["grid_mapping"].num_index_operands]
    return sum(math.prod(x.aval.shape) * x.aval.dtype.itemsize for x in scalars)


def _buffer_bytes(call):
    """Each block of an input or output has two buffers, so that one can be filled while the other is in use."""
    grid, references = call.params["grid_mapping"], call.params["jaxpr"].invars
    first_scratch = len(references) - grid.num_scratch_operands
    blocks, scratch = references[grid.num_index_operands : first_scratch], references[first_scratch:]
    return 2 * sum(map(_padded_bytes, blocks)) + sum(map(_padded_bytes, scratch))


def _largest_value_bytes(jaxpr):
    """The largest array that a kernel's body computes."""
    sizes = [0]
    for equation in jaxpr.eqns:
        sizes += map(_padded_bytes, equation.outvars)
        sizes += map(_largest_value_bytes, jaxprs_in_params(equation.params))
    return max(sizes)


def _padded_bytes(variable):
    """The last two axes are stored in whole tiles."""
    *leading, rows, columns = (1, 1, *variable.aval.shape)
    row_bytes = rows * variable.aval.dtype.itemsize
    return math.prod(leading) * _round_up(row_bytes, SUBLANE_BYTES) * _round_up(columns, LANES)


def _round_up(size, multiple):
    return size + -size % multiple
