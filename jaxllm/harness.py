"""lm-eval's model `jaxllm`. Import this module to register it, or run lm-eval as `python -m jaxllm.harness`."""

import hashlib
import inspect
import json
import logging
import math
import sys
from collections.abc import Iterator
from typing import Any

import jaxllm
from jaxllm.devices import hosts
from jaxllm.errors import JaxLLMError, optional_import
from jaxllm.progress import progress_bar
from jaxllm.requests.request import Prompt, SharedSeed
from jaxllm.text.chat_prompts import reply_form
from jaxllm.text.chats import read_chat, read_template_kwargs
from jaxllm.text.reply_form import ReplyForm

try:
    optional_import("lm_eval", "eval")
except JaxLLMError as error:
    if __name__ == "__main__":
        sys.exit(f"Error: {error}")
    raise

from lm_eval import utils
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model

__all__ = ["JaxLLM"]

_AT_ONCE = 64  # requests
_LIMIT_NAMES = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")
_LOAD_OPTIONS = tuple(inspect.signature(jaxllm.load).parameters)[1:]


@register_model("jaxllm")
class JaxLLM(TemplateLM):
    def __init__(
        self,
        pretrained: Any,
        batch_size: Any = None,
        device: Any = None,
        chat_template_kwargs: Any = None,
        enable_thinking: bool | None = None,
        **options: Any,
    ) -> None:
        """`pretrained` is a loaded model, or a source with the options of `load`.

        lm-eval passes `batch_size` and `device` to every model. Here `max_batch_size` and `mesh` decide those.
        """
        super().__init__()
        is_loaded = isinstance(pretrained, jaxllm.LanguageModel)
        if is_loaded and options not in ({}, {"max_length": pretrained.max_length}):
            raise JaxLLMError(f"The model is already loaded, so {next(iter(options))} cannot apply.")
        if unknown := [name for name in options if name not in _LOAD_OPTIONS]:
            raise JaxLLMError(f"The model argument {unknown[0]} is not known. These are: {', '.join(_LOAD_OPTIONS)}.")
        self._lm = pretrained if is_loaded else jaxllm.load(pretrained, **options)
        self._tokenizer = self._lm._builder.need_tokenizer()
        is_chosen = bool(options.get("max_length") or self._lm._factory.placement.given.max_length)
        self._may_cut = is_chosen or self._lm.max_length == self._lm.model.spec.context_length
        thinking = {} if enable_thinking is None else {"enable_thinking": enable_thinking}
        self._template_kwargs = read_template_kwargs(chat_template_kwargs) | thinking
        self._is_chat = False  # until lm-eval asks for the template

    @classmethod
    def create_from_arg_obj(cls, arg_dict: dict[str, Any], additional_config: dict[str, Any] | None = None) -> "JaxLLM":
        """lm-eval has flags of its own for some model arguments, and would pass on both."""
        flags = {name: value for name, value in (additional_config or {}).items() if value is not None}
        arguments = flags | arg_dict
        if "max_batch_size" in flags and flags["max_batch_size"] != arguments["max_batch_size"]:
            raise JaxLLMError(
                f"max_batch_size is given twice: as {arguments['max_batch_size']} in --model_args, "
                f"and as {flags['max_batch_size']} by --max_batch_size. Give one of them."
            )
        if "pretrained" not in arguments:
            raise JaxLLMError("The model is not named. Give --model_args pretrained=MODEL.")
        return cls(**arguments)

    @classmethod
    def create_from_arg_string(cls, arg_string: str, additional_config: dict[str, Any] | None = None) -> "JaxLLM":
        return cls.create_from_arg_obj(utils.simple_parse_args_string(arg_string), additional_config)

    @property
    def tokenizer_name(self) -> str:
        """It names lm-eval's cache of rendered prompts."""
        settings = json.dumps([self.chat_template(True), self._template_kwargs, self._tokenizer.named_tokens])
        return "jaxllm-" + hashlib.sha256(settings.encode()).hexdigest()[:16]

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str) and chat_template != "default":
            raise JaxLLMError(f"--apply_chat_template takes no name, such as {chat_template!r}. The default is used.")
        self._is_chat = bool(chat_template)
        return self._tokenizer.template(has_tools=False).source if chat_template else None

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Without a generation prompt, the last message is the task's beginning of an answer."""
        self._is_chat = True
        chat = read_chat(chat_history, chat_template_kwargs=self._template_kwargs)
        texts: list[str] = []

        def keep(text: str) -> list[int]:
            texts.append(self._tokenizer.guard.unmarked(text))
            return []

        self._tokenizer.encode_read_chat(chat, add_generation_prompt, keep, continues=not add_generation_prompt)
        return texts[0]

    @property
    def eot_token_id(self) -> int | None:
        return self._lm._builder.defaults.end_id

    @property
    def prefix_token_id(self) -> int | None:
        return self.eot_token_id if self._tokenizer.bos_id is None else self._tokenizer.bos_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is False:
            return self._tokenizer.encode(string, add_special_tokens=False)
        return self._tokenizer.encode_prompt(string)

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        results = []
        for some in _in_parts("Scoring", requests):
            texts = [
                self._fitted(context or [self.prefix_token_id], len(answer)) + answer for _, context, answer in some
            ]
            for scores, (_, _, answer) in zip(self._lm.score(texts), some, strict=True):
                start = len(scores.logprobs) - len(answer)
                results.append((math.fsum(scores.logprobs[start:]), all(scores.is_greedy[start:])))
        return results

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        def windows(text: str) -> list[Any]:
            ids = self.tok_encode(text, add_special_tokens=False)
            rolling = utils.get_rolling_token_windows(ids, self.prefix_token_id, self._lm.max_length - 1, 1)
            return [(None, *utils.make_disjoint_window(pair)) for pair in rolling]

        documents = [windows(request.args[0]) for request in requests]
        results = iter(self._loglikelihood_tokens([window for document in documents for window in document]))
        return [math.fsum(next(results)[0] for _ in document) for document in documents]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        texts, engine = [], self._lm._engine
        is_chat, self._is_chat = self._is_chat, False  # the next evaluation asks for the template anew, if it uses it
        shared: dict[int, SharedSeed] = {}  # a task's `repeats` of one prompt must differ
        for some in _in_parts("Generating", requests):
            options = [_sampling(dict(request.args[1])) for request in some]
            pairs = zip(some, options, strict=True)
            prompts = [self._fitted(self.tok_encode(x.args[0]), own["max_new_tokens"]) for x, own in pairs]
            for prompt, own in zip(prompts, options, strict=True):
                if (seed := own.get("seed")) is not None:
                    own["seed"] = shared.setdefault(seed, SharedSeed(seed)).next_for(Prompt(prompt))
            given = [self._with_form(ids) if is_chat else ids for ids in prompts]
            with engine.running(groups := engine.groups_for(given, options)):
                texts += [engine.wait(group.first).text for group in groups]
        return texts

    def _with_form(self, ids: list[int]) -> Prompt:
        """A chat's reply ends with its turn, and its thought is no part of what the task reads."""
        chat = read_chat([{"role": "user", "content": ""}], chat_template_kwargs=self._template_kwargs)
        return self._lm._builder.lay_out(Prompt(ids, form=reply_form(self._tokenizer, chat, ids, ReplyForm())))

    def _fitted(self, context: list[Any], following: int) -> list[int]:
        """Cut from the left, as lm-eval's other models do, but only to the context or to the user's length."""
        if (room := self._lm.max_length - following) < 1:
            raise JaxLLMError(
                f"The task needs {following} tokens after its prompt, and max_length is {self._lm.max_length}."
            )
        if len(context) > room:
            if not self._may_cut:
                raise JaxLLMError(
                    f"A prompt needs {len(context) + following} tokens, and max_length is {self._lm.max_length} by "
                    "default. Give a max_length; prompts that are longer still are then cut."
                )
            logging.getLogger("jaxllm").warning(
                "A prompt of %d tokens is cut to %d. Raise max_length.", len(context), room
            )
        return context[-room:]


def _sampling(given: dict[str, Any]) -> dict[str, Any]:
    """A task's settings are greedy unless they say otherwise, whatever temperature the checkpoint gives."""
    limits, until = [given.pop(name) for name in _LIMIT_NAMES if name in given], given.pop("until", None) or []
    if (sampled := given.pop("do_sample", None)) is not None:
        given["temperature"] = given.get("temperature", 1) if sampled else 0
    stop = [text for text in ([until] if isinstance(until, str) else until) if text]
    return {"temperature": 0, "max_new_tokens": limits[0] if limits else 256, "stop": stop} | given


def _in_parts(label: str, requests: list[Any]) -> Iterator[list[Any]]:
    with progress_bar(label, len(requests), "requests", shown=hosts.is_first()) as advance:
        for start in range(0, len(requests), _AT_ONCE):
            yield (some := requests[start : start + _AT_ONCE])
            advance(len(some))


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    try:
        cli_evaluate()
    except JaxLLMError as error:
        sys.exit(f"Error: {error}")
