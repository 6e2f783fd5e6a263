"""`jaxllm.json`, which marks a folder that jaxllm wrote and holds what config.json cannot say."""

from typing import Any, Literal

from etils.epath import Path
from pydantic import BaseModel, PositiveInt

from checkpoints_convert.contents import COMMIT_FILE, MANIFEST_FILE
from checkpoints_convert.leaves import TensorInfo
from checkpoints_convert.paths import in_bucket, resolved
from jaxllm.errors import JaxLLMError, validated
from jaxllm.files import read_json
from jaxllm.spec.lora import Lora

# This is the newest version that is read. A folder is written in the oldest version that can hold it: 2 if it is
# int8, 3 if it is a run of an edited model or of adapters that the first release would misread, 4 if it is MXFP4 or
# block FP8 in Orbax, 5 if it is quantized in any other way there, else 1.
FORMAT_VERSION = 5
STEPS_FOLDER, STATE_ITEM, CARRIED_FOLDER = "checkpoints", "state", "carried"  # within a run


class Original(BaseModel):
    """The checkpoint that was converted, for `verify` to read."""

    source: str
    revision: str | None = None


class Base(BaseModel):
    """The checkpoint that adapters were trained on."""

    source: str
    revision: str | None = None
    fingerprint: str  # of a few rows, which is all that the first release wrote and reads
    whole_fingerprint: str | None = None
    with_adapter: bool | None = None  # true if it is a PEFT folder, with that adapter merged in


class Manifest(BaseModel):
    format_version: PositiveInt = 1
    weights: Literal["orbax", "safetensors", "run"]
    window: PositiveInt | None = None  # keys that a local query sees, as settled when this was written
    tensors: dict[str, TensorInfo] = {}  # of Orbax weights: those that export writes
    files: dict[str, str] | None = None  # a checksum of each side file written with it, for --overwrite
    quantize: Literal["int8"] | None = None
    merged: bool | None = None  # true if adapters are merged into these float32 weights, or into a run's base
    original: Original | None = None  # if the weights are its own, bit for bit
    lora: Lora | None = None
    base: Base | None = None
    edits: list[str] | None = None  # of a run: how its model differs from what config.json and `base` describe
    run_id: str | None = None  # tells one run from another
    recipe: dict[str, Any] = {}  # what must not change when `jaxllm train` resumes it

    @property
    def base_has_adapter(self) -> bool:
        return bool(self.base and self.base.with_adapter)


def saved_steps(run: Path) -> list[int]:
    """Those that were written whole. A finished folder is renamed, or in a bucket marked."""
    folders = (run / STEPS_FOLDER).iterdir() if (run / STEPS_FOLDER).is_dir() else ()
    named = (folder for folder in folders if folder.name.isdecimal())
    return sorted(int(folder.name) for folder in named if not in_bucket(folder) or (folder / COMMIT_FILE).exists())


def step_folder(run: Path, step: int | str | None) -> Path:
    """The folder of that step, or of the last. Process 0 says which there are, since the run may be growing."""
    from jaxllm.devices import hosts  # which imports JAX

    own = saved_steps(run)
    if not (steps := hosts.as_first_sees(str(resolved(run)), own)):
        raise JaxLLMError(f"{run} is a training run that has not saved a step yet.")
    if step is not None and str(step) not in map(str, steps):
        raise JaxLLMError(f"{run} has no step {step!r}. It has {', '.join(map(str, steps))}.")
    number = steps[-1] if step is None else int(step)
    folder = run / STEPS_FOLDER / str(number) / STATE_ITEM
    if number not in own and not hosts.sees(folder):
        raise JaxLLMError(f"Step {number} of {run} is not visible here. All hosts must share the run's folder.")
    return folder


def read_manifest(folder: Path) -> Manifest:
    """A folder without one is an ordinary Hugging Face folder."""
    path = folder / MANIFEST_FILE
    if not path.exists():
        if (folder / "_METADATA").exists():
            raise JaxLLMError(f"{folder} is an Orbax checkpoint without {MANIFEST_FILE}. Convert it again.")
        return Manifest(weights="safetensors")
    values = read_json(path)
    version = values.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise JaxLLMError(
            f"{path} has format version {version}, and this jaxllm reads up to {FORMAT_VERSION}. Upgrade jaxllm."
        )
    return validated(Manifest, {"format_version": None} | values, str(path))
