"""Settling a recipe into a model, data and a mesh. All that can be refused is refused before any weight loads."""

from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from checkpoints_convert.contents import MARKER
from checkpoints_convert.paths import as_path
from jaxllm import api
from jaxllm.checkpoints.refusals import as_refusals
from jaxllm.checkpoints.source import Origin, find_folder, open_config, open_source
from jaxllm.devices import hosts
from jaxllm.devices.costs import USABLE, Workload, device_memory
from jaxllm.devices.hardware import GIB
from jaxllm.devices.memory import device_capacity
from jaxllm.devices.mesh_rules import spell_sizes
from jaxllm.devices.meshes import candidate_meshes
from jaxllm.errors import JaxLLMError
from jaxllm.families.presets import is_preset
from jaxllm.inference.options import generation_defaults
from jaxllm.kernels.backend import device_of
from jaxllm.kernels.choose import preferred_backend
from jaxllm.spec.lora import Lora
from jaxllm.text.tokenizer import NO_TOKENIZER, Tokenizer, byte_tokenizer_folder, read_tokenizer
from jaxllm.training.data import packing
from jaxllm.training.data.examples import Example, Reader
from jaxllm.training.losses import Teacher
from jaxllm.training.masks import decay_mask, matrix_axes
from jaxllm.training.recipe import FREE_KEYS, SHOWN_EXAMPLES, Recipe
from jaxllm.training.state import TrainState, init_state
from jaxllm.training.step import Step, default_dtype, make_step
from jaxllm.training.store import run_folder

_DEFAULT_LENGTH = 1024
_FINAL_SHARE = 0.1  # of the peak learning rate


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    origin: Origin
    tokenizer: Tokenizer | None
    lora: Lora | None
    length: int
    rows: list[packing.Row]
    validation_rows: list[packing.Row]
    report: list[str]
    samples: list[Example]  # the first few, to show

    @classmethod
    def of(cls, recipe: Recipe) -> "Job":
        origin, tokenizer = _origin(recipe)
        spec, lora = origin.description.spec, None
        if recipe.lora_rank:
            if not origin.source or origin.source.step:
                raise JaxLLMError(
                    f"LoRA needs a checkpoint as its base, and {recipe.model} is a config or a run. Export a run first."
                )
            targets = tuple(recipe.lora_targets) or Lora.targets
            lora = Lora(recipe.lora_rank, recipe.lora_alpha, targets, recipe.lora_layers or None)
            lora.parameters(spec)
        if (length := recipe.seq_length or min(_DEFAULT_LENGTH, spec.context_length)) > spec.context_length:
            raise JaxLLMError(f"seq_length is {length}, but the model's context is {spec.context_length} tokens.")
        config, eos = origin.description.portable_config, tokenizer.eos_id if tokenizer else None
        defaults = generation_defaults(origin.side_json("generation_config.json"), config, eos)
        reader = Reader(tokenizer, spec.vocab_size, defaults.end_id, length)
        examples, report = reader.read(recipe.data)
        samples = examples[:SHOWN_EXAMPLES]
        examples, held = packing.held_out(
            examples, 0 if recipe.validation_data else recipe.validation_split, recipe.seed
        )
        if recipe.validation_data:
            held, more = reader.read(recipe.validation_data)
            report += more
        rows, held_rows = (packing.packed(x, length) if recipe.pack else [[e] for e in x] for x in (examples, held))
        tokens = sum(len(example.ids) for example in examples)
        trained = sum(int(example.trained.sum()) for example in examples)
        report.append(
            f"Training on {len(examples):,} examples in {len(rows):,} rows of {length}: {tokens:,} tokens, of which "
            f"{trained:,} are targets. Validating on {len(held):,} examples."
        )
        if not origin.source:
            report.append(f"Starting from random weights, with the tokenizer of {recipe.tokenizer or 'UTF-8 bytes'}.")
        job = cls(recipe, origin, tokenizer, lora, length, rows, held_rows, report, samples)
        job._check_teacher()
        return job

    @property
    def steps(self) -> int:
        return self.recipe.steps or -(-len(self.rows) // self.recipe.batch_size)

    @property
    def identity(self) -> dict[str, Any]:
        """What must be the same for a run to be resumed."""
        own = self.recipe.model_dump(exclude=FREE_KEYS, exclude_defaults=True)
        model = self.origin.source.name if self.origin.source else self.recipe.model
        if self.recipe.teacher:
            teacher = open_source(self.recipe.teacher)
            own["teacher"] = teacher.short_fingerprint(whole=False)
            own["teacher_weights"] = hosts.from_first(teacher.short_fingerprint)
        return own | {"model": model, "data": packing.digest(self.rows)}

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
        work = Workload(rows, self.length, train=True, lora=self.lora, remat=remat)
        meshes = candidate_meshes(spec, recipe.mesh, work)
        dtype = jnp.dtype(recipe.dtype or default_dtype(preferred_backend(meshes[0])))
        work, teacher = (
            replace(work, itemsize=dtype.itemsize),
            open_config(recipe.teacher).spec if recipe.teacher else None,
        )

        def needed(mesh: Mesh) -> int:
            taught = device_memory(teacher, mesh.shape, Workload(1, 1, dtype.itemsize)).weights if teacher else 0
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

    def start(self, mesh: Mesh, dtype: jnp.dtype) -> tuple[TrainState, Step]:
        recipe, optimizer, teacher = self.recipe, self.optimizer(), None
        # A GPU's scan would copy each frozen weight. Trained ones are narrowed as they are sliced, which costs no more.
        unstacked = self.lora is not None and device_of(mesh).platform == "gpu"
        common: dict[str, Any] = {"mesh": mesh, "max_length": 1, "max_batch_size": 1, "unstacked": unstacked}
        own: dict[str, Any] = common | {"dtype": dtype if self.lora else "float32", "window": recipe.window}
        if self.origin.source:
            lm = api.load(self.origin.source, **own)  # type: ignore[arg-type]
        else:
            lm = api.random_model(recipe.model, seed=recipe.seed, **own)
        state = replace(init_state(lm, optimizer, lora=self.lora, seed=recipe.seed), origin=self.origin)
        if recipe.teacher:
            model = api.load(recipe.teacher, dtype=dtype, **common).model
            teacher = Teacher(model, recipe.teacher_weight, recipe.teacher_temperature)
        return state, make_step(
            optimizer, dtype=dtype, accumulation=recipe.accumulation, remat=recipe.remat, teacher=teacher
        )

    def _check_teacher(self) -> None:
        if not (name := self.recipe.teacher):
            return
        source, vocab_size = open_source(name), self.origin.description.spec.vocab_size
        own, theirs, ids = self.tokenizer, source.tokenizer, self.rows[0][0].ids.tolist()
        if source.description.spec.vocab_size != vocab_size or (own and theirs and not own.reads_like(theirs, ids)):
            raise JaxLLMError(f"The teacher, {name}, has another vocabulary than {self.recipe.model}.")
        if self.length > source.description.spec.context_length:
            raise JaxLLMError(f"seq_length is {self.length}, which is past the context of the teacher, {name}.")


def _origin(recipe: Recipe) -> tuple[Origin, Tokenizer | None]:
    with as_refusals(f"read {recipe.model}"):
        from_scratch = is_preset(recipe.model) or as_path(recipe.model).is_file()
    if not from_scratch:
        if recipe.tokenizer:
            raise JaxLLMError(f"tokenizer is for a model trained from scratch, and {recipe.model} is a checkpoint.")
        source = open_source(recipe.model, recipe.revision, recipe.window)
        if source.manifest.quantize:
            raise JaxLLMError(f"{recipe.model} is quantized. Train the checkpoint that it was made from.")
        with as_refusals(f"read {recipe.output}"):
            if source.stored and recipe.output and (run_folder(recipe.output) / MARKER).exists():
                source = source.as_trained(open_config(recipe.output))
        return source.origin, source.tokenizer
    description = open_config(recipe.model, recipe.revision, recipe.window)
    folder = find_folder(recipe.tokenizer, None)[0] if recipe.tokenizer else byte_tokenizer_folder()
    if not (tokenizer := read_tokenizer(folder)):
        raise JaxLLMError(f"{recipe.tokenizer} {NO_TOKENIZER}.")
    if tokenizer.vocab_size > description.spec.vocab_size:
        if not recipe.tokenizer:  # too small a vocabulary even for bytes, so the data must be ids
            return Origin(description), None
        raise JaxLLMError(
            f"The tokenizer has {tokenizer.vocab_size} ids, and {recipe.model} has a vocab_size of only "
            f"{description.spec.vocab_size}. Raise it in a copy of the config."
        )
    config = description.portable_config | {"bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.eos_id}
    return Origin(replace(description, portable_config=config), None, folder), tokenizer
