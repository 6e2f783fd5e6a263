"""Refusing to decode with a user's module that mixes positions.

Only the stock attention keeps a KV cache, so every other part must give a token the same result alone as in a plain
pass. Each edited part is tried both ways. It gets random weights, since the model's own have no values inside a `jit`.
"""

import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jaxtyping import Array, Float

from checkpoints_convert.errors import some_of
from jaxllm.devices.sharding import build_mesh, sharding_for
from jaxllm.errors import JaxLLMError, brief
from jaxllm.kernels.backend import Backend
from jaxllm.kernels.choose import portable_backend
from jaxllm.model.attention import Attention
from jaxllm.model.changes import without_sown
from jaxllm.model.context import Context, whole_rows
from jaxllm.model.latent_attention import LatentAttention
from jaxllm.model.module import is_stock
from jaxllm.spec import BlockSpec

if TYPE_CHECKING:
    from jaxllm.model.decoder import Decoder

Stream = Float[Array, "batch time dim"]
Apply = Callable[[list[Array], Stream], list[Array]]  # a module with those weights, on a stream

_SHORT_BATCH = (2, 64)  # rows and time
# The primitives that can shift an array and keep its shape.
_SHIFTING = ("conv_general", "reduce_window", "pad", "scan", "while")
# The relative change that is allowed of a token's result among other tokens, at another position, and alone.
# The last has another program, in which a module's own casts to BF16 may round otherwise.
_TOLERANCES = np.array([1e-5, 1e-3, 2e-2])


def check_positionwise(model: "Decoder", max_length: int) -> None:
    for place, (block, stack) in enumerate(zip(model.blocks, model.spec.stacks, strict=True)):
        if edited := edited_parts(block, f"blocks.{place}"):
            one_layer = jax.tree.map(lambda x: _shape(x, first_axis=1), without_sown(block))
            _check(model, edited, max_length, _run_block, one_layer, stack.block)
    ends = {name: part for name, part in vars(model).items() if name in ("final_norm", "per_layer_embedding")}
    edited = [path for name, part in ends.items() for path in edited_parts(part, name)]
    if not is_stock(model):
        edited.append(f"{type(model).__name__}'s embed or logits")
    if edited:
        _check(model, edited, max_length, _run_ends, jax.tree.map(_shape, without_sown(model)))


def edited_parts(part: Any, path: str) -> list[str]:
    """The paths of the user's own modules and functions."""
    if isinstance(part, nnx.Variable) or not callable(part):
        return []
    if not is_stock(part):
        return [path]
    return [edited for name, child in vars(part).items() for edited in edited_parts(child, f"{path}.{name}")]


def _shape(array: Any, first_axis: int = 0) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(np.shape(array)[first_axis:], jax.typeof(array).dtype)


def _check(
    model: "Decoder", edited: list[str], max_length: int, run: Callable[..., Any], shapes: nnx.Module, *arguments: Any
) -> None:
    leaves, structure = jax.tree.flatten(shapes)
    verdict = _mixes_positions(run, arguments, structure, tuple(leaves), model.spec.dim, model.backend, max_length)
    if verdict is True:
        raise JaxLLMError(
            f"With {some_of(edited)}, a token's result depends on other tokens or on its position, so decoding would "
            "differ from the plain pass. Only jaxllm.Attention keeps a KV cache. Use lm.logits for such a model."
        )
    if verdict and not any(getattr(part, "needs_no_cache", False) for _, part in nnx.iter_modules(shapes)):
        raise JaxLLMError(
            f"It cannot be checked that {some_of(edited)} decodes as it runs in a plain pass: {verdict}. "
            "If it treats each position alone, give its module the attribute needs_no_cache = True."
        )


@lru_cache(maxsize=256)
def _mixes_positions(
    run: Callable[..., Any],
    arguments: tuple,
    structure: Any,
    shapes: tuple[jax.ShapeDtypeStruct, ...],
    dim: int,
    own: Backend,
    max_length: int,
) -> bool | str:
    """Gives the reason instead, if that cannot be told."""

    def apply(backend: Backend, weights: list[Array], stream: Stream) -> list[Array]:
        return [y.astype(jnp.float32) for y in run(*arguments, jax.tree.unflatten(structure, weights), stream, backend)]

    # A module may run only on the model's own mesh, or only with positive weights.
    for backend, signed in itertools.product((portable_backend(build_mesh({}, [_spare_device()])), own), (True, False)):
        with ThreadPoolExecutor(1) as pool:  # a new thread is outside the caller's trace and mesh
            trial = pool.submit(_trial, partial(apply, backend), shapes, dim, max_length, backend, signed)
        if not (error := trial.exception()):
            return trial.result()
    return f"with random weights, it raises {brief(error)}"


def _trial(
    apply: Apply, shapes: tuple[jax.ShapeDtypeStruct, ...], dim: int, max_length: int, backend: Backend, signed: bool
) -> bool:
    """Whether positions are mixed. Raises if the module does not run with such weights."""

    def mixes_in(rows: int, time: int) -> bool:
        compare = partial(_differences, apply, shapes, (rows, time, dim), signed)
        differences = np.asarray(jax.jit(compare, out_shardings=sharding_for(backend.mesh))())
        if not np.isfinite(differences).all():
            raise FloatingPointError("its results are not finite")
        return bool((differences > _TOLERANCES).any())

    if mixes_in(*_SHORT_BATCH):
        return True
    # A row of full length is costly, so it is run only if the program does anything along time.
    return max_length > _SHORT_BATCH[1] and _works_along_time(apply, shapes, dim) and mixes_in(1, max_length)


def _works_along_time(apply: Apply, shapes: tuple[jax.ShapeDtypeStruct, ...], dim: int) -> bool:
    """Whether any operation on a long row makes, removes, resizes or shifts its time axis. Nothing is computed."""
    (time,) = jax.export.symbolic_shape("time", constraints=[f"time >= {_SHORT_BATCH[1]}"])
    try:
        program = jax.make_jaxpr(apply)(list(shapes), jax.ShapeDtypeStruct((1, time, dim), jnp.float32))
    except Exception:  # it needs the row's length as a number, or branches on it
        return True

    def time_axes(values: list[Any]) -> list[Any]:
        return [size for x in values for size in getattr(x.aval, "shape", ()) if jax.export.is_symbolic_dim(size)]

    for equation in _equations(program.jaxpr):
        before, after, name = time_axes(equation.invars), time_axes(equation.outvars), equation.primitive.name
        if any(size != time for size in after) or (before and name.startswith(_SHIFTING)):
            return True
        if bool(before) != bool(after) and name != "broadcast_in_dim":
            return True
    return False


def _equations(program: Jaxpr) -> Iterator[JaxprEqn]:
    for equation in program.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from _equations(inner)


def _spare_device() -> jax.Device:
    """The host's, if JAX has it, since an accelerator may have no room for another layer."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return jax.local_devices()[0]


def _differences(
    apply: Apply, shapes: tuple[jax.ShapeDtypeStruct, ...], stream_shape: tuple[int, int, int], signed: bool
) -> Float[Array, "results 3"]:
    """How each result for a row's first and last token changes among other tokens, at the other end, and alone."""
    key = jax.random.key(0, impl="unsafe_rbg")  # which compiles far sooner than the default
    weights = [_random_like(shape, jax.random.fold_in(key, number), signed) for number, shape in enumerate(shapes)]
    x, others = jax.random.normal(key, (2, *stream_shape))
    ends = np.array([0, -1])
    tokens = x[0, ends]

    def at_ends(stream: Stream) -> list[Array]:
        return [y[0, ends] for y in apply(weights, stream)]

    def changes(in_rows: Array, alone: Array) -> Array:
        plain, among_others, swapped = in_rows
        changed = jnp.stack([among_others, swapped[::-1], alone[:, 0, 0]])
        changed, plain = (jnp.where(jnp.isneginf(y), 0, y) for y in (changed, plain))  # as for a masked logit
        return jnp.linalg.norm(changed - plain, axis=(1, 2)) / (jnp.linalg.norm(plain) + 1e-30)

    with jax.default_matmul_precision("highest"):
        in_rows = jax.lax.map(at_ends, jnp.stack([x, others.at[0, ends].set(tokens), x.at[0, ends].set(tokens[::-1])]))
        alone = jax.lax.map(partial(apply, weights), tokens[:, None, None])
    return jnp.stack(jax.tree.map(changes, in_rows, alone))


def _random_like(like: jax.ShapeDtypeStruct, key: Array, signed: bool) -> Array:
    if not jnp.issubdtype(like.dtype, jnp.floating):
        return jnp.ones(like.shape, like.dtype)
    if like.ndim < 2:
        return jax.random.uniform(key, like.shape, like.dtype, 0.5, 1.0)
    radius = like.shape[-1] ** -0.5
    return jax.random.uniform(key, like.shape, like.dtype, -radius if signed else radius / 2, radius)


def _run_block(spec: BlockSpec, block: Any, x: Stream, backend: Backend) -> list[Array]:
    for _, part in list(nnx.iter_modules(block)):
        if isinstance(part, Attention | LatentAttention):
            vars(part)["_attend"] = partial(_attend_to_itself, part)
    if is_stock(block):  # which is known to use these only by calling them, so their weights can be spared
        for name in ("mlp", "experts"):
            if hasattr(block, name) and not edited_parts(getattr(block, name), name):
                vars(block)[name] = lambda x, _: x
    per_layer_input = _columns(x, spec.per_layer_input.width) if spec.per_layer_input else None
    span = whole_rows(x.shape[:2])
    y, _ = block(x, None, Context(backend, span, lambda x: x, None, jnp.int32(0), [], per_layer_input))
    return [y]


def _attend_to_itself(attention: Attention | LatentAttention, queries: Array, *others: Any) -> tuple[Array, None]:
    """Stands in for the one step that may mix positions. A token's result follows its own query, key and value."""
    heads = [x for x in jax.tree.leaves(others[:2]) if x.ndim == 4]
    mixed = queries + sum(x.mean(axis=(2, 3), keepdims=True) for x in heads)
    return _columns(
        mixed, attention.spec.value_dim if isinstance(attention, LatentAttention) else mixed.shape[-1]
    ), None


def _run_ends(model: "Decoder", x: Stream, backend: Backend) -> list[Array]:
    model.backend = backend
    tokens = (1e4 * jnp.abs(x[..., 0])).astype(jnp.int32) % model.spec.vocab_size
    results = [model.final_norm(x)]
    if not is_stock(model):
        results += [model.embed(tokens, x.dtype, cached=False), model.logits(x)]
    if model.spec.per_layer_embedding:
        results += list(model.per_layer_embedding(tokens, x, backend, cached=False))
    return results


def _columns(x: Float[Array, "*batch dim"], count: int) -> Float[Array, "*batch count"]:
    return x[..., np.arange(count) % x.shape[-1]]
