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

    def shape_of(part: str) -> Shape:
        block_rows, block_columns = form.block_of(part)
        return (*stack, _blocks(rows, own_rows, block_rows), _blocks(columns, own_columns, block_columns))

    return {part: shape_of(part) for part in form.dtypes}


def _blocks(size: int, of_shard: int, block: int) -> int:
    return 1 if block == WHOLE else size // math.gcd(of_shard, block)
