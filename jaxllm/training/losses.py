"""Cross-entropy and distillation, a chunk of positions at a time, so that the logits never exist whole."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxllm.devices.mesh_rules import shard_count
from jaxllm.devices.sharding import constrain, on_mesh
from jaxllm.errors import JaxLLMError
from jaxllm.kernels.ring import Span
from jaxllm.model.decoder import Decoder
from jaxllm.training.batch import Batch, Given, checked_batch

_CHUNK_LOGITS = 2**26  # on one device at a time
_CHUNK_TOKENS = 512
Head = dict[str, Array]
ChunkLoss = Callable[[Head, Float[Array, "batch chunk dim"], Any, Any], Float[Array, ""]]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Teacher:
    """The loss becomes `weight * temperature**2 * KL(teacher || student)`, plus `1 - weight` of the cross-entropy."""

    model: Decoder
    weight: float = field(default=1.0, metadata={"static": True})
    temperature: float = field(default=1.0, metadata={"static": True})

    def check(self, student: Decoder) -> None:
        if not (0 <= self.weight <= 1 and self.temperature > 0):
            raise JaxLLMError("A teacher's weight must be from 0 to 1, and its temperature above 0.")
        if (own := self.model.spec.vocab_size) != student.spec.vocab_size:
            raise JaxLLMError(f"The teacher's vocabulary has {own} ids, and the student's {student.spec.vocab_size}.")
        if self.model.backend.mesh != student.backend.mesh:
            raise JaxLLMError("The teacher must be on the student's mesh. Load it with mesh=lm.mesh.")


def loss(model: Decoder, batch: Given, *, teacher: Teacher | None = None, remat: bool = True) -> Float[Array, ""]:
    """The mean loss of the batch's targets, or 0 if it has none. It works under `jax.jit` and `jax.grad`."""
    if teacher:
        teacher.check(model)
    with on_mesh(model.backend.mesh):
        return _mean_loss(model, checked_batch(batch, model.spec), teacher, remat)


@partial(jax.jit, static_argnums=3)
def _mean_loss(model: Decoder, batch: Batch, teacher: Teacher | None, remat: bool) -> Float[Array, ""]:
    return summed_loss(model, batch, teacher, model.dtype, remat=remat) / jnp.maximum(batch.predicts.sum(), 1)


def summed_loss(
    model: Decoder, batch: Batch, teacher: Teacher | None, dtype: DTypeLike, *, remat: bool
) -> Float[Array, ""]:
    """`dtype` is that of the arithmetic. Wider weights are narrowed as each layer uses them."""
    mesh, (rows, time) = model.backend.mesh, batch.input_ids.shape
    batch = Batch(*(constrain(part, mesh, "batch", None) for part in batch))
    numbers = jnp.arange(rows, dtype=jnp.int32)
    span = Span(numbers, jnp.zeros_like(numbers), jnp.full_like(numbers, time), batch.documents)
    hidden = model.forward(batch.input_ids, span, dtype=dtype, remat=remat).hidden
    taught = teacher.model.forward(batch.input_ids, span).hidden if teacher else None

    # Positions with a target go first, so that the head runs on few others.
    vocab = model.spec.vocab_size // shard_count(mesh.shape, "vocab", model.spec.vocab_size)
    tokens = min(_CHUNK_LOGITS // vocab, _CHUNK_TOKENS)
    chunks = min(-(-time * rows // shard_count(mesh.shape, "batch", rows) // tokens), time)
    width, order = -(-time // chunks), jnp.argsort(~batch.predicts, axis=1)

    def in_chunks(x: Array) -> Array:
        x = jax.vmap(lambda row, own: row.at[own].get(unique_indices=True))(x, order)
        x = jnp.pad(x, [(0, 0), (0, chunks * width - time), *[(0, 0)] * (x.ndim - 2)])
        return x.reshape(rows, chunks, width, *x.shape[2:]).swapaxes(0, 1)

    hidden, fixed = jax.tree.map(in_chunks, (hidden, (jnp.roll(batch.input_ids, -1, axis=1), batch.predicts, taught)))
    needed = -(-batch.predicts.sum(axis=1).max() // width)
    chunk_loss = partial(_chunk_loss, model.with_values({}))
    return _sum_of_chunks(chunk_loss, model.head_values(), hidden, fixed, teacher, needed)


def _chunk_loss(
    bare: Decoder, head: Head, hidden: Float[Array, "batch chunk dim"], fixed: Any, teacher: Teacher | None
) -> Float[Array, ""]:
    targets, counted, taught = fixed
    logits = bare.with_values(head).logits(hidden)
    # A comparison, unlike a gather, leaves the vocabulary sharded.
    chosen = jnp.where(targets[..., None] == jnp.arange(logits.shape[-1]), logits, 0).sum(axis=-1)
    losses = jax.nn.logsumexp(logits, axis=-1) - chosen
    if teacher:
        own, wanted = (jax.nn.log_softmax(x / teacher.temperature) for x in (logits, teacher.model.logits(taught)))
        divergence = (jnp.exp(wanted) * (wanted - own)).sum(axis=-1)
        losses = teacher.weight * teacher.temperature**2 * divergence + (1 - teacher.weight) * losses
    return jnp.where(counted, losses, 0).sum()


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _sum_of_chunks(
    chunk_loss: ChunkLoss,
    head: Head,
    hidden: Float[Array, "chunks batch chunk dim"],
    fixed: Any,
    teacher: Teacher | None,
    needed: Int[Array, ""],
) -> Float[Array, ""]:
    def add(index: Array, total: Array) -> Array:
        return total + chunk_loss(head, hidden[index], jax.tree.map(lambda x: x[index], fixed), teacher)

    return lax.fori_loop(0, needed, add, jnp.float32(0))


def _with_gradients(
    chunk_loss: ChunkLoss, head: Head, hidden: Array, fixed: Any, teacher: Teacher | None, needed: Array
) -> tuple[Array, tuple[Head, Array]]:
    """Each chunk's gradient is taken while its logits are at hand, so they are neither kept nor made twice."""

    def add(index: Array, sums: tuple[Array, Head, Array]) -> tuple[Array, Head, Array]:
        chunk = jax.tree.map(lambda x: x[index], (hidden, fixed))
        value, (d_head, d_hidden) = jax.value_and_grad(chunk_loss, (0, 1))(head, *chunk, teacher)
        return sums[0] + value, jax.tree.map(jnp.add, sums[1], d_head), sums[2].at[index].set(d_hidden)

    zeros = jax.tree.map(partial(jnp.zeros_like, dtype=jnp.float32), head)
    total, d_head, d_hidden = lax.fori_loop(0, needed, add, (jnp.float32(0), zeros, jnp.zeros_like(hidden)))
    return total, ({path: d_head[path].astype(head[path].dtype) for path in head}, d_hidden)


def _scaled(_: ChunkLoss, gradients: tuple[Head, Array], cotangent: Array) -> tuple[Any, ...]:
    return *jax.tree.map(lambda x: (x * cotangent).astype(x.dtype), gradients), None, None, None


_sum_of_chunks.defvjp(_with_gradients, _scaled)
