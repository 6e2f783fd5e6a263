"""Downloading from the Hugging Face hub, small files first."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from glob import escape
from typing import Any

import huggingface_hub
from etils.epath import Path
from huggingface_hub import constants, errors
from huggingface_hub.utils import tqdm

from checkpoints_convert.contents import ADAPTER_FILE, TEMPLATES_FOLDER
from checkpoints_convert.safetensors_io import SINGLE_FILE, read_index
from checkpoints_convert.space import check_space
from jaxllm.errors import JaxLLMError

# A pattern cannot say "every folder but this one". These spare any that begins and ends as its name does.
_OTHER_FOLDERS = [f"[!{TEMPLATES_FOLDER[0]}]*/*", f"*[!{TEMPLATES_FOLDER[-1]}]/*"]


def download(repo: str, revision: str | None, needed: Iterable[str], wanted: Iterable[str] = ()) -> Path:
    """The cached folder of `repo`, with the files that match. Offline, a cache that has the `needed` ones serves."""
    options: dict[str, Any] = {"revision": revision, "ignore_patterns": _OTHER_FOLDERS}
    needed = [f"{name}/*.jinja" if name == TEMPLATES_FOLDER else name for name in needed]
    try:
        return Path(_snapshot(repo, [*needed, *wanted], **options))
    except Exception as error:  # the client lets its HTTP library's own errors through
        try:
            return Path(_snapshot(repo, needed, local_files_only=True, **options))
        except Exception as in_cache:
            raise JaxLLMError(_explain(repo, revision, error, in_cache)) from error


def download_weights(repo: str, folder: Path, written: dict[Path, int] | None = None) -> None:
    """Adds the weights to a folder that `download` returned, from the same commit.

    First it checks for disk space, also for the bytes that will then be `written` elsewhere.
    """
    names = set(read_index(folder).values()) or {SINGLE_FILE}
    if not (missing := [escape(name) for name in names if not (folder / name).exists()]):
        return
    with _explaining(repo, folder.name):
        files = _snapshot(repo, missing, revision=folder.name, dry_run=True)
    size = sum(file.file_size for file in files if file.will_download)
    advice = "Set HF_HUB_CACHE to download to another disk, or to memory such as /dev/shm/hf."
    check_space({Path(constants.HF_HUB_CACHE): size} | (written or {}), advice)
    print(f"Downloading the weights of {repo}.", file=sys.stderr)
    with _explaining(repo, folder.name):
        _snapshot(repo, missing, revision=folder.name, shown=True)


def download_adapter(repo: str, folder: Path) -> None:
    if not (folder / ADAPTER_FILE).exists():
        with _explaining(repo, folder.name):
            _snapshot(repo, [ADAPTER_FILE], revision=folder.name, shown=True)


def may_hold(repo: str, folder: Path, names: set[str]) -> bool:
    """False if the index, or the header of the one file, has none of these tensors. No weights are downloaded."""
    if index := read_index(folder):
        return not names.isdisjoint(index)
    if not (folder / SINGLE_FILE).exists():
        with suppress(Exception):  # a mirror need not serve part of a file
            header = huggingface_hub.HfApi().parse_safetensors_file_metadata(repo, SINGLE_FILE, revision=folder.name)
            return not names.isdisjoint(header.tensors)
    return True


def _snapshot(repo: str, patterns: Iterable[str], *, shown: bool = False, **options: Any) -> Any:
    with _byte_bars(shown=shown) as bars:
        return huggingface_hub.snapshot_download(repo, allow_patterns=list(patterns), tqdm_class=bars, **options)


@contextmanager
def _byte_bars(*, shown: bool) -> Iterator[type[tqdm]]:
    """A class for the hub's progress bars. At most those that count bytes show, and they leave nothing behind."""
    with ExitStack() as opened:

        class Bar(tqdm):
            def __init__(self, *arguments: Any, **options: Any) -> None:
                if not (shown and options.get("unit") == "B"):
                    options["disable"] = True
                super().__init__(*arguments, **options | {"leave": False})
                opened.callback(self.close)  # the hub leaves some open

        yield Bar


@contextmanager
def _explaining(repo: str, revision: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise JaxLLMError(_explain(repo, revision, error, "Its weights are not in the cache.")) from error


def _explain(repo: str, revision: str | None, error: BaseException, in_cache: object) -> str:
    unanswered = isinstance(error, errors.LocalEntryNotFoundError | errors.DryRunError)
    if unanswered:  # the client raises these for a refusal too, with the answer as their cause
        error = error.__cause__ or error
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.GatedRepoError):
        return f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, then run `hf auth login`."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repo} has no revision {revision!r} on the hub."
    if status == 403:
        return (
            f"The hub refused access to {repo} (403). Check that your token may read it, "
            "with `hf auth whoami`, and that no proxy forbids it."
        )
    if isinstance(error, errors.RepositoryNotFoundError) or status in (401, 404):
        return (
            f"{repo} is not a folder here, and the hub did not find it or refused access. "
            "Check the spelling; for a private or gated model, run `hf auth login`."
        )
    if status:
        return f"Cannot download {repo}: the hub answered with status {status}. Try again later."
    if not unanswered:
        return f"Cannot download {repo}: {error}"
    partly = isinstance(in_cache, str) or hasattr(in_cache, "snapshot_path")
    cache = str(in_cache).split(" Outgoing")[0] if partly else "It is not in the cache."
    return f"{repo} is not a folder here, and the hub cannot be reached. {cache} Check the network and HF_HUB_OFFLINE."
