"""AdamW against Muon, through the one training step, on a tiny PLaMo 3 that reads Python's library as bytes."""

import numpy as np
import optax
from plots import draw
from python_text import byte_batches

import jaxllm
from jaxllm import training

STEPS = 200
rate = optax.warmup_cosine_decay_schedule(0, 5e-3, 10, STEPS, 5e-4)
optimizers = {
    "AdamW": optax.adamw(rate, weight_decay=0.1, mask=training.decay_mask),
    # consistent_rms scales Muon's updates to the size of AdamW's, so that one learning rate suits both.
    "Muon": optax.contrib.muon(
        rate, weight_decay=0.1, consistent_rms=0.2, muon_weight_dimension_numbers=training.matrix_axes
    ),
}

lm = jaxllm.random_model("plamo3-tiny")
curves: dict[str, dict[int, float]] = {name: {} for name in optimizers}
for name, optimizer in optimizers.items():
    state, step = training.init_state(lm, optimizer), training.make_step(optimizer)
    for number, batch in enumerate(byte_batches(STEPS), 1):
        state, metrics = step(state, batch)
        curves[name][number] = float(metrics["loss"])
    print(f"{name}: mean loss of the last 20 steps {np.mean(list(curves[name].values())[-20:]):.3f}")
draw(curves, "Loss, nats a byte", "adamw_against_muon")
