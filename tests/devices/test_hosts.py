"""Two real processes on loopback, with two devices each."""

import json
import os
import re
import select
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

import jaxllm
from jaxllm.training.job import Job
from jaxllm.training.loop import train
from jaxllm.training.recipe import Recipe
from tests.support.checkpoints import read_tensors, write_seeing_gemma
from tests.support.models import assert_close, load, refused
from tests.support.server import client_of

pytestmark = pytest.mark.slow
PROMPTS = ["abc", "野家 ab", "hhh gf"]
GENERATE = ["-m", "jaxllm", "generate", "--max-length", "32", "--ignore-eos"]


@contextmanager
def started(*commands, total=2, swapped=False):
    """If `swapped`, `jax.process_index()` is the other's id, as it may be on a TPU slice."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    options = {"env": os.environ | {"JAX_NUM_CPU_DEVICES": "2"}, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    joining = ["--coordinator", address, "--num-processes", total, "--process-id"]
    python = [sys.executable, *([Path(__file__).parents[1] / "support/swapped.py"] if swapped else [])]
    arguments = ([*python, *map(str, (*command, *joining, n))] for n, command in enumerate(commands))
    processes = [subprocess.Popen(each, text=True, stdin=subprocess.DEVNULL, **options) for each in arguments]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def run(*commands, **options):
    with started(*commands, **options) as processes:
        return [(*process.communicate(timeout=180), process.returncode) for process in processes]


@pytest.fixture(scope="module")
def expected(plamo):
    return load(plamo, max_length=32, max_batch_size=1).generate(PROMPTS, max_new_tokens=8, ignore_eos=True)


@pytest.mark.parametrize(
    ("mesh", "converted", "swapped"),
    [("tp=4", True, True), pytest.param("dp=2,tp=2", False, False, marks=pytest.mark.exhaustive)],
)
def test_they_generate_what_one_device_does(plamo, expected, tmp_path, mesh, converted, swapped):
    source = jaxllm.convert(plamo, tmp_path / "orbax") if converted else plamo
    # The last prompt has no seed, and the hosts must still draw alike.
    records = [*({"prompt": prompt} for prompt in PROMPTS), {"prompt": "a", "temperature": 1}]
    records += [{"prompt": "a", "regex": "[xyz]{5}", "n": 2}, {"prompt": "a", "num_beams": 3}]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, records)))
    command = [*GENERATE, source, "--mesh", mesh, "--max-new-tokens", 8, "--json", "--prompt-file"]
    first, second = run([*command, tmp_path / "in.jsonl"], [*command, "only-host-0-reads-it.jsonl"], swapped=swapped)
    assert (first[2], second[0], second[2]) == (0, "", 0), first[1] + second[1]
    replies = [completion["token_ids"] for completion in json.loads(first[0])["completions"]]
    assert replies[:3] == [completion.token_ids for completion in expected]
    constrained, searched = json.loads(first[0])["completions"][4:]
    assert all(re.fullmatch("[xyz]{5}", choice["text"]) for choice in constrained["choices"])
    alone = load(plamo, max_length=32, max_batch_size=3).generate("a", num_beams=3, max_new_tokens=8, ignore_eos=True)
    assert searched["token_ids"] == alone.token_ids


@pytest.mark.exhaustive
def test_the_pod_script(plamo, expected):
    script = Path(__file__).parents[2] / "experiments" / "pod_inference.py"
    second, first = run(*[[script, plamo, *PROMPTS[:2], "--new-tokens", 8]] * 2, swapped=True)
    assert (first[2], second[2]) == (0, 0), first[1] + second[1]
    for prompt, completion in zip(PROMPTS[:2], expected, strict=False):
        text = prompt + jaxllm.load_tokenizer(plamo).decode(completion.token_ids) + "\n"
        assert text.replace("\r", "\n") in first[0]
        assert prompt not in second[0]


@pytest.mark.parametrize("swapped", [False, True])
def test_each_host_reads_only_its_shards_and_only_the_first_writes(plamo, tmp_path, swapped):
    script = """
import sys, jax, jaxllm
from checkpoints_convert.orbax_io import OrbaxWeights
jaxllm.init_hosts(sys.argv[4], int(sys.argv[6]), int(sys.argv[8]))
read, read_leaf = [], OrbaxWeights.read_leaf
OrbaxWeights.read_leaf = lambda *arguments: read.append(read_leaf(*arguments)) or read[-1]
model = jaxllm.load(jaxllm.convert(*sys.argv[1:3]), mesh="tp=4").model
print("index", jax.process_index())
print("share", sum(part.size for part in read) / sum(leaf.size for leaf in jax.tree.leaves(model)))
"""
    results = run(*[["-c", script, plamo, tmp_path / "orbax"]] * 2, swapped=swapped)
    assert f"index {int(swapped)}" in results[0][0], results
    assert [(code, "Converting" in err) for _, err, code in results] == [(0, True), (0, False)], results
    assert all(0.5 < float(out.split("share")[1].split()[0]) < 0.52 for out, _, _ in results)  # norms are whole


def test_the_command_line_converts_once(plamo, tmp_path):
    results = run(*[["-m", "jaxllm", "export", plamo, tmp_path / "exported"]] * 2)
    assert [(code, out, "Exporting" in err) for out, err, code in results] == [
        (0, f"{tmp_path / 'exported'}\n", True),
        (0, "", False),
    ]
    results = run(*(["-m", "jaxllm", "export", plamo, tmp_path / name] for name in "ab"))
    assert [(code, "--num-processes 1" in err) for _, err, code in results] == [(1, True)] * 2


def test_they_save_a_run_with_a_tower_and_both_hear_of_a_fault_on_one(tmp_path):
    script = """
import shutil, sys, dataclasses, jax, jaxllm, optax
from jaxllm.devices import hosts
from jaxllm import training
from jaxllm.training import arrays, saver
jaxllm.init_hosts(sys.argv[4], int(sys.argv[6]), int(sys.argv[8]))
lm = jaxllm.load(sys.argv[1], mesh="fsdp=2,tp=2")
run, state = sys.argv[2], training.init_state(lm, optax.adam(1))
training.save(state, run)
training.restore(state, run)
jaxllm.export(lm.with_weights(state), f"{run}-from-memory")
def fail(*_):
    raise (MemoryError if action is training.save else OSError)("only here")
if not hosts.is_first():
    saver.write_copies = arrays.read_part = fail
for action in (training.save, training.restore):
    try:
        action(dataclasses.replace(state, step=state.step + 1), run)
    except jaxllm.JaxLLMError as error:
        print("refused", error)
hosts._SECONDS_UNSEEN = 0
try:
    training.save(dataclasses.replace(state, step=state.step + 1), shutil.copytree(run, f"{run}-{sys.argv[8]}"))
except jaxllm.JaxLLMError as error:
    print("copies", error)
"""
    source = write_seeing_gemma(tmp_path / "gemma")
    results = run(*[["-c", script, source, tmp_path / "run"]] * 2, swapped=True)
    assert [(code, out.count("only here"), "must share" in out) for out, _, code in results] == [(0, 2, True)] * 2, (
        results
    )
    for folder in (jaxllm.export(tmp_path / "run", tmp_path / "exported"), tmp_path / "run-from-memory"):
        exported = read_tensors(folder)
        assert all((exported[name] == values).all() for name, values in read_tensors(source).items())


@pytest.mark.exhaustive
def test_they_train_as_one_device_does(plamo, tmp_path):
    (tmp_path / "data.txt").write_text("abc hg fed " * 20)
    recipe = {"model": str(plamo), "data": str(tmp_path / "data.txt"), "steps": 2, "batch_size": 4, "seq_length": 16}
    recipe |= {"learning_rate": 0.01, "lora_rank": 2}
    flags = [word for key, value in recipe.items() for word in (f"--{key.replace('_', '-')}", value)]
    command = ["-m", "jaxllm", "train", *flags, "--mesh", "fsdp=2,tp=2", "--output", tmp_path / "two", "--json"]
    with started(command, command, swapped=True) as processes:
        alone = train(Job.of(Recipe(**recipe, mesh="tp=1", output=str(tmp_path / "one"))), print)
        (out, err), (other, _) = (process.communicate(timeout=180) for process in processes)
    assert ([process.returncode for process in processes], other) == ([0, 0], ""), err
    assert json.loads(out)["loss"] == pytest.approx(alone["loss"], rel=1e-5)
    one, two = (read_tensors(jaxllm.export(tmp_path / name, tmp_path / f"{name}-hf")) for name in ("one", "two"))
    for name in one:
        assert_close(two[name], one[name].astype(float))


@pytest.mark.parametrize("victim", [0, 1])
def test_killing_one_ends_the_other_with_a_message(plamo, tmp_path, victim):
    (tmp_path / "in.txt").write_text("abc\n" * 3000)
    flags = ["--mesh", "tp=4", "--max-batch-size", 4, "--host-timeout", 20, "--prompt-file", tmp_path / "in.txt"]
    with started(*[[*GENERATE, plamo, *flags, "--max-new-tokens", 8]] * 2, swapped=bool(victim)) as processes:
        assert select.select([processes[0].stdout], [], [], 180)[0], "nothing was generated"
        processes[victim].kill()
        _, err = processes[1 - victim].communicate(timeout=120)
    assert processes[1 - victim].returncode != 0
    assert "another host was lost" in err or "another task died" in err
    assert "Traceback" not in err


TALKING = """
import collections, sys, types
from jaxllm.devices import hosts

hosts.init_hosts(sys.argv[2], int(sys.argv[4]), own := int(sys.argv[6]))
client, calls = hosts._joined().client, collections.Counter()


class Counting:
    def __getattr__(self, name):
        calls[name] += 1
        return getattr(client, name)


hosts._joined = lambda: types.SimpleNamespace(client=Counting(), process_id=own, num_processes=3)
assert hosts.gather(own) == [0, 1, 2]
assert [hosts.broadcast([own, n]) for n in range(600)] == [[0, n] for n in range(600)]
print(calls.total())
assert not hosts.on_any_host("tired", False)
hosts.gather(None)
hosts.on_any_host("tired", own == 2)
hosts.gather(None)
assert own or (hosts.on_any_host("tired", False) and len(client.key_value_dir_get("jaxllm/main")) <= 4)
"""


def test_a_host_makes_one_call_for_a_broadcast_and_two_for_a_gather():
    results = run(*[["-c", TALKING]] * 3, total=3)
    assert [code for *_, code in results] == [0] * 3, results
    gathers = 1 + 600 // 256
    assert [int(out.split()[-1]) for out, *_ in results[1:]] == [600 + 2 * gathers] * 2


def test_a_missing_host_is_named_as_the_cause(plamo):
    ((_, err, code),) = run([*GENERATE, plamo, "abc", "--host-timeout", 1])
    assert (code, "Not every host joined within 1 s" in err) == (1, True)


def test_a_refusal_on_one_host_ends_both(plamo, tmp_path):
    results = run([*GENERATE, plamo, "abc"], [*GENERATE, tmp_path, "abc"])
    assert [(code, "has no config.json" in err) for _, err, code in results] == [(1, True)] * 2
    assert "On host 1" in results[0][1]


@pytest.mark.exhaustive
def test_hosts_that_differ_are_refused(plamo):
    results = run(*([*GENERATE, plamo, "abc", "--temperature", value] for value in (0, 1)))
    assert [(code, "Host 1 differs" in err) for _, err, code in results] == [(1, True)] * 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(("host", 2, 0), "and a port"), (("127.0.0.1:1", 2, 2), "process_id"), (("127.0.0.1:1", 0, 0), "num_processes")],
)
def test_bad_arguments(arguments, message):
    with refused(message):
        jaxllm.init_hosts(*arguments)


def test_process_0_serves_and_a_signal_to_the_other_ends_both(plamo, expected):
    command = [
        "-m",
        "jaxllm",
        "serve",
        plamo,
        "--mesh",
        "dp=2,tp=2",
        "--max-length",
        32,
        "--max-batch-size",
        2,
        "--port",
        0,
    ]
    with started(command, command, swapped=True) as processes:
        client, options = client_of(processes[0]), {"model": str(plamo), "extra_body": {"ignore_eos": True}}
        client.completions.create(prompt="a", max_tokens=30, n=8, stream=True, **options).close()
        reply = client.completions.create(prompt=PROMPTS, max_tokens=8, temperature=0, **options)
        assert [choice.text for choice in reply.choices] == [completion.text for completion in expected]
        processes[1].terminate()
        assert [process.wait(30) for process in processes] == [0, 0]
