"""What one client cannot do to another, or to the server. It runs in this process, where its limits can be lowered."""

import base64
import gc
import http.client
import json
import socket
import threading
import time
import tracemalloc
import weakref
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace

import numpy as np
import pytest
import uvicorn
from starlette.datastructures import Headers

from jaxllm.devices import hosts
from jaxllm.helper_process import check_cancelled
from jaxllm.media import layout
from jaxllm.media.images import Picture
from jaxllm.requests.grammar import Constraints
from jaxllm.requests.prepare import RequestBuilder
from jaxllm.requests.request import Request
from jaxllm.server import app, connections, preparation, protocol, requests, resources, running
from jaxllm.server.access import Access
from jaxllm.server.worker import Worker
from jaxllm.text import template_process
from jaxllm.text.chat_template import ChatTemplate
from tests.support import checkpoints
from tests.support.models import load, refused
from tests.support.waiting import until

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
HELLO = {"prompt": "hi", "max_tokens": 1}
PAGE = "https://page.example"


def chat_with(kind):
    part = {"type": f"{kind}_url", f"{kind}_url": {"url": "data:a/b;base64," + base64.b64encode(b"x").decode()}}
    return {"messages": [{"role": "user", "content": [part]}], "max_tokens": 1}


def is_closed(link):
    with suppress(ConnectionError):
        while link.recv(2**16):
            pass
    return True


class Served:
    def __init__(self, service, port, links):
        self.service, self.port, self._links = service, port, links

    @property
    def places(self):
        return self.service._places.used

    def connect(self, data=b""):
        link = self._links.enter_context(socket.create_connection(("127.0.0.1", self.port), timeout=30))
        link.sendall(data)
        return link

    def send(self, path, body=None, method=None, **headers):
        link = self._links.enter_context(closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)))
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        link.request(method or ("GET" if body is None else "POST"), path, data, headers)
        return link

    def ask(self, *arguments, **headers):
        with closing(self.send(*arguments, **headers)) as link:
            response = link.getresponse()
            response.text = response.read().decode()
            return response


def head(length, path=TEXT):
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode()


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    source = checkpoints.write_seeing_gemma(tmp_path_factory.mktemp("seeing"))
    return load(source, prefix_cache_gib=0.01, max_batch_size=1, max_length=200)._engine


@pytest.fixture
def serve(engine):
    """With one slot and a queue of 7."""

    @contextmanager
    def serving(keys=(), origins=(), most_connections=64):
        service = app.Service(app.Settings("model", Access("127.0.0.1", keys, origins, []), 7, 2**20))
        server, worker = uvicorn.Server(running.http_config(service, most_connections)), Worker(engine)
        service.start(worker)
        listener = socket.create_server(("127.0.0.1", 0))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**12)
        answering = threading.Thread(target=server.run, args=([listener],), daemon=True)
        working = threading.Thread(target=worker.run, daemon=True)
        answering.start()
        working.start()
        try:
            with ExitStack() as links:
                yield Served(service, listener.getsockname()[1], links)
            budgets = (service._places, service._body_bytes, service._logprobs, service._preparer._slow_places)
            until(lambda: not (any(x.used for x in budgets) or engine.num_running))
        finally:
            server.should_exit = True
            answering.join(30)
            worker.stop()
            working.join(30)

    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(serving(**options))


@pytest.mark.parametrize("keys", [[], ["a", "b"]])
def test_a_prefix_serves_only_the_client_that_sent_it(serve, keys):
    server, prompt = serve(keys=keys), checkpoints.random_ids(1, 100, seed=1)[0].clip(max=250).tolist()

    def cached(key="a", **fields):
        answer = server.ask(TEXT, {"prompt": prompt, "max_tokens": 1, **fields}, Authorization=f"Bearer {key}")
        return json.loads(answer.text)["usage"]["prompt_tokens_details"]["cached_tokens"]

    clients = [{}, {"key": "b"}, *({name: "x"} for name in protocol.CLIENT_FIELDS), {"user": "y"}]
    for client in [*clients, {"user": "x", "cache_salt": "x"}]:
        assert [cached(**client), cached(**client)] == [0, 64]
    assert server.ask("/metrics", Authorization="Bearer c").status == (401 if keys else 200)


def requests_of(body, engine, cache_scope=0):
    parsed = requests.read(body, engine.builder, cache_scope)
    return [group.request for group in requests.groups_for(parsed, engine.builder)]


def test_a_request_reaches_the_other_hosts_whole(engine):
    body = protocol.CompletionBody(prompt="hi", n=2, logit_bias={"5": 1.0}, stop="x", echo=True, logprobs=1)
    image = Picture(np.arange(12, dtype=np.uint8).reshape(2, 2, 3), 70, 1)
    (sent,) = requests_of(body, engine, 2**62 + 1)
    sent = replace(sent, prompt=replace(sent.prompt, images=((0, image),)))
    got = Request.from_json(json.loads(json.dumps(sent.as_json())))
    assert (repr(got.prompt), replace(got, prompt=None)) == (repr(sent.prompt), replace(sent, prompt=None))
    assert (got.scored, got.cache_scope) == (True, 2**62 + 1)


def test_a_choice_is_freed_while_the_later_ones_of_its_request_run(engine):
    body = protocol.CompletionBody(prompt="hi", n=6, max_tokens=8, ignore_eos=True)
    groups = requests.groups_for(requests.read(body, engine.builder), engine.builder)
    worker, first, was_held = Worker(engine), weakref.ref(groups[0].first), []

    def listen(news):
        if any(progress.choice == 5 and progress.finish_reason for progress in news):
            was_held.append(first() is not None)
            worker.stop()

    worker.submit(groups, listen)
    del groups
    worker.run()
    assert was_held == [False]


def test_a_compiled_grammar_serves_only_the_client_that_sent_it(serve, monkeypatch):
    server, compiled, compile_it = serve(), [], Constraints._compile
    monkeypatch.setattr(Constraints, "_compile", lambda *x: compiled.append(1) or compile_it(*x))
    for user, count in (("a", 1), ("a", 1), ("b", 2)):
        assert (server.ask(TEXT, HELLO | {"regex": "[cd]+", "user": user}).status, len(compiled)) == (200, count)


def test_a_repeated_prompt_gets_a_seed_of_its_own(engine):
    body = protocol.CompletionBody(prompt=["a", "a"], seed=5)
    first, second = (request.options.seed for request in requests_of(body, engine))
    assert first == 5 != second


def test_only_a_chosen_page_gets_in(serve):
    server = serve(origins=["HTTPS://Page.example:443/"])
    own, rebound = f"localhost:{server.port}", f"other.example:{server.port}"
    for path, body in ((TEXT, HELLO), (CHAT, {}), ("/v1/models", None), ("/metrics", None), ("/health", None)):
        for origin in ("https://other.example", "null", "http://localhost:1", f"{PAGE}.other.example"):
            assert server.ask(path, body, Origin=origin, Content_Type="application/json").status == 403
        assert "--allow-host" in server.ask(path, body, Host=rebound).text
    for kind in ("text/plain", "application/x-www-form-urlencoded", "text/plain; application/json", ""):
        assert server.ask(TEXT, HELLO, Content_Type=kind).status == 415
    untyped = server.ask(TEXT, HELLO, Origin=PAGE)
    assert (untyped.status, untyped.getheader("Access-Control-Allow-Origin")) == (415, PAGE)

    for headers in ({}, {"Host": own, "Origin": f"http://{own}"}, {"Origin": PAGE}):
        assert server.ask(TEXT, HELLO, Content_Type="Application/JSON; charset=utf-8", **headers).status == 200
    stream = server.ask(TEXT, HELLO | {"stream": True}, Content_Type="application/json", Origin=PAGE)
    assert stream.getheader("Access-Control-Allow-Origin") == PAGE
    asking = {"Access_Control_Request_Method": "POST", "Access_Control_Request_Headers": "authorization, x-own"}
    allowed, other = (server.ask(TEXT, None, "OPTIONS", Origin=x, **asking) for x in (PAGE, "https://other.example"))
    assert (allowed.status, allowed.getheader("Access-Control-Allow-Headers")) == (200, "authorization, x-own")
    assert (other.status, other.getheader("Access-Control-Allow-Origin")) == (403, None)


def test_the_names_that_a_server_answers_to():
    def answers(host, names=(), exposed=False, **headers):
        access = Access("127.0.0.1", ["k"], [], names)
        access.is_exposed = exposed
        with suppress(protocol.ApiError):
            return access.check_page(Headers({"host": host, **headers})) is None
        return False

    assert all(map(answers, ["localhost", "LocalHost.:80", "a.localhost", "[::1]:8000", "10.0.0.5:1", "0.0.0.0"]))
    assert not any(map(answers, ["llm.example", "localhost.example", "127.0.0.1.example", "a@localhost", "[::1"]))
    for way in ({"names": ["LLM.example"]}, {"names": ["*"]}, {"exposed": True}, {"authorization": "Bearer k"}):
        assert answers("llm.example:443", **way)
        assert not answers("other.example", origin="http://other.example", **way)
    assert not answers("other.example", ["llm.example"], exposed=True)
    assert not answers("llm.example", authorization="Bearer wrong")
    with refused("--allow-origin takes an origin"):
        Access("127.0.0.1", [], ["page.example"], [])
    with refused("--allow-host takes a name"):
        Access("127.0.0.1", [], [], ["llm.example:80"])


MANY, MESSAGE = 50_000, {"role": "user", "content": "a"}
BAD_BODIES = {
    "messages.0 is 1": {"messages": [1] * MANY},
    "messages.0.content": {"messages": [MESSAGE | {"content": [1] * MANY}]},
    "messages.0.tool_calls.0": {"messages": [MESSAGE | {"tool_calls": [1] * MANY}]},
    "documents.0": {"messages": [MESSAGE], "documents": [1] * MANY},
    "stop.0": {"messages": [MESSAGE], "stop": [1] * MANY},
    "at most 1024": {"messages": [MESSAGE], "logit_bias": {f"x{n}": 101 for n in range(MANY)}},
    "x0 is not known": {"messages": [MESSAGE]} | {f"x{n}": 1 for n in range(MANY)},
    "strings, keys, arrays and objects": {"messages": [{}] * (protocol.MAX_COSTLY_VALUES + 1)},
    "2,097,152 values": {"user": "\\", "messages": [1] * protocol.MAX_VALUES},
}


@pytest.mark.parametrize("message", BAD_BODIES)
def test_a_body_of_many_bad_items_takes_little_memory(message):
    data = json.dumps(BAD_BODIES[message]).encode()
    tracemalloc.start()
    try:
        with pytest.raises(protocol.ApiError) as refusal:
            protocol.parse(protocol.ChatBody, data)
        assert tracemalloc.get_traced_memory()[1] < 20 * len(data)
    finally:
        tracemalloc.stop()
    assert message in refusal.value.body["error"]["message"]


def test_text_is_not_counted_as_values():
    text = '\\"[{,' * protocol.MAX_VALUES
    assert protocol.parse(protocol.CompletionBody, json.dumps({"user": "\\", "prompt": text}).encode()).prompt == text


def test_a_long_text_is_refused_before_it_is_tokenized_whole(engine, monkeypatch):
    monkeypatch.setattr(requests, "BLOCK", 100)
    monkeypatch.setattr(requests, "_SURPLUS_TOKENS", 50)
    for kind, body in ((protocol.CompletionBody, {"prompt": "🍣" * 999}), (protocol.ChatBody, {"messages": [MESSAGE]})):
        body |= {"documents": [{"text": "🍣" * 999}]} if "messages" in body else {}
        with pytest.raises(protocol.ApiError) as refusal:
            requests.read(kind(**body), engine.builder)
        assert "has over 250" in refusal.value.body["error"]["message"]


@pytest.mark.parametrize(("length", "cause"), [(300, "The prompt has 3"), (10**5, "characters")])
def test_a_chat_that_renders_too_long_is_refused_after_one_render(engine, monkeypatch, length, cause):
    monkeypatch.setattr(engine.builder.tokenizer, "chat_template", f"{{{{ 'a' * {length} }}}}")
    monkeypatch.delattr(ChatTemplate, "check_is_shown")
    with pytest.raises(protocol.ApiError) as refusal:
        requests.read(protocol.ChatBody(messages=[MESSAGE]), engine.builder)
    assert cause in refusal.value.body["error"]["message"]


def test_a_refused_body_is_freed_without_the_garbage_collector(serve):
    server, padding = serve(), "a" * 2**19
    bodies = [b'["' + padding.encode(), {"prompt": padding}, {"prompt": "a", "n": padding}]
    assert server.ask(TEXT, bodies[0]).status == 400
    gc.disable()
    tracemalloc.start()
    try:
        assert {server.ask(TEXT, body).status for body in bodies * 4} == {400}
        assert tracemalloc.get_traced_memory()[0] < 3 * len(padding)
    finally:
        tracemalloc.stop()
        gc.enable()


def test_slow_bodies_hold_no_place_and_only_so_many_bytes(serve):
    server = serve()
    large = [server.connect(head(2**20) + b" " * (2**20 - 1)) for _ in range(app.LARGEST_BODIES_AT_ONCE)]
    for _ in range(20):
        server.connect(head(100) + b"{")
    until(lambda: server.service._body_bytes.used == len(large) * (2**20 - 1))
    padded = HELLO | {"metadata": "a" * protocol.SMALL_BODY}
    assert [server.ask(TEXT, body).status for body in (HELLO, padded)] == [200, 429]
    large[0].close()
    until(lambda: server.ask(TEXT, padded).status == 200)


def test_every_wait_for_a_client_ends(serve, monkeypatch):
    for name in ("HEADER_SECONDS", "KEEP_ALIVE_SECONDS", "STALL_SECONDS"):
        monkeypatch.setattr(connections, name, 0.3)
    monkeypatch.setattr(app, "STALL_SECONDS", 0.3)
    server, health = serve(), b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
    idle = [server.connect(data) for data in (b"", b"GET /hea", health, health + b"GET /hea")]
    assert server.connect(head(100) + b"{").recv(12) == b"HTTP/1.1 408"
    assert all(map(is_closed, idle))
    for opening in (b"GET /health HTTP/1.1\r\nX: ", head(2**30)):  # the second is refused, and goes on sending
        link = server.connect(opening)
        with pytest.raises(ConnectionError):
            until(lambda: link.sendall(b"a"))  # noqa: B023
    for stream in (False, True):
        body = {"prompt": [5] * 199, "max_tokens": 0, "echo": True, "logprobs": 20, "n": 8, "stream": stream}
        reader = server.send(TEXT, body).getresponse()
        until(lambda: not server.places)
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            reader.read()


def test_a_new_connection_displaces_an_idle_one_and_never_a_busy_one(serve, engine):
    server = serve(most_connections=4)
    with engine._lock:
        busy = server.send(TEXT, HELLO)
        until(lambda: server.places)
        idle = [server.connect(data) for data in (b"", b"GET /", head(9)) * 5]
        assert server.ask("/health").status == 200
        assert is_closed(idle[0])
    assert busy.getresponse().status == 200


def test_replies_hold_only_so_many_logprobs(serve, engine, monkeypatch):
    monkeypatch.setattr(requests, "MAX_REPLY_LOGPROBS", 63)
    server, scored = serve(), {"prompt": [5] * 3, "max_tokens": 1, "echo": True, "logprobs": 20}
    assert "84 log-probabilities" in server.ask(TEXT, scored).text
    chat = protocol.ChatBody(messages=[MESSAGE], logprobs=True, top_logprobs=20)
    assert requests.read(chat, engine.builder).options.max_new_tokens == 3
    with resources.Share(server.service._logprobs) as others:
        others.resize(app.MAX_HELD_LOGPROBS)
        assert [server.ask(TEXT, body).status for body in (HELLO | {"logprobs": 1}, HELLO)] == [429, 200]


@pytest.fixture
def decoding(monkeypatch):
    """Has an entry for each image or video being decoded, which goes on until it is cancelled."""
    running = []

    def endless(*_):
        running.append(1)
        try:
            until(check_cancelled)
        finally:
            running.pop()

    monkeypatch.setattr(layout, "read_image", endless)
    monkeypatch.setattr(layout, "read_video", endless)
    return running


def test_media_starve_no_text_and_stop_when_their_clients_leave(serve, decoding):
    server = serve()
    links = [server.send(CHAT, chat_with(kind) | {"stream": x}) for kind in ("image", "video") for x in (True, False)]
    links += [server.send(CHAT, chat_with("video")) for _ in range(2)]
    until(lambda: server.service._preparer._slow_places.used == 6 and len(decoding) == 2)
    assert [server.ask(*x).status for x in ((CHAT, chat_with("video")), (TEXT, HELLO))] == [429, 200]
    assert len(decoding) == 2
    links[0].sock.sendall(b"\r\n")  # which must not hide that it leaves
    for link in links:
        link.close()
    until(lambda: not (server.places or decoding))


def test_preparing_a_request_has_a_time_limit(serve, decoding, monkeypatch):
    monkeypatch.setattr(resources, "WORK_SECONDS", 0.3)
    assert "to prepare" in serve().ask(CHAT, chat_with("video")).text
    assert not decoding


@pytest.fixture
def rendering(engine, monkeypatch):
    """A template that never ends if a message is "slow". It has an entry for each such render that has begun."""
    tokenizer, begun, render = engine.builder.tokenizer, [], ChatTemplate.render
    endless = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    source = (
        "{% if messages[0].content == 'slow' %}" + endless + "{% endif %}{{ messages | join(attribute='content') }}"
    )

    def counted(template, messages, *more, **options):
        begun.extend(x for x in messages[:1] if x["content"] == "slow")
        return render(template, messages, *more, **options)

    monkeypatch.setattr(tokenizer, "chat_template", source)
    monkeypatch.setattr(ChatTemplate, "render", counted)
    monkeypatch.setattr(template_process, "BASE_ALLOWANCE", template_process.BASE_ALLOWANCE._replace(seconds=100))
    return begun


SLOW = MESSAGE | {"content": "slow"}


def test_long_chats_starve_no_others_and_stop_when_their_clients_leave(serve, rendering):
    server, many = serve(), preparation.SHORT_CHAT
    calling = {"role": "assistant", "tool_calls": [{"name": "f"}] * many}
    bodies = [{"messages": [SLOW] * (many + 1)}, {"messages": [SLOW, calling]}] * 3
    links = [server.send(CHAT, body) for body in bodies]
    until(lambda: server.service._preparer._slow_places.used == 6 and len(rendering) == 2)
    others = ((CHAT, bodies[0]), (TEXT, HELLO), (CHAT, {"messages": [MESSAGE], "max_tokens": 1}))
    assert ([server.ask(*x).status for x in others], len(rendering)) == ([429, 200, 200], 2)
    for link in links:
        link.close()
    until(lambda: not server.places)
    assert server.ask(CHAT, {"messages": [MESSAGE] * (many + 1), "max_tokens": 1}).status == 200
    assert "has 201 messages" in server.ask(CHAT, {"messages": [SLOW] * 201}).text


def test_a_template_is_stopped_at_the_time_limit(serve, rendering, monkeypatch):
    monkeypatch.setattr(resources, "WORK_SECONDS", 0.3)
    assert "to prepare" in serve().ask(CHAT, {"messages": [SLOW]}).text


def test_grammars_are_compiled_beside_the_engine_and_only_a_few_ahead(serve, engine, monkeypatch):
    started, may_end, prepare = [], threading.Event(), RequestBuilder.prepare

    def slowly(builder, prompt, options, *arguments, **more):
        if options.regex:
            started.append(1)
            assert may_end.wait(60)
        return prepare(builder, prompt, options, *arguments, **more)

    monkeypatch.setattr(RequestBuilder, "prepare", slowly)
    server = serve()
    links = [server.send(TEXT, HELLO | {"regex": "[ab]+"}) for _ in range(6)]
    until(lambda: server.service._preparer._slow_places.used == 6 and len(started) == 2)
    assert (server.ask(TEXT, HELLO).status, len(started)) == (200, 2)
    with engine._lock:
        may_end.set()
        until(lambda: server.service._preparer._slow_places.used == 1)
        assert len(started) == 1 + preparation.AHEAD
        for link in links:
            link.close()
        until(lambda: not server.places)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_slot_and_its_place(serve, engine, monkeypatch, stream):
    server, body = serve(), {"prompt": "a", "max_tokens": 190, "ignore_eos": True, "stream": stream}
    step = engine.step
    monkeypatch.setattr(engine, "step", lambda: step(decode=False) or time.sleep(0.001))  # so that no reply ends
    first = server.send(TEXT, body)
    until(lambda: engine.num_running)
    second, third = server.send(TEXT, body), server.send(TEXT, body | {"n": 3})
    until(lambda: engine.num_waiting == 4)
    third.close()
    until(lambda: engine.num_waiting == 1 and server.places == 2)
    first.close()
    second.close()
    until(lambda: not (engine.num_running or engine.num_waiting or server.places))


def test_one_key_leaves_places_for_the_others(serve, engine, monkeypatch):
    server, body = serve(keys=["a", "b"]), {"prompt": "a", "max_tokens": 190, "ignore_eos": True}
    step = engine.step
    monkeypatch.setattr(engine, "step", lambda: step(decode=False) or time.sleep(0.001))  # so that no reply ends
    server.send(TEXT, body | {"n": 6}, Authorization="Bearer a")
    until(lambda: server.places == 6)
    refusal = server.ask(TEXT, body, Authorization="Bearer a")
    assert (refusal.status, "this API key" in refusal.text) == (429, True)
    server.send(TEXT, body | {"n": 2}, Authorization="Bearer b")
    until(lambda: server.places == 8)


@pytest.mark.parametrize("place", ["preparation", "engine", "prefill", "other host"])
def test_a_request_that_fails_to_start_fails_alone_and_is_told_no_cause(serve, engine, monkeypatch, place):
    def fail(*_, **__):
        raise ValueError("another's text")

    def gather(value):
        return [value, [False] if value == [True] else value]

    server = serve()
    target = {
        "preparation": (RequestBuilder, "prepare", fail),
        "engine": (engine, "add", fail),
        "prefill": (engine._dispatcher, "buckets_for", fail),
        "other host": (hosts, "gather", gather),
    }
    assert server.ask(TEXT, HELLO).status == 200
    with monkeypatch.context() as patch:
        patch.setattr(*target[place])
        answer = server.ask(TEXT, HELLO)
    assert (answer.status, "another" in answer.text) == (500, False)
    assert server.ask(TEXT, HELLO).status == 200
