"""The small files beside a model's weights, by their names."""

from fnmatch import fnmatchcase

from etils.epath import Path

from checkpoints_convert.contents import ADAPTER_CONFIG, MANIFEST_FILE, MARKER, TEMPLATES_FOLDER
from checkpoints_convert.staging import remove

TOKENIZER_FILES = (
    "token*.json*",
    "*.model",
    "*_tokens*.json",
    "chat_template.*",
    "vocab.*",
    "merges.txt",
    TEMPLATES_FOLDER,
)
# Only files with such names travel into an export, so that data kept beside a model stays behind. Code is copied for
# other libraries' sake, and never run.
SIDE_FILES = (*TOKENIZER_FILES, "*config.json", "*.py", "README*", "*LICEN[CS]E*", "NOTICE*", "USE_POLICY*")

# Those that jaxllm reads, and that so decide its results.
READ_FOR_CONFIG = ("config.json", "hf_quant_config.json", "modeling_plamo.py", MANIFEST_FILE, ADAPTER_CONFIG)
READ_FOR_TEXT = (
    "tokenizer.json",
    "tokenizer.jsonl",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "added_tokens.json",
    TEMPLATES_FOLDER,
)
READ_FOR_GENERATING = ("generation_config.json", "processor_config.json")
READ_FOR_MODEL = (*READ_FOR_CONFIG, *READ_FOR_TEXT, *READ_FOR_GENERATING, "model.safetensors.index.json")


def side_files(folder: Path, patterns: tuple[str, ...] = SIDE_FILES) -> list[Path]:
    named = (path for path in sorted(folder.iterdir()) if any(fnmatchcase(path.name, x) for x in patterns))
    return [path for path in named if path.name == TEMPLATES_FOLDER or (path.is_file() and path.name != ADAPTER_CONFIG)]


def copy_into(folder: Path, files: list[Path]) -> None:
    """config.json stays behind, since each writer makes its own."""
    for path in files:
        if path.is_dir():
            (folder / path.name).mkdir(exist_ok=True)
            copy_into(folder / path.name, list(path.iterdir()))
        elif path.name != MARKER:
            (folder / path.name).write_bytes(path.read_bytes())


def remove_templates(folder: Path) -> None:
    """Removes those that are in files of their own, which would win over any other."""
    for path in side_files(folder, ("chat_template.*", TEMPLATES_FOLDER)):
        remove(path)
