"""Kernels that fail. The real ones stay out of it, so nothing is interpreted."""

import zlib
from dataclasses import replace

import jax
import jax.numpy as jnp

from jaxllm.kernels import attention_xla


def failing(stage, x):
    """`x`, in a program that fails at that stage."""
    if stage == "tracing":
        raise ValueError("this shape has no tiling")
    if stage == "compiling":
        return jax.ffi.ffi_call("out_of_vmem", jax.ShapeDtypeStruct(x.shape, x.dtype))(x)
    if stage == "running":
        return jax.pure_callback(lambda _: 1 / 0, jax.ShapeDtypeStruct(x.shape, x.dtype), x)
    return x + jnp.asarray(stage == "computing", x.dtype)


def like_pallas(stage):
    """Stands in for `attention_pallas.attend`."""

    def attend(queries, *arguments, interpret):
        attended = attention_xla.attend(queries, *arguments, fixed_loops=False)
        return attended._replace(output=failing(stage, attended.output))

    return attend


def with_pallas(backend, name, *others):
    """`name` is given as a size that nothing here reads, so that JAX keeps the traces of different fakes apart."""
    return replace(backend, attention=(*others, "pallas"), widest_cudnn_head=zlib.crc32(name.encode()))
