"""What `verify` compares with: the tensors that the reference reads, and logits that were saved earlier."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from checkpoints_convert.blocks import contiguous_tiles
from checkpoints_convert.mapping import Weights
from checkpoints_convert.paths import in_bucket
from jaxllm.analysis.reference.files import Read, tensor_reader
from jaxllm.checkpoints.opening import open_source
from jaxllm.checkpoints.refusals import as_refusals
from jaxllm.checkpoints.source import Source
from jaxllm.errors import JaxLLMError, blaming
from jaxllm.model.token_ids import check_vocabulary, integer_array
from jaxllm.spec import ModelSpec
from jaxllm.spec.parameter import Parameters


@dataclass(frozen=True)
class Witness:
    folder: Any
    window: int | None
    read: Read | None  # if the reference cannot read the tensors itself
    account: str
    original: Source | None = None  # if the reference reads other files than those that are verified

    @classmethod
    def of(cls, source: Source, original: str | None, window: int | None) -> "Witness":
        """The safetensors that `source` is or came from. Failing those, its own tensors."""
        recorded, window = source.manifest.original, window or source.manifest.window
        kinds = {"quantized": source.manifest.quantize, "a training run": source.step, "an adapter": source.adapter}
        changed = next((kind for kind, holds in kinds.items() if holds), None)
        if original is not None:
            if changed:
                raise JaxLLMError(f"{source.name} is {changed}, so it differs from any --source. Leave that out.")
            with blaming("--source"):
                return cls._in(open_source(original), source, window)
        if source.manifest.weights == "safetensors" and not (changed or in_bucket(source.folder)):
            return cls._in(source, source, window)
        why = f"It is {changed}" if changed else "It names no local original"
        if recorded:
            try:
                return cls._in(open_source(recorded.source, recorded.revision), source, window)
            except JaxLLMError as error:
                why = f"Its original does not open ({error})"
        weights = source.open_weights()

        def read(name: str, rows: slice) -> np.ndarray:
            count, *rest = weights.tensors[name].shape
            index = (slice(rows.start, min(rows.stop, count)), *(slice(0, size) for size in rest))
            with as_refusals(f"read {name}"):
                return weights.read_tensor(name, index) if rows.start < count else np.zeros(0)

        account = f"{why}, so the reference reads the checkpoint's own tensors."
        return cls(source.files, window, read, account + ("" if changed else " To check those too, give --source."))

    @classmethod
    def _in(cls, original: Source, source: Source, window: int | None) -> "Witness":
        if original.manifest.weights != "safetensors" or original.adapter or in_bucket(original.folder):
            raise JaxLLMError(f"{original.name} is not a local folder or a hub id with safetensors.")
        shapes = _shapes(source)
        if _shapes(original)[: len(shapes)] != shapes:
            raise JaxLLMError(f"{original.name} has other shapes than {source.name}.")
        theirs, ours = original.open_weights().tensors, source.open_weights().tensors
        if recast := [name for name, info in ours.items() if info.dtype not in ("F32", theirs.get(name, info).dtype)]:
            raise JaxLLMError(f"{recast[0]} was converted to another dtype, so it differs from {original.name}'s.")
        apart = None if original is source else original
        return cls(Path(original.folder), window, None, f"The reference reads {original.name}.", apart)

    def fault_in(self, weights: Weights, names: list[str]) -> str | None:
        """Every value is looked at, since a few tokens use only some rows of the embedding, and some experts."""
        unlike, broken = dict[str, None](), dict[str, None]()
        read = tensor_reader(self.folder) if self.original else None
        for name in names:
            stored = self.original.stored_name(name) if self.original else name
            count, *rest = weights.tensors[name].shape
            for (rows,) in contiguous_tiles((count,), 2**24 // math.prod(rest)):
                with as_refusals(f"read {name}"):
                    ours = weights.read_tensor(name, (rows, *(slice(0, size) for size in rest))).astype(np.float32)
                if read and not np.array_equal(ours, read(stored, rows).astype(np.float32), equal_nan=True):
                    unlike[name] = None
                elif not np.isfinite(ours).all():
                    broken[name] = None
        if unlike:
            return f"Unlike the original: {', '.join(unlike)}."
        return f"Not finite: {', '.join(broken)}." if broken else None


def _shapes(source: Source) -> list[Parameters]:
    """Those of the text model, and then of the tower if there is one."""
    return [part.spec.parameters for part in (source.description, source.description.tower) if part]


@dataclass(frozen=True)
class Expected:
    ids: np.ndarray
    logits: np.ndarray
    block_outputs: np.ndarray | None

    @classmethod
    def read(cls, path: Path, spec: ModelSpec) -> "Expected":
        """Reads a .safetensors or .npz file."""
        try:
            arrays = (
                dict(np.load(path, allow_pickle=False)) if path.suffix == ".npz" else safetensors.numpy.load_file(path)
            )
        except Exception as error:  # neither library has a narrow one
            raise JaxLLMError(f"Cannot read {path} as .safetensors or .npz: {error}") from None
        with blaming(str(path)):
            if missing := [name for name in ("input_ids", "logits") if name not in arrays]:
                raise JaxLLMError(f"{missing[0]} is missing. It holds {', '.join(list(arrays)[:8]) or 'nothing'}.")
            ids = integer_array(arrays["input_ids"], "input_ids", ("batch", "time"))
            check_vocabulary(ids, spec.vocab_size)
            if ids.shape[1] > spec.context_length:
                raise JaxLLMError(
                    f"input_ids has {ids.shape[1]} tokens a row, and the context is {spec.context_length}."
                )
            shapes = {
                "logits": (*ids.shape, spec.vocab_size),
                "block_outputs": (len(spec.layers), *ids.shape, spec.dim),
            }
            for name, shape in shapes.items():
                if name in arrays and (
                    arrays[name].shape != shape or arrays[name].dtype not in (np.float32, np.float64)
                ):
                    found = f"{arrays[name].dtype} of shape {list(arrays[name].shape)}"
                    raise JaxLLMError(f"{name} must be float32 of shape {list(shape)}, not {found}.")
        return cls(ids, arrays["logits"], arrays.get("block_outputs"))
