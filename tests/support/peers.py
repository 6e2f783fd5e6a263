"""Shorthand for comparing with transformers, which is imported only when it is used."""

import numpy as np

from jaxllm.checkpoints.mapping import tensor_mapping
from jaxllm.checkpoints.opening import open_source


def plain_model(folder):
    import torch
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def logits(model, ids):
    import torch

    return model.eval()(torch.tensor(ids)).logits.detach().numpy()


def as_tensors(gradients, source):
    """By the source's tensor names, with fused ones joined again."""
    parts = {}
    for leaf in tensor_mapping(open_source(source).description):
        value = np.asarray(gradients.get(leaf.path.removeprefix("params."), np.zeros(leaf.shape)))
        for name, layer in zip(leaf.tensors, value if leaf.stacked else [value], strict=True):
            parts.setdefault(name, []).append(layer)
    return {name: np.concatenate(each, axis=-2) if len(each) > 1 else each[0] for name, each in parts.items()}
