"""The grammars that a reply or a tool call must follow, in llguidance's dialect of Lark."""

from collections.abc import Collection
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
        has_calls = form.calls and (form.starts_in_thought or not form.continues)
        start = _after_thought(rules, form, answers, _only_calls(rules, form) if has_calls else None)
    return _grammar(start, rules, form)


def call_grammar(form: ReplyForm, tokenizer: Tokenizer) -> str:
    """What follows the opening of a call in a reply that is otherwise free. In Harmony, that is any header."""
    rules = Rules(tokenizer)
    if not form.is_harmony:
        return _grammar(_opened_calls(rules, form), rules, form)
    headers = [rules.marker(f"{CHANNEL}{name}{BODY}") for name in ("analysis", "commentary", "final")]
    # A call may be followed by a stop id, or by the next message.
    calls = f"({' | '.join(_harmony_calls(rules, form))}) ({rules.marker(END)})?"
    return _grammar(f"({rules.marker(f'{START}assistant')})? ({' | '.join([*headers, calls])})", rules, form)


def _grammar(start: str, rules: Rules, form: ReplyForm) -> str:
    return "\n".join([*[_ANY_TOKENS] * bool(form.tools), f"start: {start}", *rules.lines])


def _after_thought(rules: Rules, form: ReplyForm, answers: Collection[str], calls: str | None) -> str:
    body = rules.add(" | ".join([*answers, *filter(None, [calls])]))
    if not form.thought or (form.continues and not form.starts_in_thought):
        return body
    opener, closer = form.thought
    rest = f"{rules.text_through(closer)} /\\n{{1,2}}/? {body}"
    if calls and form.calls and rules.is_special(closer) and rules.is_special(form.calls.opening):
        rest = f"{rules.text_without(closer)} ({rules.marker(closer)} /\\n{{1,2}}/? {body} | {calls})"
    return rest if form.starts_in_thought else f"{rules.marker(opener)} {rest} | {body}"


def _only_calls(rules: Rules, form: ReplyForm) -> str:
    calls = _format(form)
    first = rules.add(f"({rules.marker(calls.opening)}){'?' * calls.may_be_bare} {_opened_calls(rules, form)}")
    return first if form.one_call or calls.separator is not None else rules.add(f"{first} ({rules.space} {first})*")


def _opened_calls(rules: Rules, form: ReplyForm) -> str:
    calls, each = _format(form), []
    for name, arguments in _arguments(rules, form).items():
        heads = (f" {rules.marker(name)} ".join(map(rules.spaced, head.split(NAME))) for head in calls.heads)
        each.append(f"({' | '.join(heads)}) {arguments}")
    tails = (" /[A-Za-z0-9]{9}/ ".join(map(rules.spaced, tail.split(ID))).strip() or '""' for tail in calls.tails)
    call = rules.add(f"({' | '.join(each)}) ({' | '.join(tails)})")
    others = "" if form.one_call or calls.separator is None else f"({rules.spaced(calls.separator)} {call})*"
    return rules.add(f"{rules.spaced(calls.lead)} {call} {others} {rules.marker(calls.closing)}")


def _harmony_calls(rules: Rules, form: ReplyForm) -> list[str]:
    """The model puts the recipient after the channel, and the template puts it before."""
    channel = f'{rules.marker(CHANNEL)} ("commentary" | "analysis")'
    content_type = f'({rules.space} {rules.marker(CONSTRAIN)} "json" | " json" | " code")?'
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
