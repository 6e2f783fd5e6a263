"""Throughput through HTTP against the engine's own, and the first token of a second turn against a cold one."""

import argparse
import json
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from typing import Any

import numpy as np

import jaxllm

SLOTS, CLIENTS, REQUESTS, PROMPT_TOKENS, NEW_TOKENS, HISTORY_TOKENS = 8, 16, 48, 60, 64, 2000


def events(port: int, route: str, body: dict[str, Any]) -> Iterator[bytes]:
    connection = HTTPConnection("127.0.0.1", port)
    connection.request(
        "POST", f"/v1/{route}", json.dumps(body | {"stream": True, "temperature": 0, "ignore_eos": True})
    )
    response = connection.getresponse()
    assert response.status == 200, response.read()
    yield from (line[6:] for line in response if line.startswith(b"data: {"))


def throughputs(lm: jaxllm.LanguageModel, port: int, seed: int) -> tuple[float, float]:
    prompts = np.random.default_rng(seed).integers(100, 4000, (REQUESTS, PROMPT_TOKENS)).tolist()
    start = time.perf_counter()
    lm.generate(prompts, max_new_tokens=NEW_TOKENS, temperature=0, ignore_eos=True)
    middle = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        list(
            pool.map(lambda ids: list(events(port, "completions", {"prompt": ids, "max_tokens": NEW_TOKENS})), prompts)
        )
    return REQUESTS * NEW_TOKENS / (middle - start), REQUESTS * NEW_TOKENS / (time.perf_counter() - middle)


def first_tokens(lm: jaxllm.LanguageModel, port: int, seed: int) -> list[float]:
    """Seconds, for the turn that brings the history and for the turn after it."""
    assert lm.tokenizer
    words = lm.tokenizer.encode(" ".join(map(str, np.random.default_rng(seed).integers(10**6, size=HISTORY_TOKENS))))
    messages, seconds = [{"role": "user", "content": lm.tokenizer.decode(words[:HISTORY_TOKENS])}], []
    for _ in range(2):
        start, stream = time.perf_counter(), events(port, "chat/completions", {"messages": messages, "max_tokens": 24})
        first = next(stream)
        seconds.append(time.perf_counter() - start)
        answer = "".join(json.loads(event)["choices"][0]["delta"]["content"] for event in (first, *stream))
        messages += [{"role": "assistant", "content": answer}, {"role": "user", "content": "And the largest of them?"}]
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    command = [sys.executable, "-m", "jaxllm", "serve", args.model, "--port", "0", "--max-batch-size", str(SLOTS)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr
            port = next(int(found[1]) for line in server.stderr if (found := re.search(r":(\d+)/v1", line)))
            lm = jaxllm.load(args.model, max_batch_size=SLOTS)
            rounds = [(*throughputs(lm, port, n), *first_tokens(lm, port, n)) for n in range(1 + args.rounds)][1:]
        finally:
            server.terminate()
    engine, http, cold, warm = (statistics.median(column) for column in zip(*rounds, strict=True))
    print(f"Tokens a second: {engine:.0f} in the engine and {http:.0f} through HTTP, a ratio of {http / engine:.2f}.")
    print(f"First token: {cold:.3f} s cold and {warm:.3f} s in the next turn, {cold / warm:.1f} times sooner.")


if __name__ == "__main__":
    main()
