"""The shape of a ring, which is the KV cache of one stack of layers. It needs no JAX, so that `plan` can use it."""

from jaxllm.devices.mesh_rules import Sizes
from jaxllm.spec import BlockSpec, Stack

RING_AXES = (None, "batch", "heads", None, None)  # an int8 ring's scales have all but the last
TPU_LANES = 128


def ring_shapes(stack: Stack, sizes: Sizes, batch_size: int, max_length: int, lanes: int) -> list[tuple[int, ...]]:
    """The shape of a stack's keys, and that of its values."""
    capacity = ring_capacity(stack.block.attention.keys_seen(max_length))
    halves = head_shapes_held(stack.block, sizes["tp"], lanes)
    return [(len(stack.layers), batch_size, heads, capacity, dim) for heads, dim in halves]


def head_shapes_held(block: BlockSpec, tp: int, lanes: int) -> list[tuple[int, int]]:
    """The heads and the width of a token's key, and of its value. The width is padded to a multiple of `lanes`."""
    heads, _, key_dim, value_dim = block.attention.head_shapes(tp)
    return [(heads, dim + -dim % lanes) for dim in (key_dim, value_dim)]


def ring_capacity(keys: int) -> int:
    """Rounds `keys` up to whole attention tiles: 2048 stays, and 2049, which does not tile, becomes 2304."""
    if keys <= 128:
        return keys
    block = min(max(128, 2 ** (keys.bit_length() - 4)), 1024)
    return -(-keys // block) * block
