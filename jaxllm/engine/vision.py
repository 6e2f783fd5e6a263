"""Running the vision tower, which is loaded when the first picture comes."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxllm.checkpoints.fill import fill_from
from jaxllm.checkpoints.source import Origin
from jaxllm.devices import hosts
from jaxllm.devices.costs import tower_bytes
from jaxllm.devices.hardware import GIB
from jaxllm.devices.sharding import on_mesh, sharding_for
from jaxllm.errors import JaxLLMError
from jaxllm.kernels.fallback import FallbackJit
from jaxllm.kernels.trials import checked_backend
from jaxllm.media.images import Picture
from jaxllm.model.cache import allocate, placeholder
from jaxllm.model.decoder import Decoder, Pictures
from jaxllm.model.initialisation import fill_randomly
from jaxllm.model.vision import VisionTower

Placed = tuple[int, int, Picture]  # its row, and its first column


class ImageEncoder:
    def __init__(self, model: Decoder, origin: Origin, room: float) -> None:
        """`room` is the bytes that each device has left."""
        # The model itself is not kept, since other weights may take its place.
        self._backend, self._dtype, self._dim = model.backend, model.dtype, model.spec.dim
        self._origin, self._room = origin, room
        self._everywhere = sharding_for(model.backend.mesh)
        options: dict[str, Any] = {
            "out_shardings": self._everywhere,
            "compiler_options": dict(model.backend.compiler_options),
        }
        self._budgets: set[int] = set()
        # Apart, so that the tower compiles once for each budget, whatever the shape of the batch.
        self.encode = FallbackJit(VisionTower.__call__, **options)
        self._put = jax.jit(_put, donate_argnums=0, **options)

    @cached_property
    def tower(self) -> VisionTower:
        described, source = self._origin.description.tower, self._origin.source
        assert described
        needed = tower_bytes(described.spec, self._backend.mesh.shape, self._dtype.itemsize)
        with hosts.together():
            if needed > self._room:
                raise JaxLLMError(
                    f"The vision tower does not fit in memory: each device needs {needed / GIB:.2f} GiB for it, and "
                    f"has {self._room / GIB:.2f} GiB left. Give a smaller cache_gib, or use more devices."
                )
        tower = VisionTower(described.spec, checked_backend(self._backend, described.spec, self._dtype), self._dtype)
        with on_mesh(self._backend.mesh), hosts.together():
            if source:
                fill_from(tower, source.open_weights(with_tower=True), described)
            else:
                fill_randomly(tower, self._origin.seed)
        return tower

    def compile(self, budgets: set[int], rows: int, width: int) -> None:
        """Compiles the tower for each new budget, by encoding a blank picture of one token."""
        side, new = self.tower.spec.patch * self.tower.spec.pool, sorted(budgets - self._budgets)
        if new:
            self.see([(0, 0, Picture(np.zeros((side, side, 3), np.uint8), budget, 1)) for budget in new], rows, width)
        self._budgets |= budgets

    def see(self, placed: Sequence[Placed], rows: int, width: int) -> Pictures:
        shape, ahead = (rows, width, self._dim), np.full((rows, width), -1, np.int32)
        embeddings = allocate(placeholder(shape, self._dtype, self._everywhere))
        for row, start, picture in placed:
            spec = self.tower.spec
            tokens = self.encode(self.tower, *picture.patches(spec), np.int32(picture.tokens * spec.pool**2))
            embeddings = self._put(embeddings, tokens, np.array([row, start, picture.tokens], np.int32))
            ahead[row, start : start + picture.tokens] = np.arange(picture.tokens)[::-1]
        return Pictures(embeddings, ahead)


def _put(
    embeddings: Float[Array, "rows width dim"], tokens: Float[Array, "budget dim"], place: Int[Array, " 3"]
) -> Float[Array, "rows width dim"]:
    (row, start, count), steps = place, jnp.arange(len(tokens))
    return embeddings.at[row, jnp.where(steps < count, start + steps, embeddings.shape[1])].set(tokens, mode="drop")
