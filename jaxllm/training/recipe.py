"""What a training run is told. Each field is a key of a recipe file, and a flag of `jaxllm train`."""

from difflib import get_close_matches
from typing import Annotated, Any, Literal

from etils.epath import Path
from pydantic import BaseModel, BeforeValidator, Field

from jaxllm.errors import JaxLLMError, validated
from jaxllm.files import read_toml
from jaxllm.limits import MAX_LORA_RANK, MAX_ROWS, MAX_STEPS, MAX_TOKENS
from jaxllm.text.chats import read_template_kwargs

Strings = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
# These do not change which run it is, so they may differ when it is resumed. The data is compared by its tokens.
FREE_KEYS = {"data", "validation_data", "output", "steps", "mesh", "accumulation", "remat"}
FREE_KEYS |= {"save_every", "eval_every", "keep", "revision"}
FREE_KEYS |= {"token_cache", "text_field", "encoding", "chat_template_kwargs"}
SHOWN_EXAMPLES = 10


def _key(default: Any, text: str, **limits: Any) -> Any:
    return Field(default, description=text, **limits)


class Recipe(BaseModel, extra="forbid", strict=True, allow_inf_nan=False):
    model: str | None = _key(None, "A checkpoint to fine-tune, or a preset or config file to train from scratch.")
    init_from: str | None = _key(None, "A run or an adapter to go on from, in a new run with these settings.")
    data: Strings = _key(..., "A JSONL, JSON, CSV, Parquet or text file, or a folder. May be repeated.", min_length=1)
    output: str | None = _key(None, "The run's folder. If it holds this same run, that is resumed.", min_length=1)
    revision: str | None = _key(None, "The model's branch, tag or commit on the hub, or the step of a run.")
    window: int | None = _key(None, "Keys that a local query sees. Overrides the checkpoint.", ge=1, le=MAX_TOKENS)
    tokenizer: str | None = _key(None, "For a model from scratch: a source's tokenizer. By default, UTF-8 bytes.")

    chat_template: str | None = _key(None, "A Jinja file that becomes the model's chat template.", min_length=1)
    chat_template_kwargs: str | None = _key(None, 'JSON for the template, such as {"enable_thinking": true}.')
    add_token: Strings = _key([], "The text of a token to add to the vocabulary and train. May be repeated.")
    text_field: str | None = _key(None, "Train on this key or column of each record, as plain text.", min_length=1)
    encoding: str | None = _key(None, "The encoding of data files without a BOM, such as cp932. By default, UTF-8.")
    token_cache: str | None = _key(None, "The folder that keeps tokenized data. By default, ~/.cache/jaxllm/tokens.")

    steps: int | None = _key(None, "Updates in all. By default, one pass over the data.", ge=1, le=MAX_STEPS)
    batch_size: int = _key(8, "Rows in an update, over all devices.", ge=1, le=MAX_ROWS)
    seq_length: int | None = _key(
        None, "Tokens in a row. By default 1024, or the context if that is less.", ge=2, le=MAX_TOKENS
    )
    accumulation: int = _key(1, "Parts that a batch is run in, to save memory.", ge=1, le=MAX_ROWS)
    pack: bool = _key(True, "Put several examples in a row. They never attend to each other.")
    validation_split: float = _key(0.02, "The share of examples to hold out, rounded down.", ge=0, lt=1)
    validation_data: Strings = _key([], "Validate on these files, and hold nothing out.")
    seed: int = _key(0, "The seed of the data's order and of new weights.", ge=0, lt=2**31)

    optimizer: Literal["adamw", "muon"] = _key("adamw", "The optimizer. Muon leaves embeddings and gains to AdamW.")
    learning_rate: float | None = _key(
        None, "The peak learning rate. By default 1e-5; 2e-4 with LoRA; 1e-3 from scratch.", gt=0
    )
    warmup_steps: int | None = _key(
        None, "The steps over which the rate rises. By default, a twentieth of all.", ge=0, le=MAX_STEPS
    )
    decay: Literal["cosine", "linear", "none"] = _key(
        "cosine", "How the learning rate falls from its peak to a tenth of that."
    )
    weight_decay: float = _key(0.0, "The weight decay, of matrices and, with AdamW, of embeddings.", ge=0)
    clip_norm: float = _key(1.0, "The limit of the gradient's norm. 0 is off.", ge=0)

    lora_rank: int = _key(
        0, "Train adapters of this rank on a frozen model. 0 trains the model itself.", ge=0, le=MAX_LORA_RANK
    )
    lora_alpha: float | None = _key(None, "Adapters are scaled by alpha / rank. By default, twice the rank.", gt=0)
    lora_targets: Strings = _key([], "Patterns of matrices to adapt. By default, attention.* and mlp.*.")
    lora_layers: list[int] = _key([], "The number of a layer to adapt, from 0. May be repeated. By default, all are.")
    teacher: str | None = _key(None, "A checkpoint with the same tokenizer, to distil from.")
    teacher_weight: float = _key(1.0, "The teacher's share of the loss; the data has the rest.", gt=0, le=1)
    teacher_temperature: float = _key(1.0, "The temperature that softens both models' distributions.", gt=0)

    dtype: Literal["bfloat16", "float32"] | None = _key(
        None, "The dtype of the arithmetic. By default BF16, or float32 on CPU."
    )
    mesh: str | None = _key(None, "The device mesh, such as fsdp=8. By default, the best that fits.")
    remat: bool | None = _key(None, "Recompute activations to save memory. By default, where they would not fit.")
    save_every: int = _key(500, "Steps between checkpoints.", ge=1)
    eval_every: int = _key(100, "Steps between validations.", ge=1)
    keep: int = _key(2, "Checkpoints to keep.", ge=1)


def read_recipe(path: Path | None, overrides: dict[str, Any]) -> Recipe:
    values = read_toml(path) if path else {}
    for key in values:
        if key not in Recipe.model_fields:
            near = get_close_matches(key, Recipe.model_fields, 1)
            advice = f"Did you mean {near[0]}?" if near else "`jaxllm train --help` lists them; there are no tables."
            raise JaxLLMError(f"{path}: {key} is not a recipe key. {advice}")
    recipe = validated(Recipe, values | overrides, f"{path} with the flags" if path else "The flags")
    if not (recipe.model or recipe.init_from):
        raise JaxLLMError("model is missing. Give --model, or --init-from.")
    _check_data_keys(recipe)
    # An adapter that is continued brings its own rank.
    for switch, prefix in [("lora_rank", "lora_")] * (not recipe.init_from) + [("teacher", "teacher_")]:
        idle = sorted(key for key in recipe.model_fields_set if key.startswith(prefix) and key != switch)
        if idle and not getattr(recipe, switch) and switch not in overrides:
            raise JaxLLMError(f"{idle[0]} has no effect without {switch}.")
    if recipe.validation_data and "validation_split" in overrides:
        raise JaxLLMError("Give validation_data or validation_split, not both.")
    if recipe.batch_size % recipe.accumulation:
        raise JaxLLMError(f"accumulation {recipe.accumulation} must divide batch_size {recipe.batch_size}.")
    if recipe.seq_length and recipe.batch_size * recipe.seq_length > MAX_TOKENS:
        raise JaxLLMError(f"batch_size times seq_length is over the limit of {MAX_TOKENS:,} tokens in an update.")
    return recipe


def _check_data_keys(recipe: Recipe) -> None:
    read_template_kwargs(recipe.chat_template_kwargs)
    try:
        "".encode(recipe.encoding or "utf-8")
    except LookupError:
        raise JaxLLMError(f"encoding is {recipe.encoding!r}, which is not known. Try cp932 or cp1252.") from None
