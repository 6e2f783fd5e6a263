"""Weight decay on PLaMo's offset norms against folded ones.

A gain is `c + w`. Decaying the stored `w` pulls the gain to `c`. Folding `c` into the weight and decaying that pulls
the gain to 0, which switches the layer off. The gradients are the same, so folding is emulated in the decay alone.
"""

from typing import Any

import optax
from plots import draw
from python_text import byte_batches

import jaxllm
from jaxllm import training

STEPS, RATE = 150, 1e-3
DECAY = 30.0  # on these gains alone, and strong enough to outweigh the gradient within the run
NORM, OFFSET = "post_attention_norm.weight", 0.2


def decay_of_gains(folded: float) -> optax.GradientTransformation:
    def update(updates: Any, params: Any) -> Any:
        return {path: x + DECAY * (params[path] + folded) * path.endswith(NORM) for path, x in updates.items()}

    return optax.stateless(update)


lm = jaxllm.random_model("plamo3-tiny")
curves: dict[str, dict[int, float]] = {}
for name, folded in (("offset", 0.0), ("folded", OFFSET)):
    optimizer = optax.chain(optax.scale_by_adam(), decay_of_gains(folded), optax.scale_by_learning_rate(RATE))
    state, step, curves[name] = training.init_state(lm, optimizer), training.make_step(optimizer), {}
    for number, batch in enumerate(byte_batches(STEPS, batch_size=4), 1):
        state, _ = step(state, batch)
        means = [float(value.mean()) for path, value in state.params.items() if path.endswith(NORM)]
        curves[name][number] = OFFSET + sum(means) / len(means)
    print(f"{name}: mean gain {curves[name][STEPS]:.3f}, where c is {OFFSET}")
draw(curves, "Mean gain of the norms after attention", "offset_norm_decay")
