"""Finding a checkpoint's Jinja chat templates."""

from etils.epath import Path

from checkpoints_convert.contents import TEMPLATES_FOLDER
from jaxllm.files import read_json, read_text

TEMPLATE_FILE = "chat_template.jinja"
DEFAULT, TOOL_USE = "default", "tool_use"  # the second is for a chat that has tools


def find_templates(folder: Path, configured: str | list[dict[str, str]] | None) -> dict[str, str]:
    """The templates by name. Files of their own win over the entry in tokenizer_config.json."""
    files = {DEFAULT: folder / TEMPLATE_FILE, TOOL_USE: folder / TEMPLATES_FOLDER / f"{TOOL_USE}.jinja"}
    found = {name: read_text(path) for name, path in files.items() if path.is_file()}
    if DEFAULT in found:
        return found
    if isinstance(configured, list):
        return {entry.get("name", ""): entry["template"] for entry in configured if "template" in entry} | found
    default = configured or read_json(folder / "chat_template.json", optional=True).get("chat_template")
    return found | ({DEFAULT: default} if default else {})
