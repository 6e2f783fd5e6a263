"""What a run starts from: its weights, its adapters and its tokenizer."""

from dataclasses import dataclass, field, replace

from etils.epath import Path

from checkpoints_convert.contents import ADAPTER_CONFIG, MARKER
from checkpoints_convert.paths import as_path
from jaxllm.checkpoints.changes import Factors, resized
from jaxllm.checkpoints.manifest import read_manifest
from jaxllm.checkpoints.opening import find_folder, open_config, open_source
from jaxllm.checkpoints.refusals import as_refusals
from jaxllm.checkpoints.side_files import READ_FOR_CONFIG, TOKENIZER_FILES, copy_into, side_files
from jaxllm.checkpoints.source import Origin, Source
from jaxllm.errors import JaxLLMError
from jaxllm.families.presets import is_preset
from jaxllm.files import scratch_folder
from jaxllm.spec.lora import Lora
from jaxllm.text.tokenizer import NO_TOKENIZER, Tokenizer, byte_tokenizer_folder, read_tokenizer
from jaxllm.training.continuing import Continued
from jaxllm.training.new_tokens import with_new_tokens
from jaxllm.training.recipe import Recipe
from jaxllm.training.store import run_folder
from jaxllm.training.text_files import add_tokens, set_template

_LORA_KEYS = {"lora_rank", "lora_alpha", "lora_targets", "lora_layers"}
_WIDEST_SPLIT = 8  # devices among which a vocabulary is usually split


@dataclass(frozen=True)
class Start:
    origin: Origin  # its source is the base of any adapters, and its folder is the run's own copy of the side files
    tokenizer: Tokenizer | None
    weights: Source | None = None  # those to load, or None to draw them
    lora: Lora | None = None
    factors: dict[tuple[str, int], Factors] = field(default_factory=dict)  # the adapters' values, if they are continued
    report: list[str] = field(default_factory=list)
    continues: str | None = None  # the full name of `init_from`

    @property
    def files(self) -> Path:
        assert self.origin.folder
        return self.origin.folder


def settle_start(recipe: Recipe, *, is_of_first_release: bool) -> Start:
    if recipe.init_from:
        source = _continued_source(recipe)
        return replace(_from_source(recipe, source), continues=source.name)
    assert recipe.model
    if _is_config(recipe.model):
        return _from_scratch(recipe, recipe.model, with_added=not is_of_first_release)
    if recipe.tokenizer:
        raise JaxLLMError(f"tokenizer is for a model trained from scratch, and {recipe.model} is a checkpoint.")
    source = open_source(recipe.model, recipe.revision, recipe.window, with_adapter=not is_of_first_release)
    with as_refusals(f"read {recipe.output}"):
        if source.stored and recipe.output and (run_folder(recipe.output) / MARKER).exists():
            source = source.as_trained(open_config(recipe.output))
    return _from_source(recipe, source)


def _is_config(model: str) -> bool:
    with as_refusals(f"read {model}"):
        return is_preset(model) or as_path(model).is_file()


def _continued_source(recipe: Recipe) -> Source:
    """A recipe that is used again still names its model. That must be what `init_from` was trained from."""
    assert recipe.init_from
    if not recipe.model:
        return open_source(recipe.init_from, recipe.revision, recipe.window)
    folder, _ = find_folder(recipe.init_from, None, READ_FOR_CONFIG, ())
    with as_refusals(f"read {recipe.init_from}"):
        manifest = read_manifest(folder)
        holds_adapters = manifest.lora or (folder / ADAPTER_CONFIG).exists()
    is_step = manifest.weights == "run" and str(recipe.revision).isdecimal()
    step, revision = (recipe.revision, None) if is_step else (None, recipe.revision)
    if holds_adapters:
        window = recipe.window or manifest.window
        base = open_source(recipe.model, revision, window, with_adapter=manifest.base_has_adapter)
        source = open_source(recipe.init_from, step, recipe.window, base)
        if source.manifest.base and not base.is_base(source.manifest.base):
            raise JaxLLMError(f"{recipe.init_from} was trained on {source.manifest.base.source}, not {recipe.model}.")
        return source
    source = open_source(recipe.init_from, step, recipe.window)
    own, named = source.description.spec, open_config(recipe.model, revision).spec
    if (len(own.layers), own.dim) != (len(named.layers), named.dim):
        raise JaxLLMError(f"{recipe.init_from} is of another architecture than {recipe.model}. Give only init_from.")
    return source


def _from_source(recipe: Recipe, source: Source) -> Start:
    if source.manifest.quantize:
        raise JaxLLMError(f"{source.name} is quantized. Train the checkpoint that it was made from.")
    trains_all = "lora_rank" in recipe.model_fields_set and not recipe.lora_rank
    continued = Continued.of(source) if recipe.init_from and source.adapter and not trains_all else None
    base, weights = (continued.base, continued.frozen) if continued else (source, source)
    if (continued or recipe.lora_rank) and base.step:
        advice = "Go on from it with --init-from, or export it first" if source.adapter else "Export it first"
        raise JaxLLMError(f"LoRA needs a checkpoint as its base, and {base.name} is a run. {advice}.")
    files = scratch_folder()
    with as_refusals(f"read {source.folder}"), source.unchanged():
        copy_into(files, side_files(source.files))
    tokenizer, new_ids = _edited(recipe, files, source.tokenizer), list[int]()
    if recipe.add_token:
        assert source.tokenizer and tokenizer
        weights, new_ids = with_new_tokens(weights, source.tokenizer, tokenizer)
        new_ids += [tokenizer.codec.whole_tokens[text] for text in recipe.add_token]
    lora = _lora(recipe, continued.lora if continued else None, new_ids)
    if lora:
        lora.parameters(weights.description.spec)
    if lora and continued:
        continued.check_fits(lora)
    report = _token_report(recipe, tokenizer, source.description.spec.vocab_size, weights.description.spec.vocab_size)
    origin = Origin(weights.description, base, files)
    return Start(origin, tokenizer, weights, lora, continued.factors if continued else {}, report)


def _from_scratch(recipe: Recipe, model: str, *, with_added: bool) -> Start:
    """The vocabulary grows for added tokens, but must hold the tokenizer's ordinary ones."""
    if recipe.lora_rank:
        raise JaxLLMError(f"LoRA needs a checkpoint as its base, and {model} is a config.")
    description, files = open_config(model, recipe.revision, recipe.window), scratch_folder()
    folder = find_folder(recipe.tokenizer, None)[0] if recipe.tokenizer else byte_tokenizer_folder()
    if not (given := read_tokenizer(folder, with_added=with_added)):
        raise JaxLLMError(f"{recipe.tokenizer} {NO_TOKENIZER}.")
    size = description.spec.vocab_size
    report = [f"Starting from random weights, with the tokenizer of {recipe.tokenizer or 'UTF-8 bytes'}."]
    if not {*range(size, given.codec.own_size)} <= {*given.codec.whole_tokens.values()}:
        if not recipe.tokenizer:  # too small a vocabulary even for bytes, so the data must be ids
            return Start(Origin(description, None, files), _edited(recipe, files, None), report=report)
        raise JaxLLMError(
            f"The tokenizer has {given.vocab_size} ids, and {model} has a vocab_size of only {size}. "
            "Raise it in a copy of the config."
        )
    with as_refusals(f"read {folder}"):
        copy_into(files, side_files(folder, TOKENIZER_FILES))
    tokenizer = _edited(recipe, files, given)
    assert tokenizer
    description = resized(description, max(size, tokenizer.vocab_size))
    config = description.portable_config | {"bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.eos_id}
    report += _token_report(recipe, tokenizer, size, description.spec.vocab_size)
    return Start(Origin(replace(description, portable_config=config), None, files), tokenizer, report=report)


def _edited(recipe: Recipe, files: Path, tokenizer: Tokenizer | None) -> Tokenizer | None:
    if not tokenizer:
        if recipe.chat_template or recipe.add_token:
            raise JaxLLMError(f"chat_template and add_token need a tokenizer, and the model {NO_TOKENIZER}.")
        return None
    if recipe.chat_template:
        tokenizer = set_template(files, recipe.chat_template)
    return add_tokens(files, tokenizer, recipe.add_token) if recipe.add_token else tokenizer


def _lora(recipe: Recipe, earlier: Lora | None, new_ids: list[int]) -> Lora | None:
    """What the recipe leaves unsaid is as it was. A higher rank keeps the adapters' scale."""
    if not (earlier or recipe.lora_rank):
        if recipe.init_from and "lora_rank" not in recipe.model_fields_set and _LORA_KEYS & recipe.model_fields_set:
            raise JaxLLMError(f"{min(_LORA_KEYS & recipe.model_fields_set)} has no effect without lora_rank.")
        return None
    earlier = earlier or Lora(recipe.lora_rank)
    rank = recipe.lora_rank or earlier.rank
    return Lora(
        rank,
        recipe.lora_alpha or (earlier.alpha and earlier.alpha * rank / earlier.rank),
        tuple(recipe.lora_targets) or earlier.targets,
        recipe.lora_layers or earlier.layers,
        [*(earlier.tokens or ()), *new_ids] or None,
    )


def _token_report(recipe: Recipe, tokenizer: Tokenizer | None, old_size: int, size: int) -> list[str]:
    report = []
    if tokenizer and recipe.add_token:
        ids = ", ".join(f"{text} as {tokenizer.codec.whole_tokens[text]}" for text in recipe.add_token[:8])
        others = " and others" if len(recipe.add_token) > 8 else ""
        report.append(f"Training the rows of {ids}{others}, in a vocabulary of {size:,}.")
    elif size > old_size:
        report.append(f"The vocabulary grows from {old_size:,} to {size:,}, to hold the tokenizer's added tokens.")
    if size % _WIDEST_SPLIT and not old_size % _WIDEST_SPLIT:
        spare = -size % _WIDEST_SPLIT
        report.append(
            f"Each device may now hold the whole head. With {spare} more tokens, {_WIDEST_SPLIT} could share it."
        )
    return report
