"""Direct preference optimisation teaches SmolLM2 to prefer short answers, through LoRA and a custom loss."""

from itertools import product
from typing import Any

import jax
import numpy as np
import optax
from plots import draw

import jaxllm
from jaxllm import training

STEPS, PAIRS, LENGTH, BETA = 20, 4, 32, 0.1
TRAINED = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Spain": "Madrid", "Egypt": "Cairo", "Peru": "Lima"}
TRAINED |= {"Norway": "Oslo", "Kenya": "Nairobi", "Cuba": "Havana", "Poland": "Warsaw", "Ireland": "Dublin"}
HELD_OUT = {"Germany": "Berlin", "Austria": "Vienna", "Greece": "Athens", "Portugal": "Lisbon"}
QUESTION = "<|im_start|>user\nWhat is the capital of {}?<|im_end|>\n<|im_start|>assistant\n"
PREFERRED, REJECTED = "{city}.<|im_end|>", "The capital of {country} is {city}.<|im_end|>"

lm = jaxllm.load("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32", max_length=64)


def pairs(capitals: dict[str, str]) -> dict[str, Any]:
    """Each preferred answer is followed by its rejected one. The frozen model's scores are the reference."""
    assert lm.tokenizer
    ids, mask = np.zeros((2, 2 * len(capitals), LENGTH), int)
    for row, ((country, city), answer) in enumerate(product(capitals.items(), (PREFERRED, REJECTED))):
        prompt = lm.tokenizer.encode(QUESTION.format(country))
        whole = prompt + lm.tokenizer.encode(answer.format(country=country, city=city), add_special_tokens=False)
        ids[row, : len(whole)] = whole
        mask[row, len(prompt) : len(whole)] = 1
    reference = np.sum(np.asarray(training.token_logprobs(lm.model, ids)) * mask, axis=1)
    return {"input_ids": ids, "loss_mask": mask, "reference": reference}


def dpo(model: jaxllm.Decoder, batch: dict[str, Any]) -> tuple[jax.Array, dict[str, jax.Array]]:
    scores = (training.token_logprobs(model, batch) * batch["loss_mask"]).sum(axis=1)
    rewards = BETA * (scores - batch["reference"])
    margins = rewards[0::2] - rewards[1::2]
    # DPO alone is content to make both answers unlikely, so a second term holds up the preferred one.
    loss = -jax.nn.log_sigmoid(margins).mean() - 0.2 * scores[0::2].mean()
    return loss, {"margin": margins.mean()}


optimizer = optax.adamw(2e-4, mask=training.decay_mask)
state = training.init_state(lm, optimizer, lora=training.Lora(8))
step = training.make_step(optimizer, loss=dpo)
data, held_out, rng = pairs(TRAINED), pairs(HELD_OUT), np.random.default_rng(0)
curves: dict[str, dict[int, float]] = {"Training": {}, "Held out": {}}
for number in range(1, STEPS + 1):
    chosen = rng.choice(len(TRAINED), PAIRS, replace=False)
    rows = (2 * chosen[:, None] + [0, 1]).ravel()
    state, metrics = step(state, {name: array[rows] for name, array in data.items()})
    curves["Training"][number] = float(metrics["margin"])
    if number % 5 == 0:
        curves["Held out"][number] = float(step.evaluate(state, held_out)["margin"])

prompts = [QUESTION.format(country) for country in HELD_OUT]
for name, model in (("Before", lm), ("After", lm.with_weights(state))):
    print(f"{name}:", [reply.text for reply in model.generate(prompts, max_new_tokens=12)])
print(f"The held-out margin is {curves['Held out'][STEPS]:.2f}.")
draw(curves, "Margin of the preferred answer's reward", "dpo")
