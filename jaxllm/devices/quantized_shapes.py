"""The shapes in which devices hold a quantized matrix. It needs no JAX.

A stored block may be short, or lie across two devices. So devices hold the largest blocks that divide both the stored
ones and a shard, and those repeat a stored scale. The scales are then split just as the codes are.
"""

import math

from jaxllm.devices.mesh_rules import Sizes, shard_count
from jaxllm.spec.forms import WHOLE, Shape
from jaxllm.spec.parameter import Parameter


def quantized_shapes(parameter: Parameter, sizes: Sizes) -> dict[str, Shape]:
    """The shape of each of its arrays, by name. A parameter that is held as one plain array has none."""
    if not (form := parameter.form):
        return {}
    *stack, rows, columns = parameter.shape
    own_rows = rows // shard_count(sizes, parameter.axes[-2], rows)
    own_columns = columns // shard_count(sizes, parameter.axes[-1], columns)
    if own_columns % form.codes_a_byte:  # two devices cannot share a byte
        return {}

    # Where tp splits the inputs of a matmul in 8 bits, each device finishes its share with scales of its own.
    is_by_shard = form.quantizes_inputs and not parameter.indexed
    shares = shard_count({**sizes, "fsdp": 1}, parameter.axes[-1], columns) if is_by_shard else 1

    def shape_of(part: str) -> Shape:
        block_rows, block_columns = form.block_of(part)
        if block_columns == WHOLE:
            return (*stack, _blocks(rows, own_rows, block_rows), shares)
        return (*stack, _blocks(rows, own_rows, block_rows), _blocks(columns, own_columns, block_columns))

    return {part: shape_of(part) for part in form.held_dtypes}


def _blocks(size: int, of_shard: int, block: int) -> int:
    return 1 if block == WHOLE else size // math.gcd(of_shard, block)
