"""`jaxllm bench --load`: its traces, its arithmetic, and runs in process, on a real server and on a stand-in."""

import asyncio
import itertools
import json
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest

from experiments.benchmarks.simulation import Simulation
from jaxllm.analysis import trace_client
from jaxllm.analysis.bench import run_trace
from jaxllm.analysis.trace_client import TraceClient
from jaxllm.analysis.traces import TRACES, Timing, TraceRequest, load_figures, make_trace
from tests.support.models import refused
from tests.support.server import KEY, serving

SMALL = ("--load", "mixed", "--requests", 5, "--concurrency", 2, "--max-prompt-tokens", 30)
USAGE = {"choices": [], "usage": {"prompt_tokens": 2, "completion_tokens": 3}}


def lengths(*arguments, **options):
    return [(len(ids), reply_tokens) for ids, reply_tokens in make_trace(*arguments, **options)]


@pytest.mark.parametrize(
    ("name", "means"), [("chat", (215, 213)), ("1k1k", (921, 921)), ("8k1k", (7373, 921)), ("mixed", (1976, 185))]
)
def test_a_trace_has_its_lengths_whatever_its_ids_and_its_size(name, means):
    whole = lengths(name)
    assert np.mean(whole, axis=0) == pytest.approx(means, rel=0.05)
    assert lengths(name, 30, seed=None) == whole[:30]
    assert lengths(name, 30, 100) == [(min(prompt, 100), reply) for prompt, reply in whole[:30]]
    assert make_trace(name, 2) == make_trace(name, 2) != make_trace(name, 2, seed=None)


@pytest.mark.parametrize("name", TRACES)
def test_no_two_prompts_share_a_prefix_that_a_cache_could_use(name):
    openings = [tuple(ids[:16]) for ids, _ in make_trace(name, max_prompt_tokens=16)]
    assert len(set(openings)) == len(openings)


def test_figures():
    figures = load_figures([Timing(10, [11, 12, 16], 20, 11), Timing(12, [15], 4, 1)])
    assert (figures["seconds"], figures["output_tokens_per_second"], figures["total_tokens_per_second"]) == (6, 2, 6)
    assert figures["first_token_seconds"] == pytest.approx({"p50": 2, "p90": 2.8, "p99": 2.98})
    assert figures["between_tokens_seconds"] == pytest.approx({"p50": 2.5, "p90": 3.7, "p99": 3.97})
    assert figures["per_token_seconds"]["p50"] == 0.5
    assert load_figures([Timing(0, [1], 1, 1)])["between_tokens_seconds"] is None


def test_a_client_sends_its_next_request_when_its_last_has_ended():
    simulation = Simulation("plamo3-tiny", "h100")
    timings = run_trace(simulation.engine, make_trace("chat", 20), 3, lambda _: None, lambda: simulation.now)
    ends = sorted(timing.deliveries[-1] for timing in timings)
    assert sorted(timing.sent for timing in timings) == [0] * 3 + ends[:-3]
    assert sorted((x.prompt_tokens, x.output_tokens) for x in timings) == sorted(lengths("chat", 20))


def assert_counts(report):
    counts = (report["requests"], report["prompt_tokens"], report["output_tokens"])
    assert counts == (5, 150, sum(reply for _, reply in lengths("mixed", 5)))
    assert 0 < report["first_token_seconds"]["p50"] <= report["first_token_seconds"]["p99"] < report["seconds"]


def test_in_process(run, plamo):
    flags = ("--mesh", "tp=1", "--max-length", 400, "--max-batch-size", 4)
    code, out, _ = run("bench", plamo, *SMALL, *flags, "--json")
    assert (code, json.loads(out)["max_batch_size"]) == (0, 4)
    assert_counts(json.loads(out))


@pytest.mark.slow
def test_on_our_own_server(run, plamo, monkeypatch):
    with serving(plamo, "--max-length", 400, "--max-batch-size", 4) as (_, client):
        command = ("bench", "model", *SMALL, "--url", client.base_url)
        assert "status 401" in run(*command)[0]
        assert "status 404" in run("bench", "other", *command[2:], "--api-key", KEY)[0]
        monkeypatch.setenv("JAXLLM_BENCH_API_KEY", KEY)
        code, out, err = run(*command, "--json")
    assert (code, "counted" in err) == (0, False)
    assert_counts(json.loads(out))


@contextmanager
def answering(body, status=200, **headers):
    """Yields the URL of a server that gives this answer to everything, and the list of what it was sent."""
    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append((self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
            self.send_response_only(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", received
        finally:
            server.shutdown()


def token(text, **more):
    return {"choices": [{"text": text, **more}]}


def event(*chunks, ending="\n"):
    return "".join(f"data: {json.dumps(chunk)}{ending * 2}" for chunk in chunks).encode()


def send_one(url):
    return TraceClient(url, "m", None).run([TraceRequest([40, 41], 3)], 1, lambda _: None)[0]


class Reads:
    """Stands for a response's body, which arrives in these pieces."""

    def __init__(self, *pieces):
        self._pieces = pieces

    async def iter_any(self):
        for piece in self._pieces:
            yield piece
        raise AssertionError("It read past the stream's end.")


A, B, LAST, DONE = token("a"), token(""), token("c", finish_reason="length"), b"data: [DONE]\n\n"
CRLF = event(A, B, ending="\r\n").replace(b": {", b":{")


@pytest.mark.parametrize(
    ("reads", "deliveries"),
    [
        ([event(A), event(B), event(LAST), event(USAGE), DONE], 3),
        ([event(A), event(A), event(A), event(USAGE | token("", finish_reason="length")), DONE], 3),
        ([event(A, A), event(LAST, USAGE) + DONE], 2),
        ([event(A), event(LAST), event(USAGE | B), event(USAGE | {"choices": None}), DONE], 2),
        ([b": hi\n\nevent: ping\ndata: hi\n\n", event(LAST).replace(b"[{", b"[\ndata: {"), event(USAGE), DONE], 1),
        ([*(CRLF[at : at + 1] for at in range(len(CRLF))), event(LAST, USAGE), DONE], 3),
        ([event(token("a" * 2**20)), event(LAST, USAGE), DONE], 2),
    ],
    ids=["as vLLM", "as llama.cpp", "in bursts", "after the end", "pings and lines", "CRLF by the byte", "long"],
)
def test_a_delivery_is_a_read_that_brings_tokens(reads, deliveries, monkeypatch):
    monkeypatch.setattr(trace_client, "time", SimpleNamespace(perf_counter=itertools.count().__next__))
    timing = asyncio.run(TraceClient("http://127.0.0.1", "m", None)._timed(Reads(*reads), Timing(0)))
    assert (len(timing.deliveries), timing.prompt_tokens, timing.output_tokens) == (deliveries, 2, 3)


def test_a_url_may_be_the_root_the_base_or_a_route():
    with answering(event(LAST, USAGE)) as (url, received):
        for path in ("", "/", "/v1", "/v1/", "/v1/completions", "/v1/chat/completions", "/proxy/v1?key=a"):
            send_one(url + path)
    assert [path for path, _ in received] == ["/v1/completions"] * 6 + ["/proxy/v1/completions?key=a"]


def test_a_server_that_ends_replies_early_is_reported_and_gets_new_prompts_in_each_run(run):
    with answering(event(A, LAST, USAGE)) as (url, received):
        for _ in range(2):
            code, out, err = run("bench", "m", "--load", "chat", "--requests", 1, "--url", url)
    assert (code, "counted 3 output tokens" in err, "To the first token" in out) == (0, True, True)
    assert received[1][1]["prompt"] != received[3][1]["prompt"]


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b'{"error":\n"Full"}', 429, 'status 429: {"error": "Full"} Lower --concurrency'),
        (b"", 307, "status 307"),
        (event(A, {"error": {"message": "Lost"}}), 200, "an error: .*Lost"),
        (b"data: <html>\n\n", 200, "no completion: <html>"),
        (event(LAST), 200, "include_usage"),
        (event(USAGE | A), 200, "it was cut"),
        (json.dumps(USAGE | token("a")).encode(), 200, "does not stream"),
    ],
)
def test_a_failed_request_ends_the_run_with_its_cause(body, status, cause):
    with answering(body, status, Location="/elsewhere") as (url, received), refused(cause):
        send_one(url)
    assert len(received) == 1


def test_no_secret_is_printed(run):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://me:hidden@127.0.0.1:{closed.getsockname()[1]}/v1?key=hidden"
        error = run("bench", "m", "--load", "chat", "--url", url)[0]
    assert "Cannot connect" in error and "hidden" not in error
    assert "hidden" not in run("bench", "m", "--load", "chat", "--url", url.removeprefix("http://"))[0]
    with answering(b"The key hidden is wrong.", 401) as (url, _):
        for flags in (("--url", url, "--api-key", "hidden"), ("--url", f"{url}?key=hidden")):
            assert "The key *** is wrong." in run("bench", "m", "--load", "chat", *flags)[0]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--load 2k2k", "They are: chat, 1k1k, 8k1k, mixed"),
        ("--load chat --requests 0", "requests must be a positive"),
        ("--load chat --concurrency 0", "concurrency must be a positive"),
        ("--load 8k1k", "max_length is 1024. This trace needs a max_length of 9"),
        ("--load chat", "max_length is 1024. This trace needs"),
        ("--load chat --max-length 64", "max_length is 64. This trace needs"),
        ("--load chat --rounds 2", "--rounds cannot be used with --load"),
        ("--load chat --api-key a", "--api-key needs --url"),
        ("--load chat --url localhost:8000", "--url must be like"),
        ("--load chat --url http://127.0.0.1 --quantize int8", "--quantize cannot be used with --url"),
        ("--requests 5", "--requests needs --load"),
        ("--max-batch-size 5", "--max-batch-size needs --load"),
    ],
)
def test_refusals(run, plamo, flags, cause):
    assert cause in run("bench", plamo, *flags.split())[0]
