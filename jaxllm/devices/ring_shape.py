"""The shape of a ring, which is the KV cache of one stack of layers. It needs no JAX, so that `plan` can use it."""

from jaxllm.devices.mesh_rules import Sizes
from jaxllm.spec import Stack

RING_AXES = (None, "batch", "heads", None, None)  # an int8 ring's scales have all but the last
TPU_LANES = 128


def ring_shapes(
    stack: Stack, sizes: Sizes, batch_size: int, max_length: int, lanes: int, slack: int
) -> list[tuple[int, ...]]:
    """The shape of a stack's keys, and that of its values. Heads are padded to a multiple of `lanes`."""
    attention = stack.block.attention
    heads, _, key_dim, value_dim = attention.head_shapes(sizes["tp"])
    capacity = ring_capacity(min(attention.keys_seen(max_length) + slack, max_length))
    return [(len(stack.layers), batch_size, heads, capacity, dim + -dim % lanes) for dim in (key_dim, value_dim)]


def ring_capacity(keys: int) -> int:
    """Rounds `keys` up to whole attention tiles: 2048 stays, and 2049, which does not tile, becomes 2304."""
    if keys <= 128:
        return keys
    block = min(max(128, 2 ** (keys.bit_length() - 4)), 1024)
    return -(-keys // block) * block
