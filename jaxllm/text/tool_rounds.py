"""Which result answers which call. Clients list results as they finish, and may leave some out."""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

from jaxllm.errors import JaxLLMError, brief
from jaxllm.text.chats import ANSWER_ROLES, RESULT_ROLES, Message


class Round(NamedTuple):
    """A message, with the results of each of its calls. All are numbers in the chat."""

    message: int
    results: list[list[int]]
    late_call: tuple[int, int] | None = None  # of a result that came after the next answer: its message and place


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
    """A result joins the latest call with its id, unless the model has answered since. Then it is its own round."""
    rounds: list[Round] = []
    by_id: dict[str, tuple[Round, list[int]]] = {}  # the latest round that has each id, and its places there
    last_answer = -1
    for are_results, run in itertools.groupby(range(len(messages)), lambda at: messages[at]["role"] in RESULT_ROLES):
        if not are_results:
            for number in run:
                calls = messages[number].get("tool_calls", [])
                rounds.append(own := Round(number, [[] for _ in calls]))
                by_id |= {id_: (own, places) for id_, places in _places(map(id_of, calls)).items()}
                last_answer = number if messages[number]["role"] in ANSWER_ROLES and not calls else last_answer
            continue
        latest = rounds[-1] if rounds else Round(0, [])
        unplaced, alone = [], []
        for number in run:
            own, places = by_id.get(str(messages[number].get("tool_call_id") or ""), (latest, []))
            is_stale = own is not latest and all(own.results[at] for at in places) and not all(latest.results)
            if is_stale or len(places) != 1:
                unplaced.append(number)
            elif own.message < last_answer:
                alone.append(Round(number, [], (own.message, places[0])))
            else:
                own.results[places[0]].append(number)
        alone += [Round(number, []) for number in _place_without_ids(unplaced, latest, messages)]
        rounds += sorted(alone, key=lambda each: each.message)
    return rounds


def message_order(messages: list[Message]) -> list[int]:
    return [at for own in in_rounds(messages) for at in (own.message, *itertools.chain(*own.results))]


def _places(keys: Iterable[Any]) -> dict[str, list[int]]:
    places: dict[str, list[int]] = {}
    for at, key in enumerate(keys):
        if key:
            places.setdefault(str(key), []).append(at)
    return places


def _place_without_ids(numbers: list[int], latest: Round, messages: list[Message]) -> list[int]:
    """Gives each result to the first open call of its name, or else to the first open one. Returns those left over."""
    calls = messages[latest.message]["tool_calls"] if latest.results else []
    ids = _places(map(id_of, calls))
    by_name = {name: iter(places) for name, places in _places(function_of(x).get("name") for x in calls).items()}
    by_place = iter(range(len(calls)))
    all_have_ids = all(map(id_of, calls))
    is_ambiguous = sum(not results for results in latest.results) > 1
    left = []
    for number in sorted(numbers, key=lambda at: str(messages[at].get("name")) not in by_name):
        id_, name = messages[number].get("tool_call_id"), messages[number].get("name")
        is_foreign = bool(id_) and str(id_) not in ids and all_have_ids
        if is_foreign and is_ambiguous and not name:
            raise JaxLLMError(
                f"messages[{number}] answers the call {brief(id_)}, and no call has that id. "
                f"Those of messages[{latest.message}] are {brief([*ids])}."
            )
        places = by_name.get(str(name), iter(()) if is_foreign and name else by_place)
        if (place := next((at for at in places if not latest.results[at]), None)) is None:
            left.append(number)
        else:
            latest.results[place].append(number)
    return left
