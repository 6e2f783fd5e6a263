"""The configs of published models, by short name."""

from pathlib import Path

from jaxllm.errors import JaxLLMError

_PACKAGE = Path(__file__).parents[1]
# The wheel holds them inside the package, and a checkout beside it.
_FOLDER = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def preset_names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.json"))


def config_path(name: str | Path) -> Path:
    """The config of a preset, or the one at a path or in a folder."""
    if name in preset_names():
        return _FOLDER / f"{name}.json"
    path = Path(name).expanduser()
    if not path.exists():
        raise JaxLLMError(f"{str(name)!r} is neither a path nor a preset. Presets: {', '.join(preset_names())}.")
    return path / "config.json" if path.is_dir() else path
