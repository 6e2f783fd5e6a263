"""The configs of published models, by short name."""

from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
# The wheel holds them inside the package, and a checkout beside it.
_FOLDER = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def preset_names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.json"))


def is_preset(name: object) -> bool:
    """An existing path wins, so that a checkpoint named after its preset is never taken for random weights."""
    return name in preset_names() and not Path(str(name)).exists()


def config_path(preset: object) -> Path:
    return _FOLDER / f"{preset}.json"
