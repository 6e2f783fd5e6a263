"""From a router's scores to each token's experts, and to the share that each has in its output."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, Int

from jaxllm.spec import ExpertsSpec, SigmoidRouting

Scores = Float32[Array, "batch time experts"]
Routes = tuple[Int[Array, "batch time active"], Float32[Array, "batch time active"]]


def route_by_softmax(scores: Scores, spec: ExpertsSpec) -> Routes:
    best, chosen = jax.lax.top_k(scores, spec.active)
    scale = spec.score_scale
    if spec.shares_sum_to_one:
        # A softmax over the best equals one over all, cut to the best and rescaled to sum 1.
        return chosen, jax.nn.softmax(best * scale)
    return chosen, jnp.exp(best * scale - jax.nn.logsumexp(scores * scale, axis=-1, keepdims=True))


def route_by_sigmoid(scores: Scores, choice_bias: Float32[Array, " experts"], spec: ExpertsSpec) -> Routes:
    routing = spec.sigmoid_routing
    assert routing
    sigmoids = jax.nn.sigmoid(scores * spec.score_scale)
    _, chosen = jax.lax.top_k(_in_best_groups(sigmoids + choice_bias, routing), spec.active)
    shares = jnp.take_along_axis(sigmoids, chosen, axis=-1, mode="promise_in_bounds")
    if spec.shares_sum_to_one:
        shares /= shares.sum(axis=-1, keepdims=True) + 1e-20  # all of the sigmoids may be 0
    return chosen, shares * routing.share_scale


def _in_best_groups(scores: Scores, routing: SigmoidRouting) -> Scores:
    """The scores in the other groups become minus infinity, since a biased score can be below 0."""
    if routing.kept_groups == routing.groups:
        return scores
    grouped = scores.reshape(*scores.shape[:-1], routing.groups, -1)
    of_groups = jax.lax.top_k(grouped, 2)[0].sum(axis=-1)
    _, kept = jax.lax.top_k(of_groups, routing.kept_groups)
    is_kept = (kept[..., None, :] == jnp.arange(routing.groups)[:, None]).any(axis=-1)
    return jnp.where(is_kept[..., None], grouped, -jnp.inf).reshape(scores.shape)
