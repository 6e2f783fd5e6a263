"""Downloading from the Hugging Face hub, small files first."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from glob import escape
from typing import Any

import huggingface_hub
from etils.epath import Path
from huggingface_hub import errors
from huggingface_hub.utils import tqdm

from jaxllm.errors import JaxLLMError


def download(
    repo: str, revision: str | None, patterns: Iterable[str], ignore: str | None = None, *, shown: bool = False
) -> Path:
    """The cached folder of `repo`, holding the files that match. Without a network, the cache alone serves."""
    try:
        with _byte_bars(shown=shown) as bars:
            folder = huggingface_hub.snapshot_download(
                repo, revision=revision, allow_patterns=list(patterns), ignore_patterns=ignore, tqdm_class=bars
            )
    except Exception as error:  # the client lets its HTTP library's own errors through
        raise JaxLLMError(_explain(repo, revision, error)) from error
    return Path(folder)


def download_weights(repo: str, folder: Path) -> None:
    """Adds the weights to a folder that `download` returned, from the same commit."""
    from checkpoints_convert.safetensors_io import SINGLE_FILE, read_index

    names = set(read_index(folder).values()) or {SINGLE_FILE}
    if not all((folder / name).exists() for name in names):
        print(f"Downloading the weights of {repo}.", file=sys.stderr)
        download(repo, folder.name, map(escape, names), shown=True)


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


def _explain(repo: str, revision: str | None, error: Exception) -> str:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.GatedRepoError):
        return f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, then run `hf auth login`."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repo} has no revision {revision!r} on the hub."
    if isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403, 404):
        return (
            f"{repo} is not a folder here, and the hub did not find it or refused access. "
            "Check the spelling; for a private or gated model, run `hf auth login`."
        )
    if isinstance(error, errors.LocalEntryNotFoundError):
        return (
            f"{repo} is not a folder here, is not in the cache, and the hub cannot be reached. "
            f"Check the network and HF_HUB_OFFLINE. ({error.__cause__ or error})"
        )
    return f"Cannot download {repo}: {error}"
