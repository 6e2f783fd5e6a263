"""A chat template that runs away is stopped, and an honest one is not."""

import signal
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from jaxllm import load_tokenizer
from jaxllm.helper_process import Cancelled, cancelled_when
from jaxllm.text import template_process
from jaxllm.text.template_process import BASE_ALLOWANCE, render
from tests.support.models import refused

CHAT = {"messages": [{"role": "user", "content": "野家 \ud800\n"}]}
ECHO = "{% for m in messages %}{{ m.content }}{% endfor %}"
LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


def repeated(start, update, end=""):
    loop = f"{{% for _ in range(60) %}}{{% set n.a = {update} %}}{{% set n.b = [n.b, n.b] %}}{{% endfor %}}"
    return f"{{% set n = namespace(a={start}, b=[]) %}}{loop}{end}"


def allow(monkeypatch, **limits):
    monkeypatch.setattr(template_process, "BASE_ALLOWANCE", BASE_ALLOWANCE._replace(**limits))


@pytest.mark.parametrize(
    "template",
    [
        LOOPS,
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(50) }}",
        "{{ 9 ** (9 ** 9) }}",
        repeated("[]", "[n.a, n.a]", "{{ n.a == n.b }}"),  # one comparison that never ends
    ],
)
def test_endless_work_is_stopped_in_any_thread(monkeypatch, template):
    allow(monkeypatch, seconds=0.1)
    with ThreadPoolExecutor() as threads, refused("runs for over 0.1 s"):
        threads.submit(render, template, CHAT).result()


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ 'x' * 2000000000 }}", "needs over 64 MiB"),
        ("{{ [0] * 10 ** 9 }}", "needs over"),
        (repeated("'x'", "n.a ~ n.a"), "needs over"),
        (repeated("[0]", "n.a + n.a"), "needs over"),
        ("{{ 'x' | center(10 ** 10) }}", "needs over"),
        ("{{ '{:9999999999}'.format(1) }}", "needs over"),
        ("{{ ('x' * 99999).replace('x', 'y' * 99999) }}", "needs over"),
        ("{{ [[1]] | tojson(indent=10 ** 10) }}", "needs over"),
        ("{% for a in range(99999) %}{{ 'x' * 20 }}{% endfor %}", "writes over 1,0"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ " + "(" * 9999 + " }}", "recursion"),
        ("{{ raise_exception('a\\n' * 10 ** 6) }}", r"failed: (a ){249}a$"),
    ],
    ids=lambda text: text[:30],
)
def test_endless_memory_is_refused_and_the_next_chat_renders(monkeypatch, template, message):
    allow(monkeypatch, memory=2**26)
    with refused(message):
        render(template, CHAT)
    assert render(ECHO, CHAT) == CHAT["messages"][0]["content"]


def test_the_limits_grow_with_an_honest_chat():
    messages = [{"role": "user", "content": f"{number:400}"} for number in range(10_000)]
    assert render(ECHO, {"messages": messages}) == "".join(message["content"] for message in messages)


def test_threads_get_their_own_text():
    chats = [{"messages": [{"content": str(number)}]} for number in range(100)]
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(render, [ECHO] * 100, chats)) == list(map(str, range(100)))


def test_an_interrupted_chat_leaves_nothing_for_the_next():
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            render(LOOPS, CHAT)
    finally:
        signal.signal(signal.SIGALRM, before)
    assert render("a", CHAT) == "a"


def test_a_cancelled_chat_is_not_taken_for_one_that_the_template_refuses(plamo):
    template = load_tokenizer(plamo).template(has_tools=False)
    with cancelled_when(lambda: True), pytest.raises(Cancelled):
        _ = template.traits.plain_turns
    assert template.traits.plain_turns


def test_a_template_reads_objects_too(plamo):
    tokenizer, function = load_tokenizer(plamo), SimpleNamespace(name="f", arguments={"n": np.int64(3)})
    tokenizer.chat_template = "{% set f = messages[0].call %}{{ f.name }} {{ f.arguments | tojson }}"
    ids = tokenizer.encode_chat([{"role": "user", "content": "", "call": function}])
    assert tokenizer.decode(ids[1:]) == 'f {"n": 3}'


def test_a_message_that_holds_itself_is_refused(plamo):
    message = {"role": "user", "content": "a"}
    message["extra"] = message
    with refused("cannot be given to the chat template"):
        load_tokenizer(plamo).encode_chat([message])
