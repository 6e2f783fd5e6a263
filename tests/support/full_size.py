"""Full-size models without values, and their programs. The mesh may be of TPUs that are not there."""

import jax
import jax.numpy as jnp
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from jaxllm import functional
from jaxllm.analysis.compiling import model_on_mesh, trace_training
from jaxllm.checkpoints.opening import open_config
from jaxllm.checkpoints.source import forms_in
from jaxllm.devices.cache_size import CacheSize
from jaxllm.devices.costs import Workload
from jaxllm.devices.mesh_rules import MESH_AXES, batch_groups
from jaxllm.devices.page_layout import page_layout
from jaxllm.devices.sharding import sharding_for
from jaxllm.engine.buckets import Buckets
from jaxllm.engine.compiler import Compiler
from jaxllm.engine.runner import Program, Runner
from jaxllm.engine.sampling import Vocabulary
from jaxllm.model.cache import cache_shapes, placeholder, pool_shapes
from jaxllm.model.vision import VisionTower
from jaxllm.spec.storage import PLAIN, Forms, Storage

ROWS = 8
MAX_LENGTH = 8192
PAGES = 1000  # no other axis has this size
DEVICE_KINDS = {
    "v4": "TPU v4",
    "v5p": "TPU v5",
    "v5e": "TPU v5 lite",
    "v6e": "TPU v6 lite",
    "v7x": "TPU7x",
    "v7": "TPU7",
    "v8i": "TPU8i",
    "v8t": "TPU8t",
}


def abstract_tpus(chip="v6e", **sizes):
    device = AbstractDevice(device_kind=DEVICE_KINDS[chip], num_cores=1, platform="tpu")
    shape = tuple(sizes.get(axis, 1) for axis in MESH_AXES)
    return AbstractMesh(shape, MESH_AXES, (AxisType.Auto,) * len(shape), abstract_device=device)


def placed(config, mesh, dtype=jnp.bfloat16, storage=PLAIN):
    return model_on_mesh(open_config(config).spec, mesh, dtype, storage=storage)


def cache_of(model):
    return cache_shapes(model, ROWS, min(MAX_LENGTH, model.spec.context_length))


def _whole(model, shape, dtype=jnp.int32):
    return placeholder(shape, dtype, sharding_for(model.backend.mesh))


def _on_its_mesh(model):
    return jax.sharding.use_abstract_mesh(model.backend.mesh.abstract_mesh)


def trace_decode(model):
    """The jit is the one that `jaxllm.decode` calls, so what it donates is tested too."""
    jitted = functional._jitted(functional._decode, (), ())
    with _on_its_mesh(model):
        return jitted.trace(model, cache_of(model), _whole(model, (ROWS,)))


def trace_prefill(model):
    """`jaxllm.prefill` of every row to its whole length, which is a loop over chunks."""
    jitted = functional._jitted(functional._prefill, (), ("chunk_size",))
    inputs = (_whole(model, shape) for shape in ((ROWS, MAX_LENGTH), (ROWS,), ()))
    with _on_its_mesh(model):
        return jitted.trace(model, cache_of(model), *inputs, chunk_size=model.backend.prefill_chunks[-1])


def pools_of(model, frames=PAGES):
    return pool_shapes(model, [frames] * len(page_layout(model.spec).pools))


def buckets_of(model, slots=256, max_length=MAX_LENGTH, draft_tokens=0, image_tokens=0):
    """`slots` is for each group of devices."""
    return Buckets.of([model], CacheSize(None, 1, slots, max_length, None, None, 0), draft_tokens, image_tokens).all


def trace_engine(model, kind, size=0, frames=PAGES, slots=256, largest=None):
    """`frames` is for each pool, on all the devices together."""
    with _on_its_mesh(model):
        largest = largest or buckets_of(model, slots)[-1]
        runner = Runner([model], largest, slots, Vocabulary(model.spec.vocab_size), MAX_LENGTH, Compiler())
        runner.resize([frames // batch_groups(model.backend.mesh.shape)] * len(page_layout(model.spec).pools))
        return runner.definition(Program(kind, size)).trace()


def trace_step(model, tokens, *, prompts=False, images=False, frames=PAGES, slots=256, **options):
    """The engine's forward pass, in the smallest bucket for so many tokens of long sequences."""
    buckets = buckets_of(model, slots, image_tokens=tokens * images, **options)
    suited = [x for x in buckets if x.tokens >= tokens and x.has_images == images and (x.tiles or not prompts)]
    bucket = max((x for x in suited if x[:2] == suited[0][:2]), key=lambda x: (x.longest, x.listed))
    largest = buckets[-1]._replace(tokens=buckets[-1].tokens + 8)  # so that no weight has the shape of the output
    return trace_engine(model, "forward", bucket, frames, slots, largest)


def trace_training_step(model, config, lora=None):
    with _on_its_mesh(model):
        return trace_training(model, open_config(config), Workload(ROWS, 4096, train=True, lora=lora))


def trace_tower(model, config):
    """The vision tower, on an image of the default size."""
    tower = VisionTower(open_config(config).tower.spec, model.backend, model.dtype)
    inputs = (_whole(model, (2520, 768), jnp.uint8), _whole(model, (2520, 2)), _whole(model, ()))
    with _on_its_mesh(model):
        return jax.jit(VisionTower.__call__).trace(tower, *inputs)


def lower_for_tpu(traced):
    """This runs Pallas's lowering and Mosaic's verifier on each kernel, but not the TPU compiler."""
    return traced.lower(lowering_platforms=("tpu",))


def as_published(preset, **changes):
    """The storage of a preset with `changes` to its config. Every layer has every form, so any of them may be cut."""
    forms = forms_in(open_config(open_config(preset).portable_config | changes))
    by_name = {name: form for (_, name), form in forms.items()}
    layers = {layer for layer, _ in forms}
    return Storage(forms=Forms({(layer, name): form for layer in layers for name, form in by_name.items()}))
