"""Shorthand for comparing with transformers, which is imported only when it is used."""

import numpy as np

from checkpoints_convert.mapping import tensor_shapes
from jaxllm.checkpoints.mapping import tensor_mapping
from jaxllm.checkpoints.opening import open_source
from tests.support.checkpoints import read_tensors


def plain_model(folder):
    import torch
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def logits(model, ids):
    import torch

    return model.eval()(torch.tensor(ids)).logits.detach().numpy()


def as_tensors(gradients, source):
    """By the source's tensor names, with fused ones joined again."""
    leaves = tensor_mapping(open_source(source).description)
    tensors = {name: np.zeros(shape) for name, shape in tensor_shapes(leaves).items()}
    for leaf in leaves:
        value = np.asarray(gradients.get(leaf.path.removeprefix("params."), np.zeros(leaf.shape)))
        covering = leaf.view.covering(tuple(slice(0, size) for size in leaf.part_shape))
        for entry, name in leaf.entries():
            leaf.view.picked(tensors[name][covering])[...] = value[entry]
    return tensors


def saved_gradients(model, folder):
    """By the published names, under which transformers saves experts that it holds fused. The model is spoiled."""
    for parameter in model.parameters():
        parameter.data = parameter.grad
    for buffer in model.buffers():  # which are not trained
        buffer.zero_()
    model.save_pretrained(folder)
    return read_tensors(folder)
