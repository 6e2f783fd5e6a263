"""Settling a recipe into a model, data and a mesh. All that can be refused is refused before any weight loads."""

from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from checkpoints_convert.contents import MANIFEST_FILE, checksum
from jaxllm import api
from jaxllm.checkpoints.manifest import read_manifest
from jaxllm.checkpoints.opening import open_config, open_source
from jaxllm.checkpoints.refusals import as_refusals
from jaxllm.checkpoints.source import Origin, Source
from jaxllm.devices import hosts
from jaxllm.devices.costs import USABLE, Workload, device_memory
from jaxllm.devices.hardware import GIB
from jaxllm.devices.memory import device_capacity
from jaxllm.devices.mesh_rules import spell_sizes
from jaxllm.devices.meshes import candidate_meshes
from jaxllm.errors import JaxLLMError, blaming
from jaxllm.kernels.backend import device_of
from jaxllm.kernels.choose import preferred_backend
from jaxllm.requests.generation_config import generation_defaults
from jaxllm.spec.lora import Lora
from jaxllm.spec.storage import Storage
from jaxllm.text.template_files import TEMPLATE_FILE
from jaxllm.text.tokenizer import Tokenizer, needs_bos, read_tokenizer
from jaxllm.training.continuing import with_start_values
from jaxllm.training.data.dataset import Dataset, read_dataset, read_old_dataset
from jaxllm.training.data.reader import Reader, Rules
from jaxllm.training.data.samples import Sample, first_samples, stored_samples
from jaxllm.training.data.tokenizing import TRAINED
from jaxllm.training.losses import Teacher
from jaxllm.training.masks import decay_mask, matrix_axes
from jaxllm.training.recipe import FREE_KEYS, SHOWN_EXAMPLES, Recipe
from jaxllm.training.start import Start, settle_start
from jaxllm.training.state import TrainState, init_state
from jaxllm.training.step import Step, default_dtype, make_step
from jaxllm.training.store import run_folder
from jaxllm.training.text_files import add_stops

_DEFAULT_LENGTH = 1024
_FINAL_SHARE = 0.1  # of the peak learning rate
_SHARED_LENGTH = 8192  # runs whose rows are no longer than this share their tokens
_DATA_VERSION = 3  # of the way from files to batches. A run keeps to the one that it began with.


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    beginning: Start
    reader: Reader
    data: Dataset
    length: int
    data_version: int

    @classmethod
    def of(cls, recipe: Recipe) -> "Job":
        """Every host must call it."""
        earlier = hosts.from_first(lambda: _earlier_identity(recipe.output))
        version = earlier.get("data_version", 1 if "data" in earlier else _DATA_VERSION)
        if version > _DATA_VERSION:
            raise JaxLLMError(f"{recipe.output} has data version {version}, which is of a later jaxllm. Upgrade it.")
        start = settle_start(recipe, is_of_first_release=version == 1)
        spec = start.origin.description.spec
        if (length := recipe.seq_length or min(_DEFAULT_LENGTH, spec.context_length)) > spec.context_length:
            raise JaxLLMError(f"seq_length is {length}, but the model's context is {spec.context_length} tokens.")
        reader = _reader(recipe, start.origin, start.tokenizer, length, earlier["date"], version)
        if version == 1:
            old_reader = _reader(recipe, start.origin, read_tokenizer(start.files, with_added=False), length, None, 1)
            with blaming(f"{recipe.output} holds a run of an earlier release, which needs the data that it began with"):
                data = read_old_dataset(recipe, old_reader, reader, length)
        else:
            data = read_dataset(recipe, reader, start.files, length, version)
        add_stops(start.files, start.origin.description.portable_config, data.stops)
        job = cls(recipe, start, reader, data, length, version)
        job._check_teacher()
        return job

    @property
    def origin(self) -> Origin:
        return self.beginning.origin

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self.beginning.tokenizer

    @property
    def lora(self) -> Lora | None:
        return self.beginning.lora

    @cached_property
    def teacher(self) -> Source | None:
        name = self.recipe.teacher
        return open_source(name, with_adapter=self.data_version > 1) if name else None

    @property
    def report(self) -> list[str]:
        rows, held = self.data.rows, self.data.validation_rows
        sizes = (
            f"Training on {len(rows.spans):,} examples in {len(rows):,} rows of {self.length}: "
            f"{rows.total('length'):,} tokens, of which {rows.total('targets'):,} are targets. "
            f"Validating on {len(held.spans):,} examples."
        )
        return [*self.data.report, sizes, *self.beginning.report, *_unfollowed(self.origin)]

    def samples(self) -> list[Sample]:
        if self.data_version == 1:
            return stored_samples(self.data.rows, SHOWN_EXAMPLES)
        return first_samples(self.data.files, self.reader, self.length, SHOWN_EXAMPLES)

    @property
    def steps(self) -> int:
        return self.recipe.steps or -(-len(self.data.rows) // self.recipe.batch_size)

    @property
    def identity(self) -> dict[str, Any]:
        """What must be the same for a run to be resumed."""
        own = self.recipe.model_dump(exclude=FREE_KEYS, exclude_defaults=True)
        model = self.origin.source.name if self.origin.source else self.recipe.model
        if self.data_version > 1:
            own["data_version"] = self.data_version
            own |= {"date": self.reader.rules.date} if self.reader.rules.date else {}
        if self.recipe.chat_template:
            own["chat_template"] = checksum(self.beginning.files / TEMPLATE_FILE)
        if self.recipe.init_from:
            own["init_from"] = self.beginning.continues
        if teacher := self.teacher:
            own["teacher"] = teacher.short_fingerprint(whole=False)
            own["teacher_weights"] = hosts.from_first(teacher.short_fingerprint)
        return own | {"model": model, "data": self.data.digest}

    def schedule(self) -> optax.Schedule:
        recipe = self.recipe
        peak = recipe.learning_rate or (2e-4 if self.lora else 1e-5 if self.origin.source else 1e-3)
        warmup = self.steps // 20 if recipe.warmup_steps is None else recipe.warmup_steps
        rest = max(self.steps - warmup, 1)
        decay = {
            "cosine": optax.cosine_decay_schedule(peak, rest, _FINAL_SHARE),
            "linear": optax.linear_schedule(peak, peak * _FINAL_SHARE, rest),
            "none": optax.constant_schedule(peak),
        }[recipe.decay]
        return optax.join_schedules([lambda step: peak * (step + 1) / (warmup + 1), decay], [warmup])

    def optimizer(self) -> optax.GradientTransformation:
        recipe, rate = self.recipe, self.schedule()
        if recipe.optimizer == "muon":  # scaled to AdamW's size of update, so that one learning rate suits both
            options: dict[str, Any] = {"muon_weight_dimension_numbers": matrix_axes, "consistent_rms": 0.2}
            update = optax.contrib.muon(rate, weight_decay=recipe.weight_decay, adam_b2=0.95, **options)
        else:
            update = optax.adamw(rate, b2=0.95, weight_decay=recipe.weight_decay, mask=decay_mask)
        return optax.chain(
            optax.clip_by_global_norm(recipe.clip_norm) if recipe.clip_norm else optax.identity(), update
        )

    def placement(self) -> tuple[Mesh, jnp.dtype]:
        """The fastest mesh on which the step fits, and the dtype of its arithmetic."""
        recipe, spec = self.recipe, self.origin.description.spec
        rows, remat = recipe.batch_size // recipe.accumulation, recipe.remat is not False
        frozen = self.beginning.weights if self.lora else None
        work = Workload(rows, self.length, train=True, lora=self.lora, remat=remat, storage=_storage_of(frozen))
        meshes = candidate_meshes(spec, recipe.mesh, work)
        dtype = jnp.dtype(recipe.dtype or default_dtype(preferred_backend(meshes[0])))
        work = replace(work, itemsize=dtype.itemsize)
        teacher = self.teacher.description.spec if self.teacher else None
        teaching = Workload(1, 1, self._teacher_dtype(dtype).itemsize, storage=_storage_of(self.teacher))

        def needed(mesh: Mesh) -> int:
            taught = device_memory(teacher, mesh.shape, teaching).weights if teacher else 0
            return sum(device_memory(spec, mesh.shape, work)) + taught

        usable = USABLE * device_capacity(meshes[0])
        if mesh := next((mesh for mesh in meshes if needed(mesh) <= usable), None):
            return mesh, dtype
        best = min(meshes, key=needed)
        raise JaxLLMError(
            f"Training does not fit in memory: on mesh {spell_sizes(best.shape)}, each device needs about "
            f"{needed(best) / GIB:.1f} GiB and can use {usable / GIB:.1f}. Use more devices, raise accumulation, "
            f"lower seq_length{'' if self.lora else ', or set lora_rank'}."
        )

    def _teacher_dtype(self, dtype: jnp.dtype) -> jnp.dtype:
        """That of the step, unless a default would round adapters that are merged into the teacher."""
        stays_wide = self.teacher and self.teacher.description.merged and not self.recipe.dtype
        return jnp.dtype(jnp.float32) if stays_wide else dtype

    def start(self, mesh: Mesh, dtype: jnp.dtype) -> tuple[TrainState, Step]:
        recipe, optimizer, teacher = self.recipe, self.optimizer(), None
        # A GPU's scan would copy each frozen weight. Trained ones are narrowed as they are sliced, which costs no more.
        unstacked = self.lora is not None and device_of(mesh).platform == "gpu"
        common: dict[str, Any] = {"mesh": mesh, "max_length": 1, "max_batch_size": 1, "unstacked": unstacked}
        own: dict[str, Any] = common | {"dtype": dtype if self.lora else "float32", "window": recipe.window}
        if weights := self.beginning.weights:
            lm = api.load(weights, **own)  # type: ignore[arg-type]
        else:
            size = self.origin.description.spec.vocab_size
            named = open_config(str(recipe.model))
            overrides: dict[str, Any] = {"vocab_size": size} if size != named.spec.vocab_size else {}
            if named.quantization:  # the first weights need not be codes
                overrides["quantization_config"] = None
            lm = api.random_model(str(recipe.model), seed=recipe.seed, overrides=overrides or None, **own)
        state = replace(init_state(lm, optimizer, lora=self.lora, seed=recipe.seed), origin=self.origin)
        if weights and self.lora and (self.beginning.factors or self.lora.tokens):
            state = with_start_values(state, weights, self.beginning.factors)
        if self.teacher:
            model = api.load(self.teacher, dtype=self._teacher_dtype(dtype), **common).model  # type: ignore[arg-type]
            teacher = Teacher(model, recipe.teacher_weight, recipe.teacher_temperature, spare_rows=True)
        return state, make_step(
            optimizer, dtype=dtype, accumulation=recipe.accumulation, remat=recipe.remat, teacher=teacher
        )

    def _check_teacher(self) -> None:
        if not (source := self.teacher):
            return
        name, vocab_size = self.recipe.teacher, self.origin.description.spec.vocab_size
        own, theirs, ids = self.tokenizer, source.tokenizer, (self.data.rows[0][0] & ~TRAINED).tolist()
        teacher_size = source.description.spec.vocab_size
        # The sizes of one family pad their tables unequally, which only their tokenizers can show to be harmless.
        if own and theirs:
            is_alike = teacher_size >= vocab_size and own.reads_like(theirs, ids)
        else:
            is_alike = teacher_size == vocab_size
        if not is_alike:
            raise JaxLLMError(
                f"The teacher, {name}, has another vocabulary than the model that is trained. The two need the same "
                f"tokenizer, and the teacher's vocab_size ({teacher_size}) must be at least {vocab_size}."
            )
        if self.length > source.description.spec.context_length:
            raise JaxLLMError(f"seq_length is {self.length}, which is past the context of the teacher, {name}.")


def _storage_of(source: Source | None) -> Storage:
    return Storage(forms=source.forms) if source else Storage()


def _earlier_identity(output: str | None) -> dict[str, Any]:
    """That of the run in the output folder, if there is one. Its "date" is the day on which it began, or today."""
    with as_refusals(f"read {output}"):
        is_there = output and (run_folder(output) / MANIFEST_FILE).is_file()
        return {"date": date.today().isoformat()} | (read_manifest(run_folder(str(output))).recipe if is_there else {})


def _reader(
    recipe: Recipe, origin: Origin, tokenizer: Tokenizer | None, length: int, day: str | None, version: int
) -> Reader:
    """A template that writes the date keeps to one day, or the run could not be resumed on the next."""
    config, eos = origin.description.portable_config, tokenizer.eos_id if tokenizer else None
    rules = Rules(
        vocab_size=origin.description.spec.vocab_size,
        end_id=generation_defaults(origin.side_json("generation_config.json"), config, eos).end_id,
        limit=max(length, _SHARED_LENGTH),
        text_field=recipe.text_field,
        chat_template_kwargs=recipe.chat_template_kwargs,
        date=day if tokenizer and tokenizer.reads_clock else None,
        encoding=recipe.encoding,
        pad_id=pad_id if type(pad_id := config.get("pad_token_id")) is int else None,
        needs_bos=version >= 3 and needs_bos(config),
        strict_chats=version >= 3,
        group_chats=version >= 3,
        old_csv=version < 3,
    )
    return Reader(tokenizer, rules)


def _unfollowed(origin: Origin) -> list[str]:
    """These keys of a config act only in training, where they even out the experts' use."""
    keys = filter(origin.description.portable_config.get, ("output_router_logits", "router_jitter_noise"))
    return [f"The config's {key} is not followed: nothing here balances the experts." for key in keys]
