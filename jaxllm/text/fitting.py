"""Fitting any history to a chat template. Messages are joined, split or moved only where the template needs it."""

import hashlib
import itertools
import re
from collections.abc import Container, Iterator, Mapping
from typing import Any

from jaxllm.text.calls import spaced_pattern
from jaxllm.text.chats import ANSWER_ROLES, RESULT_ROLES, SYSTEM_ROLES, THOUGHT_KEYS, Message, is_json_result
from jaxllm.text.guard import secret_word
from jaxllm.text.harmony import BODY, NEXT, START
from jaxllm.text.reply_formats import FORMATS, HARMONY, NAME, ReplyFormat
from jaxllm.text.template_layout import Layout
from jaxllm.text.template_traits import Traits, as_json
from jaxllm.text.tool_rounds import Round, function_of, id_of, in_rounds, with_function

NO_RESULT = "No result."
NO_THOUGHT = "no thought"  # among the variables, it closes a thought that the prompt opens. No template can name it.
_TOOLS = (
    "You can call these tools:\n\n{tools}\n\n"
    "Write a call as follows, with the tool's name for NAME and a JSON object for ARGUMENTS:\n{call}"
)
_ROLES = {"system": SYSTEM_ROLES, "user": ("user",), "assistant": ANSWER_ROLES, "tool": RESULT_ROLES}
_SHORT_ID = re.compile("[A-Za-z0-9]{9}")
_LONGEST_HEAD = 200  # characters before a call's name
_LONG_ENOUGH = 12  # characters, to be no coincidence


def render_fitted(layout: Layout, given: list[Message], variables: Mapping[str, Any], *, prompt: bool) -> str:
    """The messages must be in the template's spellings."""
    traits = layout.traits
    messages = [message for _, message in _with_results_placed(layout, given, prompt=prompt)]
    if variables.get("tools") and not traits.shows_tools and (calls := _json_format(traits)):
        messages = _with_tools_described(messages, variables["tools"], calls)
    messages = _with_system_placed(layout, messages)
    messages = _with_turns_alternating(layout, messages, prompt=prompt)
    messages = _with_system_kept(layout, messages)
    if variables.get("tools") and layout.repeats_tools:
        messages = [x | {"number": at} if x["role"] == "user" else x for at, x in enumerate(messages)]
    if any("tool_calls" in x for x in messages) and not traits.writes_calls and (calls := _json_format(traits)):
        messages = [_with_calls_as_text(message, calls) for message in messages]
    if any(map(_has_text_and_calls, messages)) and traits.call_format and _lacks_text_beside_calls(layout):
        text = _render_text_before_calls(traits, messages, variables, prompt=prompt)
    else:
        text = traits.render(messages, variables, prompt=prompt)
    if prompt and variables.get(NO_THOUGHT) and (thought := traits.thought) and text.rstrip().endswith(thought[0]):
        return text + thought[1]
    return text


def in_answers(layout: Layout, messages: list[Message], trained: Container[int]) -> list[tuple[int, Message]]:
    """A finished chat in which each answer is one turn of the model's. Each message has the number of its source."""
    turns: list[tuple[int, Message]] = []
    for source, message in _with_results_placed(layout, messages, prompt=False):
        if turns and source in trained and turns[-1][0] in trained and _are_one_turn(layout, turns[-1][1], message):
            turns[-1] = turns[-1][0], _joined([turns[-1][1], message])
        else:
            turns.append((source, message))
    return turns


def _with_results_placed(layout: Layout, messages: list[Message], *, prompt: bool) -> Iterator[tuple[int, Message]]:
    """Each call is followed by its result, under its name. Each message comes with the number of its source."""
    messages = [_with_known_role(layout, message) for message in messages]
    rounds, counter = in_rounds(messages), itertools.count()
    for own, following in itertools.zip_longest(rounds, rounds[1:]):
        message = messages[own.message]
        if message["role"] in RESULT_ROLES:
            yield own.message, _lone_result(layout, own, messages)
        elif own.results and all(isinstance(call, dict) for call in message["tool_calls"]):
            next_role = _role(messages[following.message]) if following else "user" if prompt else None
            yield from _round(layout, own, _with_ids(layout, message["tool_calls"], counter), next_role, messages)
        else:
            yield from ((at, messages[at]) for at in (own.message, *itertools.chain(*own.results)))


def _round(
    layout: Layout, own: Round, calls: list[Message], next_role: str | None, messages: list[Message]
) -> Iterator[tuple[int, Message]]:
    """`next_role` is None if the chat is finished after this."""
    message = messages[own.message]
    # Results go by position, so none may be missing before the last.
    needed = max((at + 1 for at, results in enumerate(own.results) if results), default=0)
    is_split = len(calls) > 1 and (next_role in _ROLES or needed > 0) and layout.lacks("user calls result result")
    unanswered = "user call assistant" if next_role == "assistant" else "user call user"
    # A role of the template's own, such as "observation", may well hold the results.
    if needed < len(calls) and next_role in _ROLES and (is_split or layout.lacks(unanswered)):
        needed = len(calls)
    results = [_result_of(*pair, own.message, messages) for pair in zip(calls[:needed], own.results, strict=False)]
    if not is_split:
        yield own.message, message | {"tool_calls": calls}
        yield from results
        return
    silent = {key: value for key, value in message.items() if key not in THOUGHT_KEYS}
    silent["content"] = layout.traits.no_text_beside_calls
    for at, result in enumerate(results):
        yield own.message, (silent if at else message) | {"tool_calls": [calls[at]]}
        yield result
    if left := calls[needed:]:
        yield own.message, silent | {"tool_calls": left}


def _with_known_role(layout: Layout, message: Message) -> Message:
    if message.get("tool_call_id") and _role(message) not in _ROLES:
        return message | {"role": "tool"}
    trial = {"developer": "developer user", "model": "user model user"}.get(message["role"])
    return message | {"role": _role(message)} if trial and layout.lacks(trial) else message


def _lone_result(layout: Layout, own: Round, messages: list[Message]) -> Message:
    """It follows no call of its own. Where the model could take it for another's, it says whose it is."""
    result = messages[own.message]
    source, has_siblings = result.get("name") or "A tool", False
    if own.late_call:
        asking, place = own.late_call
        function, has_siblings = (
            function_of(messages[asking]["tool_calls"][place]),
            len(messages[asking]["tool_calls"]) > 1,
        )
        source = f"Call {place + 1}, to {function.get('name')}," if has_siblings else function.get("name")
    if has_siblings or layout.lacks("user call result call result orphan", "user orphan"):
        return {"role": "user", "content": _joined_content(f"{source} returned this:", _readable(result), "\n")}
    return result


def is_fixed_text(message: Message, template_text: str) -> bool:
    """Some templates write a fixed text for any system message, which may be just what this one says."""
    content = str(message["content"]).strip()
    return message["role"] == "system" and len(content) >= _LONG_ENOUGH and content in template_text


def _with_ids(layout: Layout, calls: list[Message], counter: Iterator[int]) -> list[Message]:
    """An id only pairs a call with its result, so one that the template cannot use is replaced."""
    ids = [str(id_of(call) or "") for call in calls]
    are_distinct = len(set(ids)) == len(ids)
    fitted = []
    for call, id_ in zip(calls, ids, strict=True):
        number = next(counter)
        if not id_:
            is_usable = not layout.lacks("user calls result result" if len(ids) > 1 else "user call result", ids=None)
        elif not are_distinct:
            is_usable = False
        else:
            is_usable = bool(_SHORT_ID.fullmatch(id_)) or not layout.lacks("user call result", ids="call_{:024d}")
        fitted.append(call if is_usable else call | {"id": hashlib.sha256(b"%d" % number).hexdigest()[:9]})
    return fitted


def _result_of(call: Message, results: list[int], asking: int, messages: list[Message]) -> tuple[int, Message]:
    result = messages[results[0]] if results else {"role": "tool", "content": NO_RESULT}
    if len(results) > 1:
        result = _joined([result | {"content": _readable(messages[at])} for at in results])
    own = {"name": function_of(call)["name"]} | ({"tool_call_id": call["id"]} if id_of(call) else {})
    return results[0] if results else asking, {key: x for key, x in result.items() if key != "tool_call_id"} | own


def _readable(result: Message) -> Any:
    return as_json(result["content"]) if is_json_result(result) else result["content"]


def _json_format(traits: Traits) -> ReplyFormat | None:
    calls = FORMATS[traits.call_format] if traits.call_format else None
    return calls if calls and calls.syntax == "json" else None


def _with_tools_described(messages: list[Message], tools: Any, calls: ReplyFormat) -> list[Message]:
    """DeepSeek's templates write calls, and have no place for the tools."""
    listed = "\n".join(as_json(function_of(tool) or tool) for tool in (tools if isinstance(tools, list) else [tools]))
    described = {"role": "system", "content": _TOOLS.format(tools=listed, call=calls.written("NAME", "ARGUMENTS"))}
    count = _leading_system_count(messages)
    return [_joined([*messages[:count], described]), *messages[count:]]


def _with_calls_as_text(message: Message, calls: ReplyFormat) -> Message:
    if "tool_calls" not in message:
        return message
    functions = filter(None, map(function_of, message["tool_calls"]))
    written = "\n".join(calls.written(str(x["name"]), as_json(x["arguments"])) for x in functions)
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": _joined_content(message["content"], written, "\n")}


def _leading_system_count(messages: list[Message]) -> int:
    return sum(1 for _ in itertools.takewhile(lambda x: x["role"] in SYSTEM_ROLES, messages))


def _with_system_placed(layout: Layout, messages: list[Message]) -> list[Message]:
    """An instruction for which the template has no place becomes the user's, where it stands."""
    count = _leading_system_count(messages)
    leading, rest = messages[:count], messages[count:]
    if any(x["role"] in SYSTEM_ROLES for x in rest) and layout.lacks("user assistant system user", "user system"):
        rest = [x | {"role": "user"} if x["role"] in SYSTEM_ROLES else x for x in rest]
    if count > 1 and layout.lacks("system system user"):
        leading = [_joined(leading)]
    is_lost = leading and layout.lacks("system user" if rest else "system")
    if is_lost and not is_fixed_text(leading[0], layout.traits.plain_turns):
        questions = int(bool(rest) and rest[0]["role"] == "user")
        return [_joined([*leading, *rest[:questions]]) | {"role": "user"}, *rest[questions:]]
    return leading + rest


def _with_system_kept(layout: Layout, messages: list[Message]) -> list[Message]:
    """Mistral's templates put the system's text into the last message, and so lose it unless that is the user's."""
    questions = [at for at, message in enumerate(messages) if message["role"] == "user"]
    if messages[0]["role"] not in SYSTEM_ROLES or not questions or questions[-1] + 1 == len(messages):
        return messages
    if layout.lacks("system user") or not layout.lacks("system user assistant", prompt=False):
        return messages
    last = questions[-1]
    return [*messages[1:last], _joined([messages[0], messages[last]]) | {"role": "user"}, *messages[last + 1 :]]


def _with_turns_alternating(layout: Layout, messages: list[Message], *, prompt: bool) -> list[Message]:
    """Neighbours of one role are joined. Where a turn is missing, it gets an empty one."""
    runs: list[list[Message]] = []
    first = _leading_system_count(messages)
    openings = ["assistant user"] + ["system assistant"] * all(x["role"] != "user" for x in messages)
    for at, message in enumerate(messages):
        before = runs[-1][-1] if runs else {"role": "system"}
        roles = _role(before), _role(message)
        if _are_one_turn(layout, before, message):
            runs[-1].append(message)
            continue
        if at == first and roles[1] == "assistant" and layout.lacks(*openings):
            runs.append([{"role": "user", "content": ""}])
        if roles[0] == "tool" and roles[1] in ("user", "system") and layout.lacks("user call result user"):
            runs.append([{"role": "assistant", "content": ""}])
        runs.append([message])
    if prompt and _role(messages[-1]) == "assistant" and layout.lacks("user assistant"):
        runs.append([{"role": "user", "content": ""}])
    return list(map(_joined, runs))


def _are_one_turn(layout: Layout, first: Message, second: Message) -> bool:
    if _role(first) != _role(second) or "tool_calls" in first:
        return False
    if _role(first) == "assistant":
        return layout.lacks("user assistant assistant user")
    return _role(first) == "user" and layout.lacks("user user")


def _role(message: Message) -> str:
    return next((role for role, names in _ROLES.items() if message["role"] in names), message["role"])


def _joined(messages: list[Message]) -> Message:
    """It has the first one's role, and any calls of the last."""
    whole = dict(messages[0])
    for message in messages[1:]:
        whole["content"] = _joined_content(whole["content"], message["content"], "\n\n")
        for key in message.keys() & THOUGHT_KEYS:
            whole[key] = _joined_content(str(whole.get(key, "")), str(message[key]), "\n\n")
        whole |= {"tool_calls": message["tool_calls"]} if "tool_calls" in message else {}
    return whole


def _joined_content(first: Any, second: Any, gap: str) -> Any:
    """Each is text, or parts with pictures."""
    if not (first and second):
        return first or second
    if not (isinstance(first, list) or isinstance(second, list)):
        return f"{first}{gap}{second}"
    before, after = (x if isinstance(x, list) else [{"type": "text", "text": x}] for x in (first, second))
    if "text" in before[-1] and "text" in after[0]:
        return [*before[:-1], {"type": "text", "text": before[-1]["text"] + gap + after[0]["text"]}, *after[1:]]
    return before + after


def _has_text_and_calls(message: Message) -> bool:
    has_text = isinstance(message["content"], str) and bool(message["content"].strip())
    return has_text and "tool_calls" in message and isinstance(message["tool_calls"][0], dict)


def _lacks_text_beside_calls(layout: Layout) -> bool:
    return layout.lacks("user text+call result", "user call result text+call result assistant user")


def _render_text_before_calls(
    traits: Traits, messages: list[Message], variables: Mapping[str, Any], *, prompt: bool
) -> str:
    """Renders calls without the text beside them, and then puts that where the model wrote it."""
    assert traits.call_format
    calls, word = FORMATS[traits.call_format], secret_word()

    def marked(at: int, message: Message) -> Message:
        first, *others = message["tool_calls"]
        first = with_function(first, name=f"{word}{at}x{function_of(first)['name']}")
        return message | {"content": traits.no_text_beside_calls, "tool_calls": [first, *others]}

    silent = [marked(at, x) if _has_text_and_calls(x) else x for at, x in enumerate(messages)]
    *pieces, end = re.split(rf"{word}(\d+)x", traits.render(silent, variables, prompt=prompt))
    text, placed = [], set[str]()
    for before, at in zip(pieces[::2], pieces[1::2], strict=True):
        # The template has not seen this text, so no marker of a thought may stay open in it.
        said = traits.guard.hidden(messages[int(at)]["content"].strip())
        text.append(before if at in placed else _inserted(said, before, calls))
        placed.add(at)
    return "".join(text) + end


def _inserted(said: str, before: str, calls: ReplyFormat) -> str:
    """`before` ends where the name of the first call begins."""
    if calls is HARMONY:
        earlier, start, header = before.rpartition(f"{START}assistant")
        return f"{earlier}{start}{HARMONY.opening}{BODY}{said}{NEXT}{header}"
    # A template may write no opening, or one only before the chat's first call.
    start = "{" if calls.heads[0].lstrip().startswith("{") else calls.heads[0].partition(NAME)[0].strip()
    earlier, is_found, head = before.rpartition(start)
    if not is_found or len(head) > _LONGEST_HEAD:
        return before
    opening = re.search(rf"{re.escape(calls.opening)}{spaced_pattern(calls.lead)}\s*\Z", earlier[-_LONGEST_HEAD:])
    own = opening[0] if opening else calls.opening + calls.lead
    return earlier.removesuffix(own) + said + own + start + head
