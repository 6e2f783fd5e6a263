"""Scores of a real model against transformers: directly, through lm-eval, and through lm-eval and the server."""

import json
from pydoc_data.topics import topics

import numpy as np
import pytest

from jaxllm.analysis import perplexity
from tests.support.server import KEY, serving

pytestmark = pytest.mark.peer
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
FACTS = {"The capital of France is": "Paris", "Ice is frozen": "water", "Two plus two is": "four", "Cats say": "meow"}
TASKS = {
    "choice": {"output_type": "multiple_choice", "doc_to_choice": list(FACTS.values()), "doc_to_target": "number"},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "question"},
    "free": {"output_type": "generate_until", "generation_kwargs": {"until": [".", ","], "max_gen_toks": 5}},
}


@pytest.fixture(scope="module")
def peer():
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype="float32")


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    rows = ({"question": question, "answer": answer, "number": n} for n, (question, answer) in enumerate(FACTS.items()))
    (folder / "facts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    files = {"data_files": {"test": str(folder / "facts.jsonl")}, "cache_dir": str(folder / "cache")}
    shared = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test", "doc_to_text": "question"}
    for name, own in TASKS.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, "doc_to_target": "answer"} | shared | own))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)  # or it reports each load to a counter
        yield folder


def evaluate(tasks, model, /, **arguments):
    import lm_eval
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=tasks, include_defaults=False)
    return lm_eval.simple_evaluate(model, arguments, tasks=list(TASKS), task_manager=manager, bootstrap_iters=0)


@pytest.fixture(scope="module")
def expected(tasks, peer):
    from lm_eval.models.huggingface import HFLM

    return evaluate(tasks, HFLM(peer, tokenizer=SMOLLM, device="cpu"))


def check(actual, expected):
    for name in TASKS:
        ours, theirs = ([sample["filtered_resps"] for sample in x["samples"][name]] for x in (actual, expected))
        assert ours == theirs if name == "free" else np.allclose(ours, theirs, rtol=1e-3, atol=0)


def test_perplexity_and_the_registered_model(run, peer, tasks, expected, tmp_path):
    import torch

    import jaxllm.harness

    check(evaluate(tasks, "jaxllm", pretrained=SMOLLM, dtype="float32", mesh="tp=1", max_length=256), expected)
    tokenizer = jaxllm.load_tokenizer(SMOLLM)
    (tmp_path / "a.txt").write_text(text := topics["assert"] + topics["break"])
    windows = [torch.tensor([ids]) for ids in perplexity.windows(tokenizer, text, 256)]
    with torch.inference_mode():
        nats = sum(peer(ids, labels=ids).loss.item() * (ids.shape[1] - 1) for ids in windows)
    flags = ("--dtype", "float32", "--mesh", "tp=1", "--max-length", 256, "--tasks", tasks / "rolling.yaml", "--json")
    report = json.loads(run("eval", SMOLLM, tmp_path / "a.txt", *flags)[1])
    assert report["tokens"] == len(tokenizer.encode(text)) - 1 > 256
    assert report["perplexity"] == pytest.approx(np.exp(nats / report["tokens"]), rel=1e-3)
    wanted = expected["results"]["rolling"]["word_perplexity,none"]
    assert report["tasks"]["rolling"]["word_perplexity"] == pytest.approx(wanted, rel=1e-3)


def test_lm_eval_through_the_server(tasks, expected, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving(SMOLLM, "--dtype", "float32", "--max-length", 256, "--max-batch-size", 1, "--model-name", SMOLLM) as (
        _,
        client,
    ):
        options = {"model": SMOLLM, "base_url": f"{client.base_url}completions", "max_length": 256}
        check(evaluate(tasks, "local-completions", **options), expected)


@pytest.mark.exhaustive
def test_verify_against_transformers(run):
    code, out, _ = run("verify", SMOLLM, "--mesh", "tp=1", "--against", "transformers")
    assert (code, ["transformers", "ok"] in [line.split()[:2] for line in out.splitlines()]) == (0, True)


def test_8_bits_raise_perplexity_by_little(run, tmp_path):
    (tmp_path / "a.txt").write_text(topics["types"][:12000])
    flags = (tmp_path / "a.txt", "--dtype", "bfloat16", "--mesh", "tp=1", "--max-length", 1024, "--json")
    plain, fp8, w8a8 = (
        json.loads(run("eval", SMOLLM, *flags, *own)[1])["perplexity"]
        for own in ([], ["--quantize", "fp8"], ["--quantize", "w8a8"])
    )
    assert fp8 < 1.02 * plain
    assert w8a8 < 1.03 * plain
