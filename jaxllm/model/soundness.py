"""Refusing the edits that the forward pass could not follow."""

from typing import TYPE_CHECKING, get_args

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxllm.devices.mesh_rules import RULES
from jaxllm.errors import JaxLLMError
from jaxllm.kernels.low_rank import base_of
from jaxllm.kernels.quantized import HOW_TO_EDIT, Quantized
from jaxllm.kernels.ring import Ring
from jaxllm.model.attention import Attention
from jaxllm.model.block import Block
from jaxllm.model.changes import Watch, without_sown
from jaxllm.model.context import Context
from jaxllm.model.latent_attention import LatentAttention
from jaxllm.model.parameters import declaration, joined, named_arrays, named_parameters
from jaxllm.spec import Stack, split_path
from jaxllm.spec.parameter import Kind

if TYPE_CHECKING:
    from jaxllm.model.decoder import Decoder

USE_OVERRIDES = "Build the model with another config, or with random_model's overrides."


def check_sound(model: "Decoder") -> None:
    stacks = model.spec.stacks
    if len(model.blocks) != len(stacks):
        raise JaxLLMError(f"blocks has {len(model.blocks)} entries, and the model has {len(stacks)}. {USE_OVERRIDES}")
    for place, (block, stack) in enumerate(zip(model.blocks, stacks, strict=True)):
        _check_stack(f"blocks.{place}", block, stack)
    for path, parameter in named_parameters(model).items():
        _check_declaration(path, parameter)
    _check_vocabulary(model)


def check_lends(where: str, context: Context) -> None:
    if context.lent is not None and len(context.lent) != 1:
        raise JaxLLMError(f"{where} must call its attention once, since later layers share its keys and values.")


def check_cache_use(where: str, block: nnx.Module, context: Context, ring: Ring, returned: Ring | None) -> None:
    """A layer has room for one attention's keys. With any other use, decoding would differ from the plain pass."""
    only_reads = context.borrowed or any(loan.awaits_write for loan in context.lent or ())
    if context.attended == [True] and returned is not None and (only_reads or returned.keys is not ring.keys):
        return
    if context.attended:
        raise JaxLLMError(
            f"To run with a KV cache, {where} must call its attention once, with the ring that it is given, and "
            "return the ring that it gets back."
        )
    if returned is None or not any(getattr(part, "needs_no_cache", False) for _, part in nnx.iter_modules(block)):
        raise JaxLLMError(
            f"{where} does not call jaxllm.Attention, so it would not see earlier tokens when decoding. If it treats "
            "each position alone, give its module the attribute needs_no_cache = True, and return the ring unchanged."
        )


def check_stateless_ends(model: "Decoder") -> None:
    """The embedding and the head run inside loops, and on copies, where a change to the model would be lost."""
    copy = without_sown(model)
    ends = [node for path, node in named_arrays(copy).items() if split_path(path)[0] is None]
    if all(isinstance(node, nnx.Param) for node in ends):
        return

    def run_ends(model: "Decoder") -> None:
        watch = Watch(model)
        tokens = jnp.zeros((1, 1), jnp.int32)
        x = model.embed(tokens, model.dtype, cached=False)
        if model.spec.per_layer_embedding:
            model.per_layer_embedding(tokens, x, model.backend, cached=False)
        model.logits(x)
        watch.refuse_state(watch.changes())

    jax.eval_shape(run_ends, copy)


def _check_stack(where: str, block: nnx.Module, stack: Stack) -> None:
    if not isinstance(block, nnx.Module):
        raise JaxLLMError(f"{where} must be an nnx.Module, and is a {type(block).__name__}.")
    # The KV cache and RoPE follow the model's spec, so a layer cannot have another.
    for keys, part in nnx.iter_modules(block):
        expected = stack.block if isinstance(part, Block) else stack.block.attention
        if isinstance(part, Block | Attention | LatentAttention) and part.spec != expected:
            raise JaxLLMError(f"{joined((where, *keys))}.spec differs from the model's for that layer. {USE_OVERRIDES}")
    count = len(stack.layers)
    for path, node in named_arrays(block).items():
        for leaf in jax.tree.leaves(node):
            if np.shape(leaf)[:1] != (count,):
                raise JaxLLMError(
                    f"{where}.{path} has shape {list(np.shape(leaf))}, but {where} holds layers {list(stack.layers)}, "
                    f"so each of its arrays needs a first axis of {count}. nnx.vmap builds a module in that way."
                )


def _check_declaration(path: str, parameter: nnx.Param) -> None:
    value = base_of(parameter.get_value())
    if isinstance(value, Quantized) and not value.has_own_dtypes:
        raise JaxLLMError(f"{path} is codes and scales, and an edit has changed the dtype of one. {HOW_TO_EDIT}")
    declared = declaration(parameter)
    if declared.kind not in get_args(Kind):
        raise JaxLLMError(f"{path} has kind {declared.kind!r}. It must be one of {', '.join(get_args(Kind))}.")
    if len(declared.axes) > len(declared.shape) or any(axis not in RULES for axis in declared.axes):
        raise JaxLLMError(
            f"{path} has axes {declared.axes!r} and shape {list(declared.shape)}. "
            f"Give at most one axis for each dimension, from {', '.join(map(str, RULES))}."
        )


def _check_vocabulary(model: "Decoder") -> None:
    """Further rows would be cut from the logits without a word."""
    spec = model.spec
    for name, rows in (("embedding", spec.vocab_size), ("head", spec.head_rows or spec.vocab_size)):
        table = getattr(model, name, model.embedding)
        if not isinstance(table, nnx.Variable):
            raise JaxLLMError(f"{name} must stay an nnx.Param. To change its use, override embed or logits.")
        if declaration(table).shape[0] not in (rows, spec.vocab_size):
            raise JaxLLMError(f"{name} has {declaration(table).shape[0]} rows, and must have {rows}. {USE_OVERRIDES}")
