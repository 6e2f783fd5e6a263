"""Downloading from the Hugging Face hub, small files first."""

from collections.abc import Iterable
from glob import escape

import huggingface_hub
from etils.epath import Path
from huggingface_hub import errors

from jaxllm.errors import JaxLLMError


def download(repo: str, revision: str | None, patterns: Iterable[str], ignore: str | None = None) -> Path:
    """The cached folder of `repo`, holding the files that match. Without a network, the cache alone serves."""
    try:
        folder = huggingface_hub.snapshot_download(
            repo, revision=revision, allow_patterns=list(patterns), ignore_patterns=ignore
        )
    except Exception as error:  # the client lets its HTTP library's own errors through
        raise JaxLLMError(_explain(repo, revision, error)) from error
    return Path(folder)


def download_weights(repo: str, folder: Path) -> None:
    """Adds the weights to a folder that `download` returned, from the same commit."""
    from checkpoints_convert.safetensors_io import SINGLE_FILE, read_index

    download(repo, folder.name, map(escape, set(read_index(folder).values()) or {SINGLE_FILE}))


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
