"""The parts of a layer, described as data. Each declares its own parameters."""

from dataclasses import dataclass, field
from typing import Literal

from jaxllm.spec.parameter import NEAR_ONE, ONES, Parameters, Uniform, matrix, vector, within

Activation = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True)
class RopeSpec:
    """Lane j pairs with lane j + d/2 and turns by `frequencies[j]` radians a position."""

    frequencies: tuple[float, ...] = field(repr=False, hash=False)
    amplitude: float = 1.0  # multiplies cos and sin


@dataclass(frozen=True)
class NormSpec:
    """An RMSNorm whose gain is `offset + weight`."""

    epsilon: float
    offset: float = 0.0

    def parameters(self, dim: int) -> Parameters:
        init = Uniform(0.0, NEAR_ONE.radius * self.offset) if self.offset else NEAR_ONE
        return {"weight": vector(dim, "gain", init)}


@dataclass(frozen=True)
class AttentionSpec:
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

    def keys_seen(self, length: int) -> int:
        """The number of keys that the last of `length` tokens attends to."""
        return min(self.window or length, length)

    def parameters(self, dim: int) -> Parameters:
        # There are three matrices, because a fused one cannot be split by head without moving data between devices.
        query_rows = self.heads * self.head_dim
        key_rows = self.kv_heads * self.head_dim
        declared = {
            "query": matrix((query_rows, dim), ("heads", "embed")),
            "key": matrix((key_rows, dim), ("heads", "embed")),
        }
        if not self.values_from_keys:
            declared["value"] = matrix((key_rows, dim), ("heads", "embed"))
        declared["output"] = matrix((dim, query_rows), ("embed", "heads"))
        return declared | norms(self.head_dim, query_norm=self.qk_norm, key_norm=self.qk_norm)


@dataclass(frozen=True)
class ExpertsSpec:
    """Experts that run beside the dense MLP. Each token goes to `active` of them."""

    count: int
    active: int
    width: int
    norm: NormSpec

    def parameters(self, dim: int) -> Parameters:
        return {
            # The router is small, and rounding it to int8 would flip its choices.
            "router": matrix((self.count, dim), (None, "embed"), quantizes=False),
            "scales": vector(self.count, "gain", NEAR_ONE),
            "gate": matrix((self.count, self.width, dim), ("experts", None, "embed"), indexed=True),
            "up": matrix((self.count, self.width, dim), ("experts", None, "embed"), indexed=True),
            "down": matrix((self.count, dim, self.width), ("experts", "embed", None), indexed=True),
            **norms(dim, router_norm=self.norm, pre_norm=self.norm, post_norm=self.norm),
        }


@dataclass(frozen=True)
class BlockSpec:
    attention: AttentionSpec
    mlp_dim: int
    pre_attention_norm: NormSpec
    pre_mlp_norm: NormSpec
    post_attention_norm: NormSpec | None = None
    post_mlp_norm: NormSpec | None = None
    activation: Activation = "silu"
    experts: ExpertsSpec | None = None
    scaled: bool = False  # whether a stored scalar multiplies the block's output

    def parameters(self, dim: int) -> Parameters:
        """The parameters of one layer, in a model of width `dim`."""
        declared = within("attention", self.attention.parameters(dim))
        declared |= norms(
            dim,
            pre_attention_norm=self.pre_attention_norm,
            post_attention_norm=self.post_attention_norm,
            pre_mlp_norm=self.pre_mlp_norm,
            post_dense_norm=self.experts.norm if self.experts else None,
            post_mlp_norm=self.post_mlp_norm,
        )
        declared["mlp.gate"] = matrix((self.mlp_dim, dim), ("mlp", "embed"))
        declared["mlp.up"] = matrix((self.mlp_dim, dim), ("mlp", "embed"))
        declared["mlp.down"] = matrix((dim, self.mlp_dim), ("embed", "mlp"))
        if self.experts:
            declared |= within("experts", self.experts.parameters(dim))
        if self.scaled:
            declared["scale"] = vector(1, "constant", ONES)
        return declared


def norms(dim: int, **specs: NormSpec | None) -> Parameters:
    """The parameters of those of the named norms that exist."""
    declared: Parameters = {}
    for name, spec in specs.items():
        if spec:
            declared |= within(name, spec.parameters(dim))
    return declared
