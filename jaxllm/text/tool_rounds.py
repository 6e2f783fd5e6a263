"""Which result answers which call. Clients list results as they finish, and may leave some out."""

import itertools
from typing import Any, NamedTuple

from jaxllm.errors import JaxLLMError, brief
from jaxllm.text.chats import RESULT_ROLES, Message


class Round(NamedTuple):
    """A message, with the results of each of its calls. All are numbers in the chat."""

    message: int
    results: list[list[int]]


def function_of(call: Any) -> dict[str, Any]:
    if not isinstance(call, dict):
        return {}
    return call["function"] if isinstance(call.get("function"), dict) else call


def with_function(call: Message, **changes: Any) -> Message:
    is_nested = isinstance(call.get("function"), dict)
    return call | ({"function": call["function"] | changes} if is_nested else changes)


def id_of(call: Any) -> Any:
    return call.get("id") if isinstance(call, dict) else None


def in_rounds(messages: list[Message]) -> list[Round]:
    """A result belongs to the latest call with its id, wherever it stands. One without a call is its own round."""
    rounds: list[Round] = []
    by_id: dict[str, list[list[int]]] = {}  # the results of the latest calls that have each id
    for are_results, run in itertools.groupby(range(len(messages)), lambda at: messages[at]["role"] in RESULT_ROLES):
        if not are_results:
            for number in run:
                calls = messages[number].get("tool_calls", [])
                rounds.append(Round(number, [[] for _ in calls]))
                own: dict[str, list[list[int]]] = {}
                for call, results in zip(calls, rounds[-1].results, strict=True):
                    own.setdefault(str(id_of(call) or ""), []).append(results)
                by_id |= own
            continue
        latest, unplaced = rounds[-1] if rounds else Round(0, []), []
        for number in run:
            id_ = messages[number].get("tool_call_id")
            if id_ and (places := by_id.get(str(id_))):
                next((results for results in places if not results), places[-1]).append(number)
            else:
                unplaced.append(number)
        rounds += [Round(number, []) for number in unplaced if not _place_without_id(number, latest, messages)]
    return rounds


def message_order(messages: list[Message]) -> list[int]:
    return [at for own in in_rounds(messages) for at in (own.message, *itertools.chain(*own.results))]


def _place_without_id(number: int, latest: Round, messages: list[Message]) -> bool:
    """Gives the result to the first open call of its name, or else to the first open one."""
    result, calls = messages[number], messages[latest.message].get("tool_calls", []) if latest.results else []
    open_calls = [(call, results) for call, results in zip(calls, latest.results, strict=True) if not results]
    named = [pair for pair in open_calls if function_of(pair[0]).get("name") == result.get("name")]
    candidates = named or open_calls
    if len(candidates) > 1 and result.get("tool_call_id") and all(id_of(call) for call, _ in candidates):
        raise JaxLLMError(
            f"messages[{number}] answers the call {brief(result['tool_call_id'])}, and no call has that id. "
            f"Those of messages[{latest.message}] are {brief(list(map(id_of, calls)))}."
        )
    if candidates:
        candidates[0][1].append(number)
    return bool(candidates)
