"""Bytes, FLOPs and step times from a spec alone. `load` and `plan` both go by this arithmetic."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxllm.devices.hardware import Hardware
from jaxllm.devices.mesh_rules import MESH_AXES, Sizes, shard_count, shard_items
from jaxllm.devices.quantized_shapes import quantized_shapes
from jaxllm.devices.ring_shape import RING_AXES, ring_shapes
from jaxllm.spec import BlockSpec, ModelSpec, Stack, VisionSpec
from jaxllm.spec.lora import Lora
from jaxllm.spec.parameter import Parameter
from jaxllm.spec.per_layer_input import PER_LAYER_TABLE
from jaxllm.spec.storage import PLAIN, Storage

USABLE = 0.95  # of a device's memory; the rest is for a step's activations and the compiled programs
ONE_DEVICE: Sizes = dict.fromkeys(MESH_AXES, 1)


@dataclass(frozen=True)
class Workload:
    """Decoding `batch_size` rows that each hold `length` tokens, or a step of AdamW on them."""

    batch_size: int
    length: int
    itemsize: int = 2
    train: bool = False
    lora: Lora | None = None
    remat: bool = True
    storage: Storage = PLAIN

    def weight_bytes(self, sizes: Sizes, parameter: Parameter) -> int:
        """The bytes of one parameter that each device holds."""
        if parameter.form and (shapes := quantized_shapes(parameter, sizes)):
            itemsizes = {part: np.dtype(dtype).itemsize for part, dtype in parameter.form.held_dtypes.items()}
            return sum(itemsizes[part] * shard_items(sizes, shape, parameter.axes) for part, shape in shapes.items())
        return (self.itemsize if parameter.narrows else 4) * _items(sizes, parameter)

    def head_bytes(self, dim: int) -> int:
        """The bytes of one head's key, or of its value, at one position."""
        return dim + 4 if self.storage.int8_cache else dim * self.itemsize


class Memory(NamedTuple):
    """Bytes on each device."""

    weights: int
    cache: int = 0
    optimizer: int = 0  # gradients and moments
    working: int = 0  # the weights that fsdp gathers and, in training, the activations

    def fits(self, capacity: float) -> bool:
        return sum(self) <= USABLE * capacity


class StepTime(NamedTuple):
    """Seconds that each resource needs at its full rate."""

    memory: float
    compute: float
    network: float

    @property
    def bound(self) -> float:
        """Reading and computing overlap, but the next product waits for a collective."""
        return max(self.memory, self.compute) + self.network


def parameter_count(spec: ModelSpec) -> int:
    return _held(spec, ONE_DEVICE)


def active_parameter_count(spec: ModelSpec) -> int:
    """All but the experts that a token does not go to."""
    return parameter_count(spec) - round(sum(math.prod(m.shape) * n * (1 - share) for m, n, share in _matrices(spec)))


def weights_read(spec: ModelSpec) -> float:
    """Values that a token is multiplied by: the matrices and the head."""
    return sum(math.prod(m.shape) * n * share for m, n, share in _matrices(spec))


def weight_bytes_read(spec: ModelSpec, work: Workload, tokens: int, sizes: Sizes = ONE_DEVICE) -> float:
    """The bytes of weights that one device reads in a step of that many tokens, with routing taken as even."""
    total = 0.0
    for matrix, layers, share in _matrices(spec, work.storage):
        if _is_gathered(matrix, work):
            held, arriving = work.weight_bytes({**sizes, "fsdp": 1}, matrix), tokens
        else:
            held, arriving = work.weight_bytes(sizes, matrix), _tokens_across_fsdp(sizes, work, tokens)
        total += held * layers * (1 - (1 - share) ** arriving)
    return total


def attention_flops(spec: ModelSpec, length: int) -> int:
    """The FLOPs of the scores and the weighted values, to decode the token at position `length - 1`."""
    return sum(block.attention.flops(length, cached=True) * len(layers) for block, layers in spec.stacks)


def decode_flops(spec: ModelSpec, length: int) -> int:
    return round(2 * weights_read(spec)) + attention_flops(spec, length)


def prefill_flops(spec: ModelSpec, length: int) -> int:
    """The FLOPs of a whole prompt, of which only the last token meets the head."""
    head = 2 * (spec.head_rows or spec.vocab_size) * spec.dim
    return round(length * (_forward_flops(spec, length) - head) + head)


def train_flops(spec: ModelSpec, length: int) -> int:
    """A token's share of the forward and backward passes over a row of `length`, without rematerialisation."""
    return round(3 * _forward_flops(spec, length))


def cache_bytes_read(spec: ModelSpec, work: Workload) -> int:
    """The keys and values that a decode step reads for one row. Each layer that shares a cache reads it again."""
    return _needed_bytes(spec.stacks, work)


def cache_bytes_held(spec: ModelSpec, work: Workload) -> int:
    """The keys and values that one row needs."""
    return _needed_bytes(spec.cached_stacks.values(), work)


def held_bytes(spec: ModelSpec | VisionSpec, sizes: Sizes, work: Workload) -> int:
    """The bytes of the weights that each device holds."""
    return sum(work.weight_bytes(sizes, parameter) for parameter in work.storage.parameters(spec).values())


def tower_bytes(tower: VisionSpec, sizes: Sizes, itemsize: int) -> int:
    """A vision tower is held in the model's dtype, however the model's own weights are stored."""
    return held_bytes(tower, sizes, Workload(1, 1, itemsize))


def device_memory(spec: ModelSpec, sizes: Sizes, work: Workload, lanes: int = 1) -> Memory:
    """`lanes` is the multiple to which the cache pads a head."""
    held, gathered = held_bytes(spec, sizes, work), 0
    if sizes["fsdp"] > 1:  # the matrix in use and the next one, or about as much for tokens that go to the experts
        gathered = 2 * max(work.weight_bytes({**sizes, "fsdp": 1}, m) for m, _, _ in _matrices(spec, work.storage))
    if work.train:
        trained, frozen = _trained(spec, sizes, work), held if work.lora else 0
        if work.lora and work.lora.tokens:  # a step makes a copy of each table with those rows, and its whole gradient
            tables = (parameter for parameter in spec.parameters.values() if parameter.kind == "embedding")
            frozen += sum((work.itemsize + 4) * _items(sizes, table) for table in tables)
        return Memory(frozen + 4 * trained, 0, 12 * trained, 4 * gathered + _activation_bytes(spec, sizes, work))
    return Memory(held, _ring_bytes(spec.cached_stacks.values(), sizes, work, lanes), 0, gathered)


def step_time(spec: ModelSpec, sizes: Sizes, work: Workload, hardware: Hardware) -> StepTime:
    dp, fsdp, tp = (sizes[name] for name in MESH_AXES)
    tokens = _rows(sizes, work) * (work.length if work.train else 1)
    layers = sum(len(stack.layers) for stack in spec.stacks)
    # Only the tokens' rows of the per-layer table move.
    parameters = work.storage.parameters(spec)
    moving = (x for path, x in parameters.items() if _is_gathered(x, work) and path != PER_LAYER_TABLE)
    gathered = sum(work.weight_bytes({**sizes, "fsdp": 1}, parameter) for parameter in moving)
    # A pass has two all-reduces a layer over tp, and gathers each layer's weights over fsdp.
    network = 4 * layers * hardware.gather_seconds(work.itemsize * tokens * spec.dim, tp, tp)
    network += layers * hardware.gather_seconds(gathered / layers, fsdp, tp * fsdp)
    network += _exchange_seconds(spec, sizes, work, hardware)
    read = weight_bytes_read(spec, work, tokens, sizes)
    if work.train:  # forward, forward again and backward, then an all-reduce of the gradients over dp
        read, flops = 3 * read, train_flops(spec, work.length) * (3 if work.lora else 4) / 3
        network = 3 * network + 2 * hardware.gather_seconds(4 * _trained(spec, sizes, work), dp, tp * fsdp * dp)
    else:
        read, flops = read + _ring_bytes(spec.stacks, sizes, work), decode_flops(spec, work.length)
    flops -= _flops_saved(spec, work, hardware) * (2 if work.train else 1)
    return StepTime(read / hardware.chip.memory_rate, tokens * flops / tp / hardware.chip.flop_rate, network)


def speed_ups(work: Workload, hardware: Hardware) -> dict[str | None, float]:
    """Those of the chip's 8-bit matmuls that the model uses."""
    used = work.storage.matmuls if work.itemsize == 2 else frozenset()
    return {kernel: factor for kernel, factor in hardware.chip.speed_ups.items() if kernel in used}


def _flops_saved(spec: ModelSpec, work: Workload, hardware: Hardware) -> float:
    """What those take off a token's forward pass, counted at BF16's rate."""
    factors, saved = speed_ups(work, hardware), 0.0
    for matrix, layers, share in _matrices(spec, work.storage):
        factor = factors.get(matrix.form.matmul, 1) if matrix.form else 1
        saved += 2 * math.prod(matrix.shape) * layers * share * (1 - 1 / factor)
    return saved


def fastest_first(spec: ModelSpec, candidates: list[Sizes], work: Workload, hardware: Hardware) -> list[Sizes]:
    """Those whose tp leaves the fast links come last, since the network's latency is only a guess."""
    return sorted(candidates, key=lambda x: (x["tp"] > hardware.linked, step_time(spec, x, work, hardware).bound))


def _needed_bytes(stacks: Iterable[Stack], work: Workload) -> int:
    """The keys and values that those layers attend over, in one row. No padding or copy is counted."""
    total = 0
    for block, layers in stacks:
        heads, _, key_dim, value_dim = block.attention.head_shapes()
        of_token = heads * (work.head_bytes(key_dim) + work.head_bytes(value_dim))
        total += len(layers) * block.attention.keys_seen(work.length) * of_token
    return total


def _ring_bytes(stacks: Iterable[Stack], sizes: Sizes, work: Workload, lanes: int = 1) -> int:
    """One device's share of a ring for each of those stacks."""
    total = 0
    for stack in stacks:
        for shape in ring_shapes(stack, sizes, work.batch_size, work.length, lanes):
            total += work.head_bytes(shape[-1]) * shard_items(sizes, shape[:-1], RING_AXES[:-1])
    return total


def _is_gathered(parameter: Parameter, work: Workload) -> bool:
    """Whether fsdp gathers it. In decode, the few tokens go to the experts instead."""
    return work.train or not parameter.indexed


def _tokens_across_fsdp(sizes: Sizes, work: Workload, tokens: int) -> int:
    """The tokens of all the devices that differ only in fsdp, if each has `tokens`."""
    return tokens * _rows({**sizes, "fsdp": 1}, work) // _rows(sizes, work)


def _exchange_seconds(spec: ModelSpec, sizes: Sizes, work: Workload, hardware: Hardware) -> float:
    """Each of the experts' matrices that stays in place costs about one all-reduce over fsdp, of the experts' width."""
    gathered, seconds = {**sizes, "fsdp": 1}, 0.0
    for matrix, layers, share in _matrices(spec):
        if not _is_gathered(matrix, work):
            choices = _rows(gathered, work) * share * matrix.shape[0]
            width = shard_items(gathered, matrix.shape[1:], matrix.axes[1:]) / spec.dim
            moved = work.itemsize * choices * width
            seconds += 2 * layers * hardware.gather_seconds(moved, sizes["fsdp"], sizes["tp"] * sizes["fsdp"])
    return seconds


def _forward_flops(spec: ModelSpec, length: int) -> float:
    """The mean over the tokens of a row, in a pass without a cache."""
    flops = 2 * weights_read(spec)
    for block, layers in spec.stacks:
        most = block.attention.keys_seen(length)
        share_of_last = 1 - (most - 1) / (2 * length)  # the first tokens see fewer keys than the last
        flops += block.attention.flops(length, cached=False) * len(layers) * share_of_last
    return flops


def _items(sizes: Sizes, parameter: Parameter) -> int:
    return shard_items(sizes, parameter.shape, parameter.axes)


def _held(spec: ModelSpec, sizes: Sizes) -> int:
    return sum(_items(sizes, parameter) for parameter in spec.parameters.values())


def _trained(spec: ModelSpec, sizes: Sizes, work: Workload) -> int:
    if not work.lora:
        return _held(spec, sizes)
    return sum(_items(sizes, factor) for factor in work.lora.parameters(spec).values())


def _rows(sizes: Sizes, work: Workload) -> int:
    return work.batch_size // shard_count(sizes, "batch", work.batch_size)


def _matrices(spec: ModelSpec, storage: Storage = PLAIN) -> Iterator[tuple[Parameter, int, float]]:
    """Each matrix of a step, the layers that have one, and the share of it that one token uses."""
    for path in ("head" if spec.head_rows else "embedding", "per_layer_embedding.projection"):
        if path in spec.parameters:
            yield storage.held(spec, spec.parameters[path], None, path), 1, 1.0
    for block, layers in storage.stacked(spec).stacks:
        for module, part in block.parts.items():
            for name, parameter in part.parameters(spec.dim).items():
                if parameter.kind == "matrix":
                    yield (
                        storage.held(spec, parameter, layers[0], f"{module}.{name}"),
                        len(layers),
                        part.share_used(parameter),
                    )


def _activation_bytes(spec: ModelSpec, sizes: Sizes, work: Workload) -> int:
    """What each layer keeps for the backward pass, and the insides of one layer with their gradients."""

    def insides(block: BlockSpec) -> int:
        return 12 * spec.dim + sum(part.activations(spec.dim, sizes["tp"]) for part in block.parts.values())

    kept = sum(len(layers) * (spec.dim if work.remat else insides(block) // 2) for block, layers in spec.stacks)
    if spec.per_layer_embedding:  # the inputs, their projection in float32, and the gradients of both
        kept += 6 * len(spec.layers) * spec.per_layer_embedding.width
    largest = max(insides(block) for block, _ in spec.stacks)
    return work.itemsize * _rows(sizes, work) * work.length * (kept + 2 * largest)
