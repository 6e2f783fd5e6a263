"""Writing adapters in PEFT's format."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from etils.epath import Path

from checkpoints_convert.blocks import Index
from checkpoints_convert.contents import ADAPTER_FILE
from checkpoints_convert.leaves import TensorInfo
from checkpoints_convert.mapping import Weights
from checkpoints_convert.safetensors_io import write_single_file
from jaxllm.checkpoints.changes import Change, Changes, Factors
from jaxllm.checkpoints.opening import as_its_files_say, open_by_config
from jaxllm.checkpoints.peft_import import PEFT_PREFIX, TOKEN_ROWS_KEY
from jaxllm.checkpoints.source import Source
from jaxllm.errors import JaxLLMError


class PeftAdapter(Weights):
    """The tensors and the config of a source's adapters."""

    def __init__(self, source: Source) -> None:
        if not source.adapter:
            raise JaxLLMError(f"{source.name} holds no adapter to export. Only a run with lora_rank does.")
        merged = source.open_weights()  # which checks that they fit their base
        base, changes = source.base_and_changes()
        has_more = any(change.whole is not None or change.lengths is not None for change in changes.values())
        is_apart = (base.description.spec.head_rows is None) != (source.description.spec.head_rows is None)
        embedding = changes.get(source.description.model_tensors["embedding"], Change())
        if has_more or is_apart or embedding.factors or base.adapter:
            raise JaxLLMError(f"{source.name} changes more than plain LoRA does, so it is only exported merged.")
        if unfit := [name for name in changes if name.endswith(source.description.beyond_peft)]:
            raise JaxLLMError(f"{source.name} adapts {unfit[0]}, which PEFT cannot. Export it merged.")
        named = _named_base(base)
        is_tied_in_peft = (named.stored or named.description).spec.head_rows is None
        if is_tied_in_peft and source.description.model_tensors["head"] in changes:
            raise JaxLLMError(
                f"{source.name} changes a head that the config of {named.name} ties, which PEFT would not follow. "
                "Export it merged."
            )
        if (size := source.description.spec.vocab_size) != base.description.spec.vocab_size:
            warnings.warn(
                f"The vocabulary has grown. In PyTorch, load this adapter with AutoPeftModelForCausalLM, or first call "
                f"resize_token_embeddings({size}) on its base.",
                stacklevel=1,
            )
        self._arrays: dict[str, np.ndarray] = {}
        by_module = {}
        for name, change in changes.items():
            module = source.description.module_name(name).removesuffix(".weight")
            if change.rows:
                self._arrays[f"{PEFT_PREFIX}{module}.{TOKEN_ROWS_KEY}"] = change.rows.values
            if change.factors:
                by_module[module] = fused = _fused(change.factors, merged.tensors[name].shape[0])
                self._arrays[f"{PEFT_PREFIX}{module}.lora_A.weight"] = fused.a
                self._arrays[f"{PEFT_PREFIX}{module}.lora_B.weight"] = fused.b
        self.config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": named.name,
            "revision": named.revision if named.hub_id else None,
            "inference_mode": True,
            **_ranks_and_targets(by_module, map(source.description.module_name, merged.tensors)),
            **_token_indices(changes),
        }
        tensors = {key: TensorInfo("F32", array.shape) for key, array in sorted(self._arrays.items())}
        super().__init__([], ".*", tensors, source.name)

    def read_tensor(self, name: str, index: Index) -> np.ndarray:
        return self._arrays[name][index]


def write_adapter(weights: Weights, folder: Path, advance: Callable[[int], object]) -> None:
    folder.mkdir()
    write_single_file(weights, weights.tensors, folder / ADAPTER_FILE, advance)


def _named_base(base: Source) -> Source:
    """PEFT cannot open a converted checkpoint, so its original is named, if that has the same weights."""
    if base.manifest.weights != "safetensors":
        try:
            base = _original_of(base)
        except JaxLLMError:
            warnings.warn(f"The adapter names {base.name}, which PEFT cannot open. Export that for it.", stacklevel=1)
    return base


def _original_of(converted: Source) -> Source:
    if not (named := converted.manifest.original):
        raise JaxLLMError("It names no original.")
    original = open_by_config(named.source, named.revision, None, None, with_adapter=False)
    if not original.hub_id and as_its_files_say(original).fingerprint != converted.fingerprint:
        raise JaxLLMError("Its original has changed.")
    return original


def _fused(parts: tuple[Factors, ...], outputs: int) -> Factors:
    """One adapter for a fused matrix. Each part has ranks of its own, with zeros in `b` for the rows of the others."""
    a = np.concatenate([part.a for part in parts])
    b = np.zeros((outputs, len(a)), np.float32)
    first_rank = 0
    for part in parts:
        b[part.first_row : part.first_row + len(part.b), first_rank : first_rank + len(part.a)] = part.b
        first_rank += len(part.a)
    return Factors(a, b, parts[0].scale)


def _ranks_and_targets(by_module: dict[str, Factors], tensors: Iterable[str]) -> dict[str, Any]:
    """Modules are named by their last word, unless that would name one that has no adapter or another rank."""

    def rank_and_alpha(factors: Factors) -> tuple[int, float]:
        alpha = float(f"{factors.scale * len(factors.a):.14g}")
        return len(factors.a), int(alpha) if alpha.is_integer() else alpha

    full = {module: rank_and_alpha(factors) for module, factors in by_module.items()}
    short = {module.rsplit(".", 1)[-1]: sizes for module, sizes in full.items()}
    modules = {name.removesuffix(".weight").removesuffix(".bias") for name in tensors}
    named = {module: short[word] for module in modules for word in module.split(".") if word in short}
    sizes = short if named == full else full
    rank, alpha = min(sizes.values(), default=(1, 1))
    others = {name: own for name, own in sizes.items() if own != (rank, alpha)}
    return {
        "r": rank,
        "lora_alpha": alpha,
        "target_modules": sorted(sizes),
        "rank_pattern": {name: own_rank for name, (own_rank, _) in others.items()},
        "alpha_pattern": {name: own_alpha for name, (_, own_alpha) in others.items()},
    }


def _token_indices(changes: Changes) -> dict[str, Any]:
    ids = {name.split(".")[-2]: change.rows.ids.tolist() for name, change in changes.items() if change.rows}
    return {"trainable_token_indices": ids} if ids else {}
