"""Finding the data files in a folder, which may be a downloaded dataset."""

import re
from collections.abc import Iterator

from etils.epath import Path

from checkpoints_convert.errors import some_of
from checkpoints_convert.paths import as_path
from jaxllm.checkpoints.manifest import MANIFEST_FILE
from jaxllm.checkpoints.refusals import as_refusals
from jaxllm.training.data.records import holds_records

_NEVER_DATA = re.compile(r"(readme|licen[cs]e|notice|citation)(\W.*)?|thumbs\.db|desktop\.ini|~\$.*", re.IGNORECASE)
# Beside files of records, these describe the dataset. Among plain texts, a script or a page is a document.
_ABOUT_RECORDS = re.compile(
    r"(dataset_infos?|dataset_dict|state)\.json|cache-\w+\.arrow|.*\.(md|py|ya?ml|png|jpe?g|svg|lock)"
)
_SPLITS = (("train", "training"), ("validation", "valid", "val", "dev", "eval"), ("test", "testing"))


def find_files(locations: list[str], *, for_validation: bool = False) -> tuple[list[Path], list[str]]:
    """The files to read, and a line of report for each folder that has others."""
    files, report = [], []
    for location in locations:
        with as_refusals(f"read {location}"):
            root = as_path(location)
            found = list(all_files(root))
            chosen = _chosen(root, found, for_validation=for_validation) if root.is_dir() else found
        if others := {*found} - {*chosen}:
            use = "validation" if for_validation else "training"
            report.append(f"Not {use} data in {location}: {some_of(str(x.relative_to(root)) for x in others)}.")
        files += chosen
    return files, report


def all_files(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    for child in sorted(path.iterdir()):
        if not child.name.startswith(".") and not (child / MANIFEST_FILE).exists():  # such as this run's own folder
            yield from all_files(child)


def _chosen(root: Path, found: list[Path], *, for_validation: bool) -> list[Path]:
    data = [path for path in found if not _NEVER_DATA.fullmatch(path.name)]
    own = [path for path in data if not _ABOUT_RECORDS.fullmatch(path.name)]
    data = own if any(map(holds_records, own)) else data
    splits = {path: _split_of(path.relative_to(root)) for path in data}
    train, validation, test = _SPLITS
    if train not in splits.values():
        return data
    if not for_validation:
        return [path for path in data if splits[path] in (train, None)]
    wanted = validation if validation in splits.values() else test if test in splits.values() else train
    return [path for path in data if splits[path] == wanted]


def _split_of(path: Path) -> tuple[str, ...] | None:
    """The split that a file or its nearest folder is named for. A text's name must be the split's and no more."""
    names = [path.name if holds_records(path) else None, path.name.split(".")[0], *reversed(path.parts[:-1])]
    for at, name in enumerate(names):
        words = re.findall("[a-z]+", (name or "").lower()) if at == 0 else [str(name).lower()]
        if split := next((split for word in words for split in _SPLITS if word in split), None):
            return split
    return None
