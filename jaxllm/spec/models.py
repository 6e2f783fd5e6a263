"""A whole decoder or vision tower, described as data."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from jaxllm.errors import JaxLLMError, positive_int
from jaxllm.limits import MAX_TOKENS
from jaxllm.spec.block import BlockSpec
from jaxllm.spec.parameter import NEAR_ONE, Parameters, embedding, matrix, vector, within
from jaxllm.spec.part import NormSpec
from jaxllm.spec.per_layer_input import PER_LAYER_TABLE, PerLayerEmbeddingSpec
from jaxllm.spec.segments import Segment, Stack, stacks_of

USUAL_LENGTH = 4096  # tokens in a sequence, where a size must be assumed
Place = tuple[int | None, str]  # a layer's number, or None outside the layers, and a parameter's path within that


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    dim: int
    context_length: int
    segments: tuple[Segment, ...]
    final_norm: NormSpec
    head_rows: int | None = None  # None ties the head to the embedding; rows past vocab_size are padding
    embedding_scale: float = 1.0
    logit_cap: float | None = None  # logits become c * tanh(logits / c)
    per_layer_embedding: PerLayerEmbeddingSpec | None = None

    @cached_property
    def stacks(self) -> tuple[Stack, ...]:
        return stacks_of(self.segments)

    @cached_property
    def parameters(self) -> Parameters:
        declared = {"embedding": embedding((self.vocab_size, self.dim), ("vocab", "embed"))}
        if self.per_layer_embedding:
            own = self.per_layer_embedding.parameters(self.vocab_size, self.dim, len(self.layers))
            declared |= within("per_layer_embedding", own)
        declared |= _stacked_parameters(self.stacks, self.dim)
        declared |= within("final_norm", self.final_norm.parameters(self.dim))
        if self.head_rows:
            declared["head"] = embedding((self.head_rows, self.dim), ("vocab", "embed"))
        return declared

    @cached_property
    def common_inputs(self) -> int:
        """The greatest common divisor of the inputs of the matrices that can be quantized."""
        return math.gcd(*(x.shape[-1] for x in self.parameters.values() if x.quantizes and x.kind == "matrix"))

    @property
    def token_tables(self) -> list[str]:
        """The paths of the parameters that have a row for each token."""
        return [path for path in ("embedding", PER_LAYER_TABLE, "head") if path in self.parameters]

    @cached_property
    def lenders(self) -> dict[int, int]:
        """For each stack without a KV cache, the stack whose last layer lends it keys and values. Both go by place."""
        lenders = {}
        for place, (block, layers) in enumerate(self.stacks):
            if (lender := block.attention.shared_with) is not None:
                lenders[place], _ = self.place_of(lender)
                assert self.stacks[lenders[place]].layers[-1] == lender < layers[0], f"layer {lender} cannot lend"
        return lenders

    @property
    def cached_stacks(self) -> dict[int, Stack]:
        """The stacks that have a KV cache of their own, by place."""
        return {place: stack for place, stack in enumerate(self.stacks) if place not in self.lenders}

    @property
    def layers(self) -> tuple[BlockSpec, ...]:
        return tuple(block for period, repeats in self.segments for block in period * repeats)

    @property
    def window(self) -> int | None:
        """The local layers' window, or None if every layer is global."""
        return next((s.block.attention.window for s in self.stacks if s.block.attention.window), None)

    def place_of(self, layer: int) -> tuple[int, int]:
        """The stack that holds a layer, and the layer's entry in it."""
        place, stack = next((place, stack) for place, stack in enumerate(self.stacks) if layer in stack.layers)
        return place, stack.layers.index(layer)

    def unstacked(self) -> "ModelSpec":
        """The same model as one long period, so that each layer has arrays of its own and nothing is scanned."""
        return replace(self, segments=(Segment(self.layers, 1),))

    def split_by(self, marks: Mapping[Place, object]) -> "ModelSpec":
        """The same model, with each segment cut so that the layers of a stack have the same marks."""
        by_layer: dict[int | None, dict[str, object]] = defaultdict(dict)
        for (layer, name), mark in marks.items():
            by_layer[layer][name] = mark
        segments, first = [], 0
        for period, repeats in self.segments:
            layers = iter(range(first, first + len(period) * repeats))
            keys = [[by_layer[next(layers)] for _ in period] for _ in range(repeats)]
            segments += [Segment(period, len(list(run))) for _, run in groupby(keys)]
            first += len(period) * repeats
        return replace(self, segments=tuple(segments))

    def stacked_like(self, other: "ModelSpec") -> "ModelSpec":
        """This spec, with its layers in the stacks of another that has the same layers."""
        return replace(self, segments=other.segments)

    def checked_length(self, max_length: int | None) -> int:
        """The `max_length` that was given, if the context allows it, or a modest default."""
        if max_length is None:
            return min(self.context_length, USUAL_LENGTH)
        if positive_int("max_length", max_length) > self.context_length:
            raise JaxLLMError(f"max_length is {max_length}, but the model's context is {self.context_length} tokens.")
        return int(max_length)

    def with_window(self, window: int) -> "ModelSpec":
        window = positive_int("window", window, MAX_TOKENS)
        if self.window is None:
            raise JaxLLMError(f"window={window} was given, but this model has no local layers. Leave it out.")

        def changed(block: BlockSpec) -> BlockSpec:
            local = block.attention.window is not None
            return replace(block, attention=replace(block.attention, window=window)) if local else block

        return self.with_blocks(changed)

    def with_blocks(self, change: Callable[[BlockSpec], BlockSpec]) -> "ModelSpec":
        """The spec with `change` applied to every layer."""
        segments = (Segment(tuple(map(change, period)), repeats) for period, repeats in self.segments)
        return replace(self, segments=tuple(segments))


class Markers(NamedTuple):
    """Token ids. A picture is `begin`, then `image` or `video` for each of its tokens, then `end`."""

    begin: int
    end: int
    image: int
    video: int


@dataclass(frozen=True)
class VisionSpec:
    """A tower that turns each square of `pool` x `pool` patches into a token of the text model."""

    block: BlockSpec  # its RoPE is that of half a head: the first half turns with x, and the second with y
    layers: int
    dim: int
    output_dim: int
    patch: int  # pixels a side
    pool: int
    positions: int  # learned, along each axis
    standardized: bool
    markers: Markers

    @property
    def stacks(self) -> tuple[Stack, ...]:
        return (Stack(self.block, range(self.layers)),)

    @cached_property
    def parameters(self) -> Parameters:
        declared = _stacked_parameters(self.stacks, self.dim)
        declared["patches"] = matrix((self.dim, 3 * self.patch**2), ("embed", None))
        declared["positions"] = embedding((2, self.positions, self.dim), (None, None, "embed"))
        if self.standardized:
            declared["centre"] = vector(self.dim, "constant", NEAR_ONE)
            declared["gain"] = vector(self.dim, "constant", NEAR_ONE)
        declared["projection"] = matrix((self.output_dim, self.dim), (None, "embed"))
        return declared


def _stacked_parameters(stacks: tuple[Stack, ...], dim: int) -> Parameters:
    declared: Parameters = {}
    for place, (block, layers) in enumerate(stacks):
        stacked = {path: parameter.stacked(len(layers)) for path, parameter in block.parameters(dim).items()}
        declared |= within(f"blocks.{place}", stacked)
    return declared


def split_path(path: str) -> tuple[int | None, str]:
    """Splits `blocks.3.mlp.gate` into its stack, 3, and `mlp.gate`. A path outside the layers has no stack."""
    if not path.startswith("blocks."):
        return None, path
    _, place, name = path.split(".", 2)
    return int(place), name
