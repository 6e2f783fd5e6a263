"""Driving and watching the engine, and a check of it against the reference for a checkpoint of any family."""

from contextlib import contextmanager
from unittest import mock

import jax

from jaxllm.analysis.reference import run_reference
from tests.support.checkpoints import random_ids
from tests.support.models import assert_close, load
from tests.support.waiting import until

LAUNCH = (jax.stages.Compiled, "__call__")  # to patch: the call of any of the engine's programs


@contextmanager
def programs_run():
    """Yields a set that gains each of the engine's compiled programs that runs."""
    programs, launch = set(), getattr(*LAUNCH)
    with mock.patch.object(*LAUNCH, lambda program, *inputs: programs.add(program) or launch(program, *inputs)):
        yield programs


@contextmanager
def compilations():
    """Yields a list that gains an event for each stage of compiling, in any thread."""
    events = []

    def listen(name, *_, **__):
        events.append(name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def wait_until_compiled(lm):
    until(lambda: not lm._engine.num_compiling, seconds=300)


def finished(engine, prompts, options):
    """Runs the prompts together, and gives the first sequence of each, also if it has failed."""
    groups = engine.groups_for(prompts, [options] * len(prompts))
    with engine.running(groups):
        while not all(group.done for group in groups):
            engine.step()
    return [group.first for group in groups]


def check_engine(source):
    """The engine batches, reuses prefixes and speculates."""
    lm = load(source, max_batch_size=2, max_length=128, draft="lookup", prefix_cache_gib=0.001)
    prompts = [[5], [7, 8, 9] * 6, random_ids(1, 70)[0].tolist()]
    for _ in range(2):  # the second round goes on from the first
        replies = lm.generate(prompts, max_new_tokens=12, ignore_eos=True, logprobs=0)
        for prompt, reply in zip(prompts, replies, strict=True):
            logits = run_reference(source, [prompt + reply.token_ids]).logits[0, len(prompt) - 1 : -1]
            assert reply.token_ids == logits.argmax(axis=-1).tolist()
            assert_close(reply.logprobs, jax.nn.log_softmax(logits).max(axis=-1))
        prompts = [prompt + reply.token_ids + [3] for prompt, reply in zip(prompts, replies, strict=True)]
