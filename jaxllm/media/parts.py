"""Taking the images and videos out of chat messages."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxllm.errors import JaxLLMError
from jaxllm.media.sources import is_data_url

KINDS = ("image", "video")
Media = dict[str, list[Any]]  # sources, by kind


def listed_media(images: Any, videos: Any) -> Media:
    """Each may be nothing, one source, or a list of them."""
    given = zip(KINDS, (images, videos), strict=True)
    return {kind: list(x) if isinstance(x, list | tuple) else [] if x is None else [x] for kind, x in given}


def split_messages(messages: Any, given: Media, *, data_only: bool = False) -> tuple[Any, Media]:
    """The messages with bare parts such as {"type": "image"}, which a template takes, and their sources in order.

    A part that is already bare takes the next of `given`. If there is no such part, those open the last message.
    """
    if not isinstance(messages, Sequence) or not messages or not all(isinstance(x, Mapping) for x in messages):
        return messages, given  # for the template's own checks to refuse
    contents = [_without_null_keys(message.get("content")) for message in messages]
    bare = [
        part["type"] for x in contents if isinstance(x, list) for part in x if picture_kind(part) and len(part) == 1
    ]
    if not bare and any(given.values()):
        last = contents[-1] if isinstance(contents[-1], list) else [{"type": "text", "text": contents[-1]}]
        bare = [kind for kind in KINDS for _ in given[kind]]
        contents[-1] = [*({"type": kind} for kind in bare), *last]
    for kind in KINDS:
        if bare.count(kind) != len(given[kind]):
            raise JaxLLMError(f"{bare.count(kind)} {kind} parts have no source, and {len(given[kind])} were given.")
    spare, found = {kind: iter(given[kind]) for kind in KINDS}, listed_media(None, None)

    def emptied(part: Any) -> Any:
        if not (kind := picture_kind(part)):
            return part
        found[kind].append(next(spare[kind]) if len(part) == 1 else _source(part, kind, data_only=data_only))
        return {"type": kind}

    contents = [list(map(emptied, x)) if isinstance(x, list) else x for x in contents]
    return [{**message, "content": content} for message, content in zip(messages, contents, strict=True)], found


def _without_null_keys(content: Any) -> Any:
    """A table gives each part the keys of all the others."""
    if not isinstance(content, list):
        return content
    return [
        {k: v for k, v in x.items() if v is not None} if isinstance(x, Mapping) and picture_kind(x) else x
        for x in content
    ]


def picture_kind(part: Any) -> str | None:
    kind = str(part.get("type")).removesuffix("_url") if isinstance(part, Mapping) else None
    return kind if kind in KINDS else None


def _source(part: Mapping[str, Any], kind: str, *, data_only: bool) -> Any:
    """As OpenAI spells it, or as transformers does."""
    keys = [key for key in part if key != "type"]
    if len(keys) != 1 or keys[0] not in (f"{kind}_url", kind, "url", "path"):
        raise JaxLLMError(f'A part of type {kind} takes just one of "{kind}_url", "{kind}", "url" and "path".')
    if isinstance(source := part[keys[0]], Mapping):
        if source.keys() - {"url", "detail"} or source.get("detail") not in (None, "auto"):
            raise JaxLLMError(f'{keys[0]} takes a "url". "detail" is not supported: image_tokens sets it for all.')
        source = source.get("url")
    if data_only and not is_data_url(source):
        raise JaxLLMError(f"The {kind} must be a data URL, like data:image/png;base64,... No URL or path is opened.")
    return source
