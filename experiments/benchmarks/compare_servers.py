"""A trace through `jaxllm serve` at its defaults and through llama.cpp's server at several settings, on CPU in BF16.

Needs the peers extra, and `llama-server` on the path. The servers take turns within each round, one at a time.
"""

import argparse
import itertools
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing import get_context
from pathlib import Path

from peers import write_gguf

from jaxllm.analysis.trace_client import TraceClient
from jaxllm.analysis.traces import TRACES, load_figures, longest_request, make_trace, warm_up_trace
from jaxllm.errors import JaxLLMError
from jaxllm.kernels.native.build import thread_count

OURS = "jaxllm"
_LINE = (
    "{name}: ready in {ready_seconds:.1f} s, {output_tokens:,} tokens at {output_tokens_per_second:.0f} a second, "
    "{per_token_seconds[p50]:.3f} s a token for the median request"
)


def convert(model: str, path: Path) -> None:
    import transformers

    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="float32")
    write_gguf(loaded, path, "BF16", transformers.AutoTokenizer.from_pretrained(model))


def commands(args: argparse.Namespace, gguf: Path) -> dict[str, list[object]]:
    context = longest_request(make_trace(args.load, args.requests)) + 1
    found: dict[str, list[object]] = {OURS: [sys.executable, "-m", "jaxllm", "serve", args.model]}
    for slots, flash in itertools.product(args.slots, args.flash):
        found[f"llama.cpp, {slots} slots, flash attention {flash}"] = [
            *("llama-server", "--model", gguf, "--threads", thread_count(), "--flash-attn", flash),
            *("--parallel", slots, "--ctx-size", slots * context, "--threads-http", args.requests + 2),
            *("--cache-ram", 0),  # it would save each prompt, and no prompt of a trace comes again
        ]
    return found


@contextmanager
def serving(command: list[object], model: str) -> Iterator[tuple[TraceClient, float]]:
    """Yields a client, and the seconds from the server's start to its first reply."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    client, start = TraceClient(f"http://127.0.0.1:{port}", model, None), time.perf_counter()
    environment = {name: value for name, value in os.environ.items() if name != "JAXLLM_API_KEY"}
    words = [str(word) for word in (*command, "--port", port)]
    with subprocess.Popen(words, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(JaxLLMError):  # it is still loading
                    client.run(warm_up_trace(), 1, lambda _: None)
                    break
                time.sleep(0.05)
            else:
                sys.exit(f"This ended with status {server.returncode}: {' '.join(words)}")
            yield client, time.perf_counter() - start
        finally:
            server.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--load", choices=TRACES, default="chat")
    parser.add_argument("--requests", type=int, default=100, help="All are sent at once.")
    parser.add_argument("--slots", type=int, nargs="+", default=[8, 16, 32], help="llama.cpp's.")
    parser.add_argument("--flash", nargs="+", choices=["on", "off"], default=["on", "off"], help="llama.cpp's.")
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        gguf = Path(folder, "model.gguf")
        with ProcessPoolExecutor(1, get_context("spawn")) as process:  # so that torch's threads end with it
            process.submit(convert, args.model, gguf).result()
        servers = commands(args, gguf)
        rates: dict[str, list[float]] = {name: [] for name in servers}
        for _, (name, command) in itertools.product(range(args.rounds), servers.items()):
            with serving(command, args.model) as (client, ready_seconds):
                figures = load_figures(client.run(make_trace(args.load, args.requests), args.requests, lambda _: None))
            rates[name].append(figures["output_tokens_per_second"])
            print(_LINE.format(name=name, ready_seconds=ready_seconds, **figures), flush=True)
    medians = {name: statistics.median(own) for name, own in rates.items()}
    ours, best = medians.pop(OURS), max(medians, key=medians.__getitem__)
    print(f"{ours:.0f} tokens a second against {medians[best]:.0f} ({best}): a ratio of {ours / medians[best]:.2f}.")


if __name__ == "__main__":
    main()
