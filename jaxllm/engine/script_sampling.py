"""The engine's sampler, for scripts that run their own loop."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxllm.engine.sampling import Filters, draw
from jaxllm.errors import JaxLLMError, brief, validated
from jaxllm.model.arguments import array_anywhere
from jaxllm.requests.options import SamplingOptions


def sample(
    logits: Float[Any, "*batch vocab"],
    key: Array,
    *,
    temperature: Any = 1.0,
    top_k: Any = 0,
    top_p: Any = 1.0,
    min_p: Any = 0.0,
    allowed: Bool[Any, "*#batch vocab"] | None = None,
) -> Int[Array, "*batch"]:
    """Draws an id for each row. An option is one value or an array with one a row, and a temperature of 0 is greedy.

    Ids that are not `allowed` are never drawn. A row gets -1 if it holds NaN or allows no id, or if an option that is
    on a device is out of range.
    """
    logits = array_anywhere(logits, "logits")
    if not (logits.ndim and logits.size and jnp.issubdtype(logits.dtype, jnp.floating)):
        raise JaxLLMError(f"logits must be floats of shape [batch, vocab], not {logits.dtype}{list(logits.shape)}.")
    if not _is_one_key(key):
        raise JaxLLMError(f"key must be one key, such as jax.random.key(0), not {brief(key)}.")
    given = Filters(temperature, top_k, top_p, min_p)._asdict()
    filters = Filters(*(_checked(name, value, logits.shape[:-1]) for name, value in given.items()))
    if allowed is not None:
        allowed = array_anywhere(allowed, "allowed")
        if allowed.dtype != bool or allowed.shape not in (logits.shape, logits.shape[-1:], (1, logits.shape[-1])):
            raise JaxLLMError(f"allowed must be booleans of shape {list(logits.shape)}, or one row of them.")
    return _sample(logits, key, filters, allowed)


@jax.jit
def _sample(logits: Array, key: Array, filters: Filters, allowed: Array | None) -> Array:
    *batch, size = logits.shape
    scores = logits if allowed is None else jnp.where(allowed, logits, -jnp.inf)
    scores = scores.astype(jnp.float32).reshape(-1, size)
    by_row = Filters(*(jnp.broadcast_to(x, batch).reshape(-1, 1) for x in filters))
    # The mesh is unknown here. Wherever there can be one, the search for a threshold takes few rounds.
    on_gpu = jax.default_backend() == "gpu"
    bits = 4 if on_gpu or jax.device_count() > 1 else 1
    tokens = draw(scores, by_row, lambda: jax.random.gumbel(key, scores.shape, jnp.float32), bits, on_gpu)
    is_sound = ~jnp.isnan(scores).any(axis=1) & jnp.isfinite(scores.max(axis=1))
    is_sound &= ((by_row.temperature >= 0) & (by_row.top_p > 0) & (by_row.min_p <= 1))[:, 0]
    return jnp.where(is_sound, tokens, -1).reshape(batch)


def _is_one_key(key: Any) -> bool:
    if not isinstance(key, jax.Array | np.ndarray):
        return False
    if jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        return key.ndim == 0
    return key.dtype == np.uint32 and key.ndim == 1


def _checked(name: str, value: Any, batch: tuple[int, ...]) -> Any:
    """Values that are still on the host are held to the engine's limits."""
    value = array_anywhere(value, name)
    if not isinstance(value, jax.Array):
        for each in value.ravel().tolist():
            validated(SamplingOptions, {name: each}, "sample")
        value = np.asarray(value, np.int32 if name == "top_k" else np.float32)
    if value.shape not in ((), batch):
        raise JaxLLMError(f"{name} must be one value or have shape {list(batch)}, not {list(value.shape)}.")
    return value
