"""Taking the images and videos out of chat messages."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxllm.errors import JaxLLMError, brief
from jaxllm.media.sources import is_data_url

KINDS = ("image", "video")
_HINTS = ("detail", "cache_control", "prompt_cache_breakpoint", "uuid", "format", "mime_type")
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
    contents = [_without_idle_keys(message.get("content")) for message in messages]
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


def in_order(media: Media, messages: Sequence[Mapping[str, Any]], order: Sequence[int]) -> Media:
    """The sources that `split_messages` gave, for the messages in another order."""
    places = {number: place for place, number in enumerate(order)}
    parts = [(at, x) for at, each in enumerate(messages) if isinstance(each["content"], list) for x in each["content"]]
    moved = {}
    for kind, sources in media.items():
        own = [places[at] for at, part in parts if picture_kind(part) == kind]
        moved[kind] = [sources[at] for at in sorted(range(len(own)), key=own.__getitem__)]
    return moved


def _without_idle_keys(content: Any) -> Any:
    """A table gives each part the keys of all the others, and clients add hints about cost and caching."""
    if not isinstance(content, list):
        return content
    return [
        {key: value for key, value in x.items() if value is not None and key not in _HINTS} if picture_kind(x) else x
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
        if unknown := [key for key in source if key not in ("url", *_HINTS)]:
            raise JaxLLMError(f'{keys[0]} takes a "url", and no {brief(unknown[0])}.')
        source = source.get("url")
    if data_only and not is_data_url(source):
        raise JaxLLMError(f"The {kind} must be a data URL, like data:image/png;base64,... No URL or path is opened.")
    return source
