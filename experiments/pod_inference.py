"""Greedy generation on the functional layer. Run the same command on every host, or on one machine.

python experiments/pod_inference.py pfnet/plamo-3-nict-2604-31b-base "日本の首都は" "Once upon a time" --mesh tp=8
"""

import argparse
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

import jaxllm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("prompts", nargs="+")
parser.add_argument("--mesh", help="such as dp=2,tp=8; by default, the best over all devices")
parser.add_argument("--new-tokens", type=int, default=32)
parser.add_argument("--coordinator", help="this and the next two are detected on Cloud TPU and Slurm")
parser.add_argument("--num-processes", type=int)
parser.add_argument("--process-id", type=int)
args = parser.parse_args()

jaxllm.init_hosts(args.coordinator, args.num_processes, args.process_id)  # before anything touches a device

# Every host holds the whole batch, padded on the right.
tokenizer = jaxllm.load_tokenizer(args.model)
prompts = [tokenizer.encode(text) for text in args.prompts]
lengths = np.array([len(ids) for ids in prompts])
tokens = np.array([ids + [0] * (lengths.max() - len(ids)) for ids in prompts])
max_length = int(lengths.max()) + args.new_tokens

# Each host reads only the shards that its own devices hold.
model = jaxllm.load(args.model, mesh=args.mesh, max_length=max_length, max_batch_size=len(prompts)).model
cache = jaxllm.init_cache(model, len(prompts), max_length)
logits, cache = jaxllm.prefill(model, cache, tokens, lengths)


@jax.jit(donate_argnames="cache")
def continue_greedily(model: Any, cache: Any, logits: jax.Array) -> tuple[jax.Array, Any]:
    """All the steps in one program, so that the devices never wait for the host."""

    def step(carry: tuple[jax.Array, Any], _: None) -> tuple[tuple[jax.Array, Any], jax.Array]:
        chosen = carry[0][:, : tokenizer.vocab_size].argmax(axis=-1)
        return jaxllm.decode(model, carry[1], chosen), chosen

    (_, cache), chosen = jax.lax.scan(step, (logits, cache), length=args.new_tokens)
    return chosen.T, cache


replies, cache = continue_greedily(model, cache, logits)
replies = multihost_utils.process_allgather(replies, tiled=True)  # with dp, other hosts hold some of the rows
if jax.process_index() == 0:
    for text, ids in zip(args.prompts, replies.tolist(), strict=True):
        print(text + tokenizer.decode(ids[: ids.index(tokenizer.eos_id)] if tokenizer.eos_id in ids else ids))
