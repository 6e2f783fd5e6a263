"""Which entries of a folder make up its checkpoint. Replacing the checkpoint deletes those, and no others."""

import hashlib
import re
from typing import Any

from etils.epath import Path

from checkpoints_convert.parsing import parse_json

MARKER = "config.json"  # nothing loads without it, so it is written last
ADAPTER_CONFIG, ADAPTER_FILE = "adapter_config.json", "adapter_model.safetensors"
ADAPTER_PICKLE = "adapter_model.bin"
MARKERS = (MARKER, ADAPTER_CONFIG)  # a folder of an adapter has the second in its place
MANIFEST_FILE = "jaxllm.json"
TEMPLATES_FOLDER = "additional_chat_templates"
COMMIT_FILE = "commit_success.txt"  # in a bucket, Orbax takes a folder without it for unfinished
_SAFETENSORS_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_ALWAYS_OWN = (MARKER, MANIFEST_FILE, "_METADATA", "_CHECKPOINT_METADATA", COMMIT_FILE)
# Left behind, one of these would change how the next model in the folder reads and writes text.
MODEL_FILE = re.compile(
    r"tokenizer\.(jsonl?|model)|(tokenizer|generation|(pre)?processor)_config\.json|(special_tokens_map|added_tokens"
    r"|vocab)\.json|merges\.txt|chat_template\.(jinja|json)|modeling_plamo\.py|additional_chat_templates"
)


def names_in(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir()} if folder.is_dir() else set()


def is_checkpoint(folder: Path) -> bool:
    """A training run is none, even with weights copied into it."""
    names = names_in(folder)
    has_weights = "_METADATA" in names or any(map(_SAFETENSORS_FILE.fullmatch, names))
    return is_adapter(folder) or (MARKER in names and has_weights and _manifest(folder).get("weights") != "run")


def is_adapter(folder: Path) -> bool:
    """Whether it holds an adapter, and no model beside it."""
    return names_in(folder) & {*MARKERS, ADAPTER_FILE} == {ADAPTER_CONFIG, ADAPTER_FILE}


def is_marked(folder: Path) -> bool:
    return any((folder / name).exists() for name in MARKERS)


def checksum(path: Path) -> str:
    """Of a file, or of a folder of them."""
    if path.is_dir():
        listing = [(child.name, checksum(child)) for child in sorted(path.iterdir())]
        return hashlib.sha256(repr(listing).encode()).hexdigest()[:16]
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]


def parts_of(folder: Path) -> set[str]:
    """A file such as a README counts only if the manifest lists it, and nobody has edited it since."""
    manifest = _manifest(folder)
    listed = manifest["files"] if isinstance(manifest.get("files"), dict) else None

    def is_part(name: str) -> bool:
        path = folder / name
        if name in (ADAPTER_CONFIG, ADAPTER_FILE):  # the first release copied the config into a model's folder
            return is_adapter(folder) or not (folder / ADAPTER_FILE).exists()
        if path.is_dir() and name != TEMPLATES_FOLDER:
            return name.startswith(("params.", "carried.")) and (path / "zarr.json").exists()
        if _SAFETENSORS_FILE.fullmatch(name):
            return manifest.get("weights") != "orbax"
        if MODEL_FILE.fullmatch(name):
            return listed is None or name in listed
        return name in _ALWAYS_OWN or bool(listed and name in listed and listed[name] == checksum(path))

    return set(filter(is_part, names_in(folder)))


def _manifest(folder: Path) -> dict[str, Any]:
    try:
        return dict(parse_json((folder / MANIFEST_FILE).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):  # a damaged checkpoint can be replaced too
        return {}
