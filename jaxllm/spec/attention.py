"""A layer's attention, described as data."""

import math
from abc import abstractmethod
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxllm.spec.parameter import NEAR_ZERO, Parameter, Parameters, bias_of, matrix
from jaxllm.spec.part import Norms, NormSpec, PartSpec, norm_parameters


@dataclass(frozen=True)
class RopeSpec:
    """Lane j pairs with lane j + d/2 and turns by `frequencies[j]` radians a position."""

    frequencies: tuple[float, ...] = field(repr=False, hash=False)
    amplitude: float = 1.0  # multiplies cos and sin


class HeadShapes(NamedTuple):
    """What a kernel gets for each token. A KV cache holds the keys and the values.

    A query may be as wide as a key and a value together. Then its score is the product with both.
    """

    kv_heads: int
    query_dim: int
    key_dim: int
    value_dim: int


class AttentionPart(PartSpec):
    """What the KV cache, the kernels and the cost model need to know of any kind of attention."""

    heads: int
    scale: float
    rope: RopeSpec
    window: int | None
    two_way = False
    has_sinks = False
    shared_with: int | None = None

    @abstractmethod
    def head_shapes(self, tp: int = 1, *, cached: bool = True) -> HeadShapes:
        """The shapes in a pass with a KV cache, or in one without."""

    def whole_on_each_device(self, kv_heads: int, tp: int) -> int:
        """KV heads are repeated until each of `tp` devices has whole ones, so that attention needs no collective."""
        return math.lcm(kv_heads, tp if self.heads % tp == 0 else 1)

    def left_undivided(self, tp: int) -> str | None:
        return f"the {self.heads} query heads" if self.heads % tp else None

    def keys_seen(self, length: int) -> int:
        """The number of keys that the last of `length` tokens attends to."""
        return min(self.window or length, length)

    def flops(self, length: int, *, cached: bool) -> int:
        """The FLOPs of the scores and the weighted values, for the last of `length` tokens."""
        shapes = self.head_shapes(cached=cached)
        return 2 * self.heads * (shapes.query_dim + shapes.value_dim) * self.keys_seen(length)


@dataclass(frozen=True)
class AttentionSpec(AttentionPart):
    """Grouped-query attention."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: RopeSpec
    window: int | None = None  # keys that a query sees, its own included; None is global
    qk_norm: NormSpec | None = None
    value_norm_epsilon: float | None = None  # of an RMSNorm without a gain
    values_from_keys: bool = False  # no V projection: V is the K projection, before its norm and RoPE
    two_way: bool = False  # whether the tokens of one image see each other
    qkv_biases: bool = False  # whether the query, key and value projections each add a bias
    has_output_bias: bool = False
    has_sinks: bool = False  # whether each head adds one learned score, which has no value, to every softmax
    # The earlier layer whose keys and values it attends over. It then makes none, and has no KV cache of its own.
    shared_with: int | None = None

    @property
    def norms(self) -> Norms:
        return {"query_norm": self.qk_norm, "key_norm": self.qk_norm if self.shared_with is None else None}

    def parameters(self, dim: int) -> Parameters:
        # There are three matrices, because a fused one cannot be split by head without moving data between devices.
        query_rows = self.heads * self.head_dim
        key_rows = self.kv_heads * self.head_dim
        declared = {"query": matrix((query_rows, dim), ("heads", "embed"))}
        if self.shared_with is None:
            declared["key"] = matrix((key_rows, dim), ("heads", "embed"))
            if not self.values_from_keys:
                declared["value"] = matrix((key_rows, dim), ("heads", "embed"))
        if self.qkv_biases:
            declared |= {f"{name}_bias": bias_of(weight) for name, weight in declared.items()}
        declared["output"] = matrix((dim, query_rows), ("embed", "heads"))
        if self.has_output_bias:
            declared["output_bias"] = bias_of(declared["output"])
        if self.has_sinks:
            declared["sinks"] = Parameter((self.heads,), ("heads",), "bias", NEAR_ZERO)
        return declared | norm_parameters(self.head_dim, self.norms)

    def activations(self, dim: int, tp: int) -> int:
        return 8 * self.heads * self.head_dim // tp

    def head_shapes(self, tp: int = 1, *, cached: bool = True) -> HeadShapes:
        kv_heads = self.whole_on_each_device(self.kv_heads, tp)
        return HeadShapes(kv_heads, self.head_dim, self.head_dim, self.head_dim)
