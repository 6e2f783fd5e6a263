"""Replies in OpenAI's shapes, whole or as a stream's chunks."""

import codecs
import json
import secrets
import time
from collections import Counter
from collections.abc import Iterable
from typing import Any

from jaxllm.engine.sequence import Scored
from jaxllm.requests.prepare import RequestBuilder
from jaxllm.server.requests import ParsedBody
from jaxllm.server.worker import Progress
from jaxllm.text.reply_parser import Delta, joined
from jaxllm.text.tokenizer import Tokenizer

Json = dict[str, Any]
_LOWEST = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def tokens_reply(parsed: ParsedBody, builder: RequestBuilder) -> Json:
    """In vLLM's shapes: the text of /detokenize, or else the ids of /tokenize."""
    if (text := parsed.texts[0]) is not None:
        return {"prompt": text}
    ids, tokenizer = parsed.prompts[0].ids, builder.need_tokenizer()
    spelled = [_spelled(tokenizer, id_) for id_ in ids] if parsed.return_token_strs else None
    return {"count": len(ids), "max_model_len": builder.max_length, "tokens": ids, "token_strs": spelled}


class Reply:
    def __init__(self, parsed: ParsedBody, stop_ids: frozenset[int], builder: RequestBuilder, model: str) -> None:
        assert builder.tokenizer
        self._parsed, self._tokenizer, self._chat = parsed, builder.tokenizer, parsed.is_chat
        self._stop_ids = stop_ids
        kind = "chat.completion" + ".chunk" * parsed.stream if self._chat else "text_completion"
        prefix = "chatcmpl" if self._chat else "cmpl"
        self._head = {
            "id": f"{prefix}-{secrets.token_hex(12)}",
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }
        self._counted = parsed.include_usage
        self._offsets: dict[int, _Offsets] = {}  # of the choices that have begun
        self._prompts = [prompt for prompt in parsed.prompts for _ in range(parsed.n)]  # of each choice
        self._cached: dict[int, int] = {}
        self._reasoning: dict[int, int] = {}
        self._calls = Counter[int]()  # that each choice has made
        self._generated = 0

    @property
    def usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = range(0, len(self._prompts), self._parsed.n)
        prompt = sum(len(each.ids) for each in self._parsed.prompts)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._generated,
            "total_tokens": prompt + self._generated,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached.get(choice, 0) for choice in firsts)},
            "completion_tokens_details": {"reasoning_tokens": sum(self._reasoning.values())},
        }

    def whole_choice(self, news: list[Progress]) -> Json:
        """From all the news of one choice."""
        return self._choice(_joined(news))

    def without_choices(self) -> Json:
        """The rest of a whole reply, once every choice has been made."""
        return self._head | {"usage": self.usage} | self._prompt_ids(self._chat)

    def chunks(self, progress: Progress) -> list[Json]:
        """A chat's choice opens with only its role, since the official client counts a first chunk's scores twice."""
        opens = self._chat and progress.choice not in self._offsets
        parts = [progress._replace(delta=Delta(), tokens=[], reasoning_tokens=0, finish_reason=None)] * opens + [
            progress
        ]
        chunks = []
        for part in parts:
            prompt_ids = self._prompt_ids(self._chat and part.choice not in self._offsets)
            chunk = self._head | {"choices": [self._choice(part)]} | prompt_ids
            if self._counted or self._parsed.continuous_usage:
                chunk["usage"] = self.usage if self._parsed.continuous_usage else None
            chunks.append(chunk)
        return chunks

    def last_chunks(self) -> list[Json]:
        return [self._head | {"choices": [], "usage": self.usage}] if self._counted else []

    def _choice(self, progress: Progress) -> Json:
        index = progress.choice
        first, scored = index not in self._offsets, self._parsed.options.logprobs is not None
        self._offsets.setdefault(index, _Offsets())
        self._cached[index] = progress.cached_tokens
        self._generated += len(progress.tokens)
        self._reasoning[index] = progress.reasoning_tokens
        choice: Json = {"index": index, "finish_reason": progress.finish_reason}
        if self._parsed.return_token_ids:
            choice["token_ids"] = [token.id for token in progress.tokens]
            choice |= self._prompt_ids(first and not self._chat, index)
        if self._chat:
            message = ({"role": "assistant"} if first else {}) | self._message(progress)
            logprobs = self._chat_logprobs(progress.tokens) if scored else None
            return choice | {"delta" if self._parsed.stream else "message": message, "logprobs": logprobs}
        echo = first and self._parsed.echo
        logprobs = self._text_logprobs(progress, first=first, echo=echo) if scored else None
        return choice | {"text": (self._prompt_text(index) if echo else "") + progress.delta.text, "logprobs": logprobs}

    def _prompt_ids(self, is_due: bool, choice: int = 0) -> Json:
        """vLLM gives a chat's once, beside its choices, and a completion's in each choice."""
        return {"prompt_token_ids": self._prompts[choice].ids} if is_due and self._parsed.return_token_ids else {}

    def _message(self, progress: Progress) -> Json:
        delta, calls = progress.delta, []
        for call in delta.tool_calls:
            arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
            place = {"index": self._calls[progress.choice]} if self._parsed.stream else {}
            calls.append(place | call | {"function": call["function"] | {"arguments": arguments}})
            self._calls[progress.choice] += 1
        # A reply of calls alone has no content, and a stream cannot know that beforehand.
        may_lack_text = calls or (self._parsed.stream and self._prompts[progress.choice].form.tools)
        content = None if may_lack_text and not delta.text else delta.text
        optional = {"reasoning_content": delta.reasoning, "tool_calls": calls}
        return {"content": content} | {key: value for key, value in optional.items() if value}

    def _prompt_text(self, index: int) -> str:
        known = (id_ for id_ in self._prompts[index].ids if id_ < self._tokenizer.vocab_size)
        return self._parsed.texts[index // self._parsed.n] or self._tokenizer.decode(known)

    def _text_logprobs(self, progress: Progress, *, first: bool, echo: bool) -> Json:
        """A stop id has an entry too, since scorers count on one for each generated token."""
        offsets, prompt, starts = self._offsets[progress.choice], self._prompts[progress.choice].ids, []
        if first:
            text = self._prompt_text(progress.choice)
            if echo:  # counted back from the end, since an added BOS is not in the text
                starts = offsets.of(map(self._tokenizer.token_bytes, prompt))
                starts = [max(start + len(text) - offsets.reached, 0) for start in starts]
            offsets = self._offsets[progress.choice] = _Offsets(len(text))
        scored, unscored = [*progress.prompt_scores, *progress.tokens], [None] * echo
        # The likeliest go last, so that they win where two ids are spelled alike.
        tops = ([(x.id, x.logprob)] * (x.id not in x.top) + [*x.top.items()][::-1] for x in scored)
        return {
            "tokens": [_spelled(self._tokenizer, id_) for id_ in (*prompt[:echo], *(x.id for x in scored))],
            "token_logprobs": unscored + [max(x.logprob, _LOWEST) for x in scored],
            "top_logprobs": unscored
            + [{_spelled(self._tokenizer, id_): max(value, _LOWEST) for id_, value in top} for top in tops],
            "text_offset": starts + offsets.of(self._tokenizer.token_bytes(x.id) for x in progress.tokens),
        }

    def _chat_logprobs(self, tokens: list[Scored]) -> Json:
        def entry(id_: int, logprob: float) -> Json:
            return {
                "token": _spelled(self._tokenizer, id_),
                "logprob": max(logprob, _LOWEST),
                "bytes": [*self._tokenizer.token_bytes(id_)],
            }

        shown = (token for token in tokens if token.id not in self._stop_ids)
        content = [entry(x.id, x.logprob) | {"top_logprobs": [entry(*other) for other in x.top.items()]} for x in shown]
        return {"content": content, "refusal": None}


def _spelled(tokenizer: Tokenizer, id_: int) -> str:
    try:
        return (data := tokenizer.token_bytes(id_)).decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class _Offsets:
    """Where in a text each token begins, in characters."""

    def __init__(self, reached: int = 0) -> None:
        self.reached, self._decoder = reached, codecs.getincrementaldecoder("utf-8")("replace")

    def of(self, tokens: Iterable[bytes]) -> list[int]:
        starts = []
        for token in tokens:
            starts.append(self.reached)
            self.reached += len(self._decoder.decode(token))
        return starts


def _joined(news: list[Progress]) -> Progress:
    delta, tokens = joined(part.delta for part in news), [token for part in news for token in part.tokens]
    return news[-1]._replace(delta=delta, tokens=tokens, prompt_scores=news[0].prompt_scores)
