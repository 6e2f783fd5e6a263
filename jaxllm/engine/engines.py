"""Keeping the engine in step with a model whose weights or structure can change between requests."""

import threading
from dataclasses import dataclass, field
from typing import Any

import jax

from jaxllm.engine.compiler import Compiler
from jaxllm.engine.dispatch import Dispatcher
from jaxllm.engine.engine import Engine
from jaxllm.engine.placement import Placement
from jaxllm.engine.vision import ImageEncoder
from jaxllm.model.changes import with_own_settings
from jaxllm.model.decoder import Decoder
from jaxllm.model.handover import on_its_mesh
from jaxllm.requests.prepare import RequestBuilder


@dataclass(frozen=True)
class EngineFactory:
    """Holds all that engines for different weights have in common, the compiled programs included."""

    placement: Placement  # its models are only the drafts
    builder: RequestBuilder
    image_encoder: ImageEncoder
    draft_tokens: int
    compiler: Compiler = field(default_factory=Compiler)

    def engine_for(self, model: Decoder) -> Engine:
        """Its KV cache starts empty, so no prefix that other weights computed is ever reused."""
        placement = self.placement._replace(models=[on_its_mesh(model), *self.placement.models])
        dispatcher = Dispatcher(placement, self.builder, self.image_encoder, self.draft_tokens, self.compiler)
        return Engine(dispatcher, self.builder)


class CurrentEngine:
    """Gives the engine for a model as it now stands. A request that is under way keeps the engine that it began on."""

    def __init__(self, model: Decoder, factory: EngineFactory) -> None:
        self._model, self._factory = model, factory
        self._lock = threading.Lock()
        self._engine: Engine | None = None
        self._arrays: list[Any] = []
        self._structure: object = None

    def get(self) -> Engine:
        with self._lock:
            arrays, structure = jax.tree.flatten(with_own_settings(self._model))
            if not (self._engine and structure == self._structure and self._are_unchanged(arrays)):
                self._engine = self._factory.engine_for(self._model)
                self._arrays, self._structure = arrays, structure
            return self._engine

    def _are_unchanged(self, arrays: list[Any]) -> bool:
        """A JAX array cannot change, but a NumPy array can, without a trace."""
        return all(new is old and isinstance(new, jax.Array) for new, old in zip(arrays, self._arrays, strict=True))
