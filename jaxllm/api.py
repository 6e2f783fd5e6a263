"""`load`, and the object that it returns."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any, overload

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from jaxllm import hosts
from jaxllm.checkpoints.fill import fill_from, fill_randomly
from jaxllm.checkpoints.source import Location, Origin, find_folder, open_config, open_source
from jaxllm.errors import JaxLLMError
from jaxllm.inference.compile_cache import enable_compile_cache
from jaxllm.inference.engine import Engine
from jaxllm.inference.options import GenerationDefaults, generation_defaults
from jaxllm.inference.placement import Placement, place
from jaxllm.inference.request import Completion
from jaxllm.inference.token_ids import check_vocabulary, integer_array
from jaxllm.model.decoder import Decoder
from jaxllm.sharding import on_mesh, sharding_for, to_ambient_mesh
from jaxllm.text.chat_template import Messages
from jaxllm.text.tokenizer import NO_TOKENIZER, Tokenizer, read_tokenizer

Prompt = str | Sequence[int]

_logits = jax.jit(Decoder.__call__)
_block_outputs = jax.jit(lambda model, tokens: model.forward(tokens).block_outputs)


class LanguageModel:
    """A model on its devices, with its tokenizer and engine. `load` and `random_model` make one."""

    def __init__(
        self, placement: Placement, origin: Origin, tokenizer: Tokenizer | None, defaults: GenerationDefaults
    ) -> None:
        self._model, self.max_batch_size, self.max_length = placement
        self.tokenizer, self._origin = tokenizer, origin
        self._engine = Engine(self._model, tokenizer, defaults, placement.slots, placement.max_length)

    @property
    def model(self) -> Decoder:
        """The NNX module, for `prefill` and `decode`."""
        return self._model

    @property
    def mesh(self) -> Mesh:
        return self._model.backend.mesh

    def logits(self, token_ids: Int[Any, "batch time"]) -> Float[Array, "batch time vocab"]:
        """In float32, at every position, without a cache."""
        return self._run(_logits, token_ids)

    def block_outputs(self, token_ids: Int[Any, "batch time"]) -> Float[Array, "layers batch time dim"]:
        """The residual stream after each layer."""
        return self._run(_block_outputs, token_ids)

    @overload
    def generate(self, prompts: Prompt, **options: Any) -> Completion: ...

    @overload
    def generate(self, prompts: Sequence[Prompt], **options: Any) -> list[Completion]: ...

    def generate(self, prompts: Any, **options: Any) -> Completion | list[Completion]:
        """One completion for one prompt, as text or ids, and a list for a list. Every prompt is checked first."""
        single = _is_one_prompt(prompts)
        listed = [prompts] if single else list(prompts)
        requests = self._engine.prepare(listed, [options] * len(listed))
        with self._engine.running(requests):
            completions = [self._engine.wait(request) for request in requests]
        return completions[0] if single else completions

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[str]:
        """Pieces of whole characters, which join to `generate`'s text. Dropping the iterator frees its slot."""
        self._need_tokenizer()
        requests = self._engine.prepare([prompt], [options])  # here, so that a bad prompt fails at the call

        def pieces() -> Iterator[str]:
            with self._engine.running(requests):
                yield from self._engine.pieces(requests[0])

        return pieces()

    def chat(self, messages: Messages, **options: Any) -> Completion:
        """The assistant's next turn, through the checkpoint's chat template."""
        return self.generate(self._need_tokenizer().encode_chat(messages), **options)

    def _need_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise JaxLLMError(f"This model {NO_TOKENIZER}. Use generate with token ids.")
        return self.tokenizer

    def _run(self, program: Callable[..., Array], token_ids: Any) -> Array:
        ids, spec = integer_array(token_ids, "token_ids", ("batch", "time")), self._model.spec
        check_vocabulary(ids, spec.vocab_size)
        if ids.shape[1] > spec.context_length:
            raise JaxLLMError(f"token_ids has {ids.shape[1]} tokens a row, and the context is {spec.context_length}.")
        with on_mesh(self.mesh):
            result = program(self._model, ids.astype(np.int32))
            if hosts.count() > 1:  # so that every host can read it
                result = jax.device_put(result, sharding_for(self.mesh))
        return to_ambient_mesh(result)


def load(
    source: Location,
    *,
    dtype: Any = None,
    mesh: Mesh | str | None = None,
    max_length: int | None = None,
    max_batch_size: int | None = None,
    revision: str | None = None,
    base: Location | None = None,
    window: int | None = None,
    unstacked: bool | None = None,
) -> LanguageModel:
    """Loads a hub id, a Hugging Face folder, a converted checkpoint or a training run onto the devices.

    `mesh` is like "dp=2,tp=4". `max_length` bounds a prompt plus its reply, and `max_batch_size` is how
    many requests run at once. `window` is the keys that a local query sees, and overrides the checkpoint.
    `revision` of a run is a step. `base` is the model to merge a run's adapters into, if not the one they name.
    `unstacked` gives each layer its own arrays instead of scanning; by default it is chosen where that is faster.
    """
    hosts.init_hosts()
    enable_compile_cache()
    with hosts.together():
        opened = open_source(source, revision, window, base)
        origin = Origin(opened.description, opened, opened.folder)
        config, tokenizer = opened.description.portable_config, read_tokenizer(opened.folder)
        defaults = generation_defaults(origin.generation_config(), config, tokenizer.eos_id if tokenizer else None)
    placement = place(
        opened.description.spec,
        dtype=dtype,
        mesh=mesh,
        max_length=max_length,
        max_batch_size=max_batch_size,
        unstacked=unstacked,
        stored_as_bfloat16=(config.get("dtype") or config.get("torch_dtype")) == "bfloat16",
    )
    with hosts.together():
        weights = opened.open_weights()
    with hosts.together():  # apart, so that a host that lacks a file is heard of before the others read theirs
        fill_from(placement.model, weights, opened.description)
    return LanguageModel(placement, origin, tokenizer, defaults)


def random_model(
    config: Location | Mapping[str, Any],
    *,
    seed: int = 0,
    dtype: Any = None,
    mesh: Mesh | str | None = None,
    max_length: int | None = None,
    max_batch_size: int | None = None,
    window: int | None = None,
    unstacked: bool | None = None,
) -> LanguageModel:
    """A model with random weights and no tokenizer, from a preset's name, a config, or a path or hub id of one."""
    if not isinstance(seed, Integral) or not 0 <= seed < 2**32:
        raise JaxLLMError(f"seed must be an integer from 0 to 2**32 - 1, not {seed!r}.")
    hosts.init_hosts()
    enable_compile_cache()
    with hosts.together():
        description = open_config(config, window=window)
    placement = place(
        description.spec,
        dtype=dtype,
        mesh=mesh,
        max_length=max_length,
        max_batch_size=max_batch_size,
        unstacked=unstacked,
        stored_as_bfloat16=True,
    )
    with on_mesh(placement.model.backend.mesh):
        fill_randomly(placement.model, seed)
    return LanguageModel(
        placement, Origin(description), None, generation_defaults({}, description.portable_config, None)
    )


def load_tokenizer(source: Location, *, revision: str | None = None) -> Tokenizer:
    """The tokenizer alone. No weights are downloaded, and the folder needs no config.json."""
    if (tokenizer := read_tokenizer(find_folder(source, revision)[0])) is None:
        raise JaxLLMError(f"{source} {NO_TOKENIZER}.")
    return tokenizer


def _is_one_prompt(prompts: Any) -> bool:
    if isinstance(prompts, str | bytes | Mapping):
        return True
    if hasattr(prompts, "ndim"):
        return prompts.ndim < 2 and prompts.dtype.kind not in "OU"
    if isinstance(prompts, Sequence):
        return bool(prompts) and isinstance(prompts[0], Integral)
    return not isinstance(prompts, Iterable)
