"""Which tokens a grammar allows next. llguidance does the work, on the host."""

import copy
import json
import re
from functools import cached_property, lru_cache
from types import ModuleType
from typing import Any

import numpy as np
from jaxtyping import UInt8

from jaxllm.errors import JaxLLMError, blaming, optional_import
from jaxllm.inference.options import SamplingOptions
from jaxllm.text.grammar_rules import json_rule
from jaxllm.text.grammars import EXTRA, reply_grammar
from jaxllm.text.reply_form import ReplyForm
from jaxllm.text.schemas import check_schema, subschemas
from jaxllm.text.tokenizer import Tokenizer

_KEPT_GRAMMARS = 64
# llguidance names most keywords that it cannot enforce. These words of its messages point to the others.
_KEYWORDS = [("regex parse", "pattern"), ("lookarounds", "pattern"), ("Resource", "$ref"), ("Pointer", "$ref")]
_KEYWORDS += [("regex", bound) for bound in ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")]


class DeadEnd(JaxLLMError):
    """A reply cannot go on under its constraint. That is the request's fault, and not the engine's."""


class Constraint:
    """A place in a grammar. `mask` has a bit for each id that can go on from it, the lowest first."""

    def __init__(self, matcher: Any, vocab_size: int) -> None:
        self._matcher, self._vocab_size = matcher, vocab_size
        self._is_shared = False  # a fork copies the matcher only when it has to move it
        self.mask = self._next_mask()
        self.may_end: bool = matcher.is_accepting()

    @property
    def is_complete(self) -> bool:
        return self.may_end and not self.mask.any()

    def fork(self) -> "Constraint":
        self._is_shared = True
        return copy.copy(self)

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
        self._compiled = lru_cache(_KEPT_GRAMMARS)(self._compile)
        self._check_schema = lru_cache(_KEPT_GRAMMARS)(_check_schema)

    def start(self, form: ReplyForm, options: SamplingOptions) -> Constraint:
        _llguidance()  # first, so that its absence is not blamed on a schema
        schemas = {f"The schema of the tool {name}": schema for name, schema in form.tools.items()}
        for whose, schema in (schemas | {"The JSON schema": options.json_schema}).items():
            if schema is not None:
                with blaming(f"{whose} cannot be enforced"):
                    self._check_schema(json.dumps(schema))
        return self._compiled(reply_grammar(form, options.json_schema, options.regex, self._tokenizer)).fork()

    def _compile(self, grammar: str) -> Constraint:
        limits = _llguidance().LLParserLimits(verbose_errors=False)
        matcher = _llguidance().LLMatcher(self._vocabulary, grammar, log_level=0, limits=limits)
        if matcher.is_error():
            raise JaxLLMError(f"The regex or schema cannot be enforced: {_reason(matcher.get_error())}.")
        constraint = Constraint(matcher, self._tokenizer.vocab_size)
        if constraint.is_complete:
            raise JaxLLMError("The regex allows no text.")
        return constraint

    @cached_property
    def _vocabulary(self) -> Any:
        spelling = _Spelling(self._tokenizer)
        spelling.vocabulary = _llguidance().LLTokenizer(_llguidance().TokenizerWrapper(spelling))
        return spelling.vocabulary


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


def _llguidance() -> ModuleType:
    return optional_import("llguidance", EXTRA)


def _check_schema(text: str) -> None:
    schema = json.loads(text)
    check_schema(schema)
    _, faults = _llguidance().LLMatcher.validate_grammar_with_warnings(f"start: {json_rule(schema)}")
    if faults:
        used = {keyword for part in subschemas(schema) for keyword in part}
        reason = _reason(faults[0])
        keywords = (keyword for words, keyword in _KEYWORDS if words in reason and keyword in used)
        keyword = next(keywords, None)
        raise JaxLLMError(f'in "{keyword}", {reason}.' if keyword else f"{reason}.")


def _reason(message: str) -> str:
    """One line, without the place in a grammar that the user never wrote, or advice on settings that they lack."""
    if any(words in message for words in ("fuel", "TooComplex", "too many expressions")):
        return "it is too complex"
    message = re.split(r"\n *\d+ \| |\s*<non-verbose/>|\. Enable '", message)[0]
    if "regex parse error" in message:  # which quotes the whole regex first
        message = "regex parse error: " + message.rpartition("\nerror: ")[2]
    message = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", message)
    return " ".join(message.replace("NoExtensionBias", "no text can go on from here").split())[:500]
