"""`jaxllm.json`, which marks a folder that jaxllm wrote and holds what config.json cannot say."""

from typing import Literal

from etils.epath import Path
from pydantic import BaseModel, PositiveInt

from checkpoints_convert.leaves import TensorInfo
from jaxllm.errors import JaxLLMError, validated
from jaxllm.files import read_json

MANIFEST_FILE = "jaxllm.json"
FORMAT_VERSION = 1


class Manifest(BaseModel):
    format_version: PositiveInt
    weights: Literal["orbax", "safetensors"]
    window: PositiveInt | None = None  # keys that a local query sees, as settled when this was written
    tensors: dict[str, TensorInfo] = {}  # of an Orbax checkpoint: the source's, which export restores


def read_manifest(folder: Path) -> Manifest:
    """A folder without one is an ordinary Hugging Face folder."""
    path = folder / MANIFEST_FILE
    if not path.exists():
        if (folder / "_METADATA").exists():
            raise JaxLLMError(f"{folder} is an Orbax checkpoint without {MANIFEST_FILE}. Convert it again.")
        return Manifest(format_version=FORMAT_VERSION, weights="safetensors")
    values = read_json(path)
    version = values.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise JaxLLMError(
            f"{path} has format version {version}, and this jaxllm reads up to {FORMAT_VERSION}. Upgrade jaxllm."
        )
    return validated(Manifest, values, str(path))
