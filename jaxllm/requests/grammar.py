"""Which tokens a grammar allows next. llguidance does the work, on the host."""

import copy
import hashlib
import json
import re
import signal
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import UInt8

from jaxllm import helper_process
from jaxllm.errors import JaxLLMError, blaming
from jaxllm.requests.options import SamplingOptions
from jaxllm.text import grammar_program
from jaxllm.text.grammar_rules import json_rule
from jaxllm.text.grammars import arguments_grammar, call_grammar, reply_grammar
from jaxllm.text.reply_form import ReplyForm
from jaxllm.text.schemas import check_counts, enforceable, loosened, subschemas, unwrapped
from jaxllm.text.tokenizer import Tokenizer

MAX_SCHEMAS_LENGTH = 2**20  # characters, in all those of a request
COMPILE_SECONDS = 2  # of CPU time
COMPILE_BYTES = 2**27
CACHE_BYTES = 2**27
_LEAST_BYTES = 2**21  # that a grammar counts for, since the trial does not see what a large vocabulary adds
# A state of the lexer takes up to about 1 kB. A string with a "maxLength" needs some 20 for each of its tokens.
_STATES_OF_A_PROMPT, _FEWEST_STATES, _MOST_STATES = 1_000_000, 50_000, 250_000
_ONE_OF_FUEL = 100_000  # steps
_ANY_OBJECT = {"type": "object"}
# llguidance names most keywords that it cannot enforce. These words of its messages point to the others.
_KEYWORDS = [("regex parse", "pattern"), ("lookarounds", "pattern"), ("Resource", "$ref"), ("Pointer", "$ref")]
_KEYWORDS += [("regex", bound) for bound in ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")]


class DeadEnd(JaxLLMError):
    """A reply cannot go on under its constraint. That is the request's fault, and not the engine's."""


class _Wish(NamedTuple):
    schemas: list[Any]  # the best first
    grammar: Callable[[Any], str]  # of one of them


class Constraint:
    """A place in a grammar. `mask` has a bit for each id that can go on from it, the lowest first."""

    def __init__(self, matcher: Any, spelling: "_Spelling") -> None:
        self._matcher = matcher
        self._spelling = spelling
        self._vocab_size = spelling.eos_token_id
        self._is_shared = False  # a fork copies the matcher only when it has to move it
        self.mask = self._next_mask()
        self.may_end: bool = matcher.is_accepting()

    @property
    def is_complete(self) -> bool:
        return self.may_end and not self.mask.any()

    def fork(self) -> "Constraint":
        self._is_shared = True
        return copy.copy(self)

    def after(self, text: str) -> "Constraint | None":
        """The place that the text leads to, if the grammar allows it."""
        if not text:
            return self.fork()
        matcher, ids = self._matcher.deep_copy(), self._spelling.with_special_tokens(text)
        return Constraint(matcher, self._spelling) if matcher.try_consume_tokens(ids) == len(ids) else None

    def advance(self, token: int) -> None:
        if not self.mask[token // 8] >> token % 8 & 1:
            raise DeadEnd("The constraint cannot be met: the checkpoint suppresses every token that it allows.")
        if self._is_shared:
            self._matcher, self._is_shared = self._matcher.deep_copy(), False
        self._matcher.consume_token(token)
        self.mask, self.may_end = self._next_mask(), self._matcher.is_accepting()

    def _next_mask(self) -> UInt8[np.ndarray, " bytes"]:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8).copy()
        if self._matcher.is_error():
            raise DeadEnd(f"The constraint cannot be met: {_reason(self._matcher.get_error())}.")
        mask[self._vocab_size // 8] &= 2 ** (self._vocab_size % 8) - 1  # drops llguidance's own end token
        return mask


class Constraints:
    """Compiles the grammars for one tokenizer, and keeps the latest."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._cache = OrderedDict[bytes, tuple[Constraint, int]]()  # each with its bytes, the least recent first
        self._lock = threading.Lock()

    def start(self, form: ReplyForm, options: SamplingOptions, cache_scope: int = 0) -> Constraint:
        """The grammar of the whole reply if it is constrained from its start, and otherwise that of an opened call.

        Each scope compiles its own, or a quick answer would tell one client of another's schema.
        """
        # Each reply builds tables of its own as it goes, so many replies get smaller ones.
        states = min(max(_STATES_OF_A_PROMPT // options.rows, _FEWEST_STATES), _MOST_STATES)
        given = json.dumps([vars(form) | {"begun": ""}, options.json_schema, options.regex, states, cache_scope])
        if len(given) > MAX_SCHEMAS_LENGTH:
            raise JaxLLMError(f"The schemas to enforce are over the limit of {MAX_SCHEMAS_LENGTH:,} characters.")
        key = hashlib.sha256(given.encode()).digest()
        entry = self._cache.get(key) or self._compile_for(form, options, states)
        with self._lock:
            self._cache[key] = entry
            self._cache.move_to_end(key)
            while sum(size for _, size in self._cache.values()) > CACHE_BYTES:
                self._cache.popitem(last=False)
        begun = form.begun if options.is_constrained else ""
        return entry[0].after(begun) or entry[0].fork()

    def _compile_for(self, form: ReplyForm, options: SamplingOptions, states: int) -> tuple[Constraint, int]:
        try:
            return self._compile(_grammar(form, options, self._tokenizer), states)
        except JaxLLMError:
            bare = {name: own if name in form.strict else _ANY_OBJECT for name, own in form.tools.items()}
            if bare == form.tools:
                raise
        return self._compile(_grammar(replace(form, tools=bare), options, self._tokenizer), states)

    def _compile(self, grammar: str, states: int) -> tuple[Constraint, int]:
        """Gives its size too. A helper process compiles it first, since nothing could stop that here."""
        import llguidance

        size = _trial([grammar], starts=True)["bytes"]
        limits = llguidance.LLParserLimits(max_lexer_states=states, verbose_errors=False)
        matcher = llguidance.LLMatcher(self._spelling.vocabulary, grammar, log_level=0, limits=limits)
        if matcher.is_error():
            raise JaxLLMError(f"The regex or schema cannot be enforced: {_reason(matcher.get_error())}.")
        constraint = Constraint(matcher, self._spelling)
        if constraint.is_complete:
            raise JaxLLMError("The regex allows no text.")
        return constraint, max(size, _LEAST_BYTES)

    @cached_property
    def _spelling(self) -> "_Spelling":
        import llguidance

        spelling = _Spelling(self._tokenizer)
        spelling.vocabulary = llguidance.LLTokenizer(llguidance.TokenizerWrapper(spelling))
        return spelling


class _Spelling:
    """A tokenizer as llguidance takes one. Its end token is a new id, since each request has its own stop ids."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.vocabulary: Any = None
        self.bos_token_id, self.eos_token_id = None, tokenizer.vocab_size
        self.tokens = [*map(tokenizer.token_bytes, range(tokenizer.vocab_size)), b"<end>"]
        self.special_token_ids = [*sorted(tokenizer.special_ids), self.eos_token_id]

    def __call__(self, text: bytes) -> list[int]:
        """The usual ids of text that a grammar forces. They must spell just that, with no special token."""
        for lead in ("", "\n"):  # some tokenizers put a space before a text
            ids = self._tokenizer.codec.encode(lead + text.decode())
            excess = sum(len(self.tokens[id_]) for id_ in ids) - len(text)
            while excess > 0:
                excess -= len(self.tokens[ids.pop(0)])
            if b"".join(self.tokens[id_] for id_ in ids) == text and self._tokenizer.special_ids.isdisjoint(ids):
                return ids
        return self.vocabulary.greedy_tokenize(text.decode()) if self.vocabulary else []

    def with_special_tokens(self, text: str) -> list[int]:
        parts = self._tokenizer.guard.parts(text)
        return [id_ for x in parts for id_ in ([x] if isinstance(x, int) else self.vocabulary.greedy_tokenize(x))]


def _grammar(form: ReplyForm, options: SamplingOptions, tokenizer: Tokenizer) -> str:
    fuel = iter(range(_ONE_OF_FUEL))
    wishes = {}
    for name, schema in form.tools.items():
        # Only a strict tool must be enforced whole. Any other gets the first of these that can be.
        whole = [schema] if form.must_call or name in form.strict else []
        lesser = [] if name in form.strict else [loosened(schema), _ANY_OBJECT]
        grammar = partial(arguments_grammar, form, name, tokenizer=tokenizer)
        wishes[f"The schema of the tool {name}"] = _Wish(whole + lesser, grammar)
    if options.json_schema is not None:
        wishes["The JSON schema"] = _Wish([unwrapped(options.json_schema)], lambda x: f"start: {json_rule(x)}")
    schemas = _enforceable(wishes, fuel)
    form = replace(form, tools=dict(zip(form.tools, schemas.values(), strict=False)))
    if not (form.must_call or options.is_constrained):
        return call_grammar(form, tokenizer)
    with blaming("The constraint cannot be met"):
        check_counts(options.regex or "")
    return reply_grammar(form, schemas.get("The JSON schema"), options.regex, tokenizer)


def _enforceable(wishes: dict[str, _Wish], fuel: Iterator[int]) -> dict[str, Any]:
    """The first schema of each wish that llguidance can enforce. If none can be, the refusal has the wish's key."""
    schemas: dict[str, Any] = dict.fromkeys(wishes)
    while untried := [whose for whose, schema in schemas.items() if schema is None]:
        tried, grammars = {}, []
        for whose in untried:
            left, grammar = wishes[whose]
            schema = left.pop(0)
            with suppress(JaxLLMError) if left else blaming(f"{whose} cannot be enforced"):
                schema = enforceable(schema, fuel)
                grammars.append(_own_grammar(grammar, schema))
                tried[whose] = schema
        for whose, faults in zip(tried, _trial(grammars, starts=False)["faults"] if tried else (), strict=True):
            if not faults:
                schemas[whose] = tried[whose]
            elif not wishes[whose].schemas:
                raise JaxLLMError(f"{whose} cannot be enforced: {_with_keyword(_reason(faults[0]), tried[whose])}.")
    return schemas


def _own_grammar(grammar: Callable[[Any], str], schema: Any) -> str:
    """It is built before llguidance has checked the types of the schema's keywords."""
    try:
        return grammar(schema)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise JaxLLMError("a keyword has a value of the wrong type.") from None


def _trial(grammars: list[str], *, starts: bool) -> dict[str, Any]:
    grammars = [re.sub(r"<\[\d+\]>", f"<[{grammar_program.END_ID}]>", grammar) for grammar in grammars]
    job = {"seconds": COMPILE_SECONDS, "memory": COMPILE_BYTES, "grammars": grammars, "starts": starts}
    answer = helper_process.ask(grammar_program.__file__, json.dumps(job))
    if answer.get("status", 0) > 0:
        raise JaxLLMError(f"The process that compiles grammars ended with status {answer['status']}.")
    if "status" in answer:  # a signal ended it
        limit = f"{COMPILE_SECONDS} s" if answer["status"] == -signal.SIGPROF else f"{COMPILE_BYTES >> 20} MiB"
        raise JaxLLMError(f"The regex or schema cannot be enforced: it is too complex to compile within {limit}.")
    return answer


def _with_keyword(reason: str, schema: Any) -> str:
    used = {keyword for part in subschemas(schema) for keyword in part}
    keyword = next((keyword for words, keyword in _KEYWORDS if words in reason and keyword in used), None)
    return f'in "{keyword}", {reason}' if keyword else reason


def _reason(message: str) -> str:
    """One line, without the place in a grammar that the user never wrote, or advice on settings that they lack."""
    if any(words in message for words in ("fuel", "TooComplex", "too many expressions", "too many states")):
        return "it is too complex"
    message = re.split(r"\n *\d+ \| |\s*<non-verbose/>|\. Enable '", message)[0]
    if "regex parse error" in message:  # which quotes the whole regex first
        message = "regex parse error: " + message.rpartition("\nerror: ")[2]
    message = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", message)
    return " ".join(message.replace("NoExtensionBias", "no text can go on from here").split())[:500]
