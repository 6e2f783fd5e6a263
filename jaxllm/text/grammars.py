"""The grammars that a reply or a tool call must follow, in llguidance's dialect of Lark."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from jaxllm.errors import JaxLLMError
from jaxllm.text.argument_grammar import arguments_rule
from jaxllm.text.grammar_rules import Rules, json_rule
from jaxllm.text.harmony import BODY, CHANNEL, CONSTRAIN, END, NEXT, START
from jaxllm.text.reply_form import ReplyForm
from jaxllm.text.reply_formats import ID, NAME, ReplyFormat
from jaxllm.text.tokenizer import Tokenizer

# A model knows its own format, so it may divide fixed text into the tokens that it was trained on.
_ANY_TOKENS = '%llguidance {"no_forcing": true}'


def reply_grammar(form: ReplyForm, json_schema: Any, regex: str | None, tokenizer: Tokenizer) -> str:
    """The whole of a reply that must call a tool, or whose answer must fit the schema or the regex."""
    rules = Rules(tokenizer)
    answer = None if json_schema is None else rules.add(json_rule(json_schema))
    if regex is not None:
        import llguidance

        if (len(regex) - len(regex.rstrip("\\"))) % 2:  # llguidance would drop it
            raise JaxLLMError("The regex ends in a lone backslash.")
        answer = f"/{llguidance.regex_to_lark(regex, '')}/"
    answers = [] if form.must_call or not answer else [answer]
    if form.is_harmony and not form.continues:
        finals = [f"{rules.marker(f'{CHANNEL}final{BODY}')} {answer}" for answer in answers]
        thought = f"{rules.marker(f'{CHANNEL}analysis{BODY}')} {rules.text_without(END)} {rules.marker(NEXT)}"
        start = f"({thought})? ({' | '.join([*finals, *_harmony_calls(rules, form)])})"
    else:
        start = _after_thought(rules, form, answers)
    return _grammar(start, rules, form)


def call_grammar(form: ReplyForm, tokenizer: Tokenizer) -> str:
    """An opened call, in a reply that is otherwise free. In Harmony, that is any header."""
    rules = Rules(tokenizer)
    start = _any_header(rules, form) if form.is_harmony else _any_opened_call(rules, form)
    return _grammar(start, rules, form)


def arguments_grammar(form: ReplyForm, name: str, schema: dict[str, Any], tokenizer: Tokenizer) -> str:
    """One tool's, to find out whether it compiles."""
    rules = Rules(tokenizer)
    whole = rules.add(json_rule(schema))
    return _grammar(f"{whole} | {_arguments(rules, replace(form, tools={name: schema}))[name]}", rules, form)


def _any_opened_call(rules: Rules, form: ReplyForm) -> str:
    calls = _format(form)
    start = f"({rules.marker(calls.opening)})? {_opened_calls(rules, form)}"
    if not calls.may_be_bare:
        return start
    # A JSON answer may begin as a call does. It is one if its "name" is unlike a function's.
    initials = "".join(f"\\x{{{ord(name[0]):x}}}" for name in form.tools)
    other_name = rules.add(f"/[^a-z_{initials}](?s:.*)/", name="TEXT")
    return f"{start} | {rules.spaced(calls.heads[0].partition(NAME)[0])} {other_name}"


def _any_header(rules: Rules, form: ReplyForm) -> str:
    """In its place, the reply may end, or go on to another role's turn."""
    channels = (
        f'{rules.marker(CHANNEL)} ("analysis" | "commentary" | "final") {_content_type(rules)} {rules.marker(BODY)}'
    )
    calls = f"({' | '.join(_harmony_calls(rules, form))}) ({rules.marker(END)})?"
    own = f"({rules.marker(f'{START}assistant')})? ({channels} | {calls})"
    return f'({own} | {rules.marker(START)} ("user" | "system" | "developer"))?'


def _grammar(start: str, rules: Rules, form: ReplyForm) -> str:
    return "\n".join([*[_ANY_TOKENS] * bool(form.tools), f"start: {start}", *rules.lines])


def _after_thought(rules: Rules, form: ReplyForm, answers: Collection[str]) -> str:
    calls = form.calls if form.starts_in_thought or not form.continues else None
    endings, opened = [*answers], ""
    if calls:
        opened = _opened_calls(rules, form)
        opening = f"({rules.marker(calls.opening)}){'?' * calls.may_be_bare}"
        if not form.one_call and calls.separator is None:
            opened = rules.add(f"{opened} ({rules.space} {opening} {opened})*")
        endings.append(f"{opening} {opened}")
    body = rules.add(" | ".join(endings))
    if not form.thought or (form.continues and not form.starts_in_thought):
        return body
    opener, closer = form.thought
    closed = f"/\\n{{1,2}}/? {body}"
    if not calls:
        rest = f"{rules.text_through(closer)} {closed}"
    elif rules.is_special(closer) and rules.is_special(calls.opening):
        rest = f"{rules.text_without(closer)} ({rules.marker(closer)} {closed} | {endings[-1]})"
    else:  # the line break before a head tells a call in the thought from a mention of its marker
        in_thought = calls.opening + "\n" * (calls.heads[0][0] == "\n" and not rules.is_special(calls.opening))
        rest = f"({rules.text_through(closer)} {closed} | {rules.text_through(in_thought, without=[closer])} {opened})"
    return rest if form.starts_in_thought else f"{rules.marker(opener)} {rest} | {body}"


def _opened_calls(rules: Rules, form: ReplyForm) -> str:
    calls, each = _format(form), []
    for name, arguments in _arguments(rules, form).items():
        heads = (f" {rules.marker(name)} ".join(map(rules.spaced, head.split(NAME))) for head in calls.heads)
        each.append(f"({' | '.join(heads)}) {arguments}")
    tails = (" /[A-Za-z0-9]{9}/ ".join(map(rules.spaced, tail.split(ID))).strip() or '""' for tail in calls.tails)
    call = rules.add(f"({' | '.join(each)}) ({' | '.join(tails)})")
    separator = rules.spaced(calls.separator or "")
    if calls.may_be_bare:  # nothing closes these, and a line break may part them too
        others = "" if form.one_call else f"(({separator} | {rules.space}) {call})* {rules.space}"
    else:
        others = "" if form.one_call or calls.separator is None else f"({separator} {call})*"
    return rules.add(f"{rules.spaced(calls.lead)} {call} {others} {rules.marker(calls.closing)}")


def _content_type(rules: Rules) -> str:
    return f'({rules.space} {rules.marker(CONSTRAIN)} "json" | " json" | " code")?'


def _harmony_calls(rules: Rules, form: ReplyForm) -> list[str]:
    """The model puts the recipient after the channel, and the template puts it before."""
    channel = f'{rules.marker(CHANNEL)} ("commentary" | "analysis")'
    content_type = _content_type(rules)
    calls = []
    for name, arguments in _arguments(rules, form).items():
        recipient = rules.marker(f" to=functions.{name}")
        calls.append(f"({channel} {recipient} | {recipient} {channel}) {content_type} {rules.marker(BODY)} {arguments}")
    return calls


def _arguments(rules: Rules, form: ReplyForm) -> dict[str, str]:
    """The rule for each tool. A forced call has no line breaks, of which a weak model could write too many."""
    return {
        name: arguments_rule(
            rules,
            schema,
            _format(form).syntax,
            is_exact=form.must_call or name in form.strict,
            may_indent=not form.must_call,
        )
        for name, schema in form.tools.items()
    }


def _format(form: ReplyForm) -> ReplyFormat:
    assert form.calls
    return form.calls
