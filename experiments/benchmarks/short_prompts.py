"""Prefill of 64 short prompts on a CPU: one prompt a step, against several with the shapes that accelerators use."""

import argparse
import statistics
from dataclasses import replace
from unittest import mock

from jax.sharding import Mesh

import jaxllm
from jaxllm.analysis.bench import random_prompts, timed_run
from jaxllm.kernels import choose
from jaxllm.kernels.backend import Backend

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--tokens", type=int, default=40, help="The length of each prompt.")
parser.add_argument("--rounds", type=int, default=3)
args = parser.parse_args()


def load_with_steps_of(chip: Backend, *, shared: bool) -> jaxllm.LanguageModel:
    """The CPU's kernels, with the shapes of another chip's prefill steps."""

    def backend(mesh: Mesh) -> Backend:
        shapes = chip.shared_prefills if shared else ()
        return replace(choose.preferred_backend(mesh), prefill_chunks=chip.prefill_chunks, shared_prefills=shapes)

    with mock.patch("jaxllm.engine.placement.preferred_backend", backend):
        return jaxllm.load(args.model, mesh="tp=1", max_batch_size=64, max_length=args.tokens + 8)


mesh = jaxllm.random_model("plamo3-tiny", mesh="tp=1").mesh
models = {
    "One prompt a step": load_with_steps_of(choose.tpu_backend(mesh), shared=False),
    "A TPU's steps": load_with_steps_of(choose.tpu_backend(mesh), shared=True),
    "A GPU's steps": load_with_steps_of(choose.gpu_backend(mesh, 9.0), shared=True),
    "A CPU's steps": load_with_steps_of(choose.preferred_backend(mesh), shared=True),
}
seconds: dict[str, list[float]] = {name: [] for name in models}
for seed in range(args.rounds):
    for name, lm in models.items():
        lm._engine.compile()
        seconds[name].append(timed_run(lm, random_prompts(lm, 64, args.tokens, seed), 0)["prefill"])
medians = {name: statistics.median(own) for name, own in seconds.items()}
for name, lm in models.items():
    steps, ratio = lm._engine.statistics.prefill_steps // args.rounds, medians["One prompt a step"] / medians[name]
    print(f"{name}: {steps} steps in {medians[name]:.2f} s, a ratio of {ratio:.2f}.")
