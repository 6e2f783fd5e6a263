"""The shapes in which devices hold an MXFP4 or FP8 matrix. It needs no JAX.

A stored block may be short, or lie across two devices. So devices hold the largest blocks that divide both the stored
ones and a shard, and those repeat a stored scale. The scales are then split just as the codes are.
"""

import math
from typing import NamedTuple

from jaxllm.devices.mesh_rules import Sizes, shard_count
from jaxllm.spec.encoding import Encoding
from jaxllm.spec.parameter import Parameter


class EncodedShapes(NamedTuple):
    codes: Parameter  # its last axis counts bytes
    scales: Parameter


def encoded_shapes(parameter: Parameter, encoding: Encoding | None, sizes: Sizes) -> EncodedShapes | None:
    """None stands for a parameter that is held wide."""
    if not encoding or not encoding.covers(parameter):
        return None
    *leading, rows, columns = parameter.shape
    own_rows = rows // shard_count(sizes, parameter.axes[-2], rows)
    own_columns = columns // shard_count(sizes, parameter.axes[-1], columns)
    if own_columns % encoding.codes_a_byte:  # two devices cannot share a byte
        return None
    block_rows = math.gcd(own_rows, encoding.block[0])
    block_columns = math.gcd(own_columns, encoding.block[1])
    return EncodedShapes(
        parameter._replace(shape=(*leading, rows, columns // encoding.codes_a_byte)),
        parameter._replace(shape=(*leading, rows // block_rows, columns // block_columns)),
    )
