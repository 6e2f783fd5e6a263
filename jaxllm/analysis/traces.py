"""The traces of `bench --load`, and the figures of a run. Only lengths matter, so prompts are random ids."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxllm.errors import JaxLLMError, positive_int

DEFAULT_CONCURRENCY = 256  # as many as `serve` queues by default
MAX_REQUESTS = 20_000  # the prompts of as many of 8k1k take over a gigabyte
PERCENTILES = (50, 90, 99)
# Any vocabulary has these, so a server can be measured without its tokenizer. In most they are ASCII characters.
# Higher ones are often parts of characters, which draw replies of invalid UTF-8. llama.cpp's server fails on those.
_PROMPT_IDS = range(36, 91)
Lengths = Float[np.ndarray, "requests 2"]  # of each prompt and its reply


class TraceRequest(NamedTuple):
    ids: list[int]
    reply_tokens: int


@dataclass
class Timing:
    """One request, as its client saw it."""

    sent: float
    deliveries: list[float] = field(default_factory=list)  # the times at which tokens came, one or several at once
    prompt_tokens: int = 0
    output_tokens: int = 0


def _chat(rng: np.random.Generator, count: int) -> Lengths:
    """Both lengths average about 210 tokens, as those of the ShareGPT benchmark do."""
    return rng.lognormal(4.85, 1.15, (count, 2)).clip(4, 1024)


def _near(prompt_tokens: int, reply_tokens: int) -> Callable[[np.random.Generator, int], Lengths]:
    """Equal lengths would have all the replies end in the same step."""
    return lambda rng, count: rng.uniform(0.8, 1, (count, 2)) * (prompt_tokens, reply_tokens)


def _mixed(rng: np.random.Generator, count: int) -> Lengths:
    is_long = np.arange(count) % 50 == 25
    return _near(1, 1)(rng, count) * np.where(is_long[:, None], (100_000, 500), (200, 200))


# Each with its default number of requests.
TRACES = {
    "chat": (_chat, 1000),
    "1k1k": (_near(1024, 1024), 1000),
    "8k1k": (_near(8192, 1024), 300),
    "mixed": (_mixed, 1000),
}


def make_trace(
    name: str, requests: int | None = None, max_prompt_tokens: int | None = None, *, seed: int | None = 0
) -> list[TraceRequest]:
    """The lengths are always the same, and fewer requests are the first of more. `seed` decides only the ids."""
    if name not in TRACES:
        raise JaxLLMError(f"There is no trace {name!r}. They are: {', '.join(TRACES)}.")
    draw, default = TRACES[name]
    count = default if requests is None else positive_int("requests", requests, MAX_REQUESTS)
    lengths = draw(np.random.default_rng(0), count).astype(int)
    if max_prompt_tokens is not None:
        lengths[:, 0] = lengths[:, 0].clip(max=positive_int("max_prompt_tokens", max_prompt_tokens, 2**31))
    rng = np.random.default_rng(seed)
    return [TraceRequest(_random_ids(rng, prompt), reply) for prompt, reply in lengths.tolist()]


def warm_up_trace() -> list[TraceRequest]:
    """It runs untimed, and is too short to leave a prefix."""
    return [TraceRequest([_PROMPT_IDS[0]] * 4, 4)]


def longest_request(trace: list[TraceRequest]) -> int:
    return max(len(ids) + reply_tokens for ids, reply_tokens in trace)


def load_figures(timings: list[Timing]) -> dict[str, Any]:
    """Rates are over the whole run, from the first request's sending to the last one's end."""
    seconds = max(x.deliveries[-1] for x in timings) - min(x.sent for x in timings)
    prompt_tokens = sum(x.prompt_tokens for x in timings)
    output_tokens = sum(x.output_tokens for x in timings)
    per_token = [(x.deliveries[-1] - x.deliveries[0]) / (x.output_tokens - 1) for x in timings if x.output_tokens > 1]
    return {
        "requests": len(timings),
        "prompt_tokens": prompt_tokens,
        "output_tokens": output_tokens,
        "seconds": seconds,
        "requests_per_second": len(timings) / seconds,
        "output_tokens_per_second": output_tokens / seconds,
        "total_tokens_per_second": (prompt_tokens + output_tokens) / seconds,
        "first_token_seconds": _percentiles([x.deliveries[0] - x.sent for x in timings]),
        "between_tokens_seconds": _percentiles(np.concatenate([np.diff(x.deliveries) for x in timings])),
        "per_token_seconds": _percentiles(per_token),
    }


def _random_ids(rng: np.random.Generator, length: int) -> list[int]:
    return rng.integers(_PROMPT_IDS.start, _PROMPT_IDS.stop, length).tolist()


def _percentiles(seconds: Any) -> dict[str, float] | None:
    if not len(seconds):
        return None
    return {f"p{rank}": float(np.percentile(seconds, rank)) for rank in PERCENTILES}
