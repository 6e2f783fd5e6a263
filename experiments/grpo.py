"""GRPO teaches a tiny random PLaMo 3 to count. Each round samples through the engine, from the weights in training."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from plots import draw

import jaxllm
from jaxllm import training

ROUNDS, UPDATES, GROUP, DIGITS, REPLY, CLIP = 60, 2, 8, 10, 4, 0.2
PROMPTS = np.repeat(np.arange(DIGITS), GROUP)[:, None]  # a group of replies goes on from each digit


def rewards_of(rows: np.ndarray) -> np.ndarray:
    """The share of a reply's digits that are one more than the digit before them."""
    return (np.diff(rows) % DIGITS == 1).mean(axis=1)


def grpo(model: jaxllm.Decoder, batch: dict[str, Any]) -> tuple[jax.Array, dict[str, jax.Array]]:
    ratios = jnp.exp(training.token_logprobs(model, batch)[:, 1:] - batch["sampled_logprobs"])
    advantages = batch["advantages"][:, None]
    gains = jnp.minimum(ratios * advantages, ratios.clip(1 - CLIP, 1 + CLIP) * advantages)
    return -gains.mean(), {"drift": jnp.abs(ratios - 1).max()}


overrides = {"vocab_size": DIGITS, "num_hidden_layers": 8}
lm = jaxllm.random_model("plamo3-tiny", overrides=overrides, max_length=16, max_batch_size=len(PROMPTS))
optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(5e-4))
state = training.init_state(lm, optimizer)
step = training.make_step(optimizer, loss=grpo)

curve, drifts = {}, []
for number in range(1, ROUNDS + 1):
    # This reads no disk and compiles nothing, and the engine starts with an empty KV cache.
    policy = lm.with_weights(state)
    # One seed for all would give a group one reply, so the samples are left unseeded.
    replies = policy.generate(list(PROMPTS), max_new_tokens=REPLY, temperature=1, ignore_eos=True, logprobs=0)
    rows = np.hstack([PROMPTS, [reply.token_ids for reply in replies]])
    rewards = rewards_of(rows).reshape(DIGITS, GROUP)
    advantages = (rewards - rewards.mean(axis=1, keepdims=True)) / (rewards.std(axis=1, keepdims=True) + 1e-6)
    batch = {
        "input_ids": rows,
        "advantages": advantages.ravel(),
        "sampled_logprobs": [reply.logprobs for reply in replies],
    }
    for update in range(UPDATES):
        state, metrics = step(state, batch)
        if update == 0:  # the weights are still those that sampled, so the engine and the loss must agree
            drifts.append(float(metrics["drift"]))
    curve[number] = float(rewards.mean())

print(f"The mean reward went from {curve[1]:.2f} to {curve[ROUNDS]:.2f}.")
print(f"The engine's probabilities and the loss's differed by at most {max(drifts):.1g} of their size.")
print("After 3 comes", lm.with_weights(state).generate([3], max_new_tokens=REPLY, ignore_eos=True).token_ids)
draw({"GRPO": curve}, "Mean reward", "grpo")
