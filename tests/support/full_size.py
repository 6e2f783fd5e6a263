"""Full-size models without values, and their programs. The mesh may be of TPUs that are not there."""

import jax
import jax.numpy as jnp
from jax.sharding import AbstractDevice, AbstractMesh, AxisType
from jaxllm.engine.step_shapes import Reach
from jaxllm.engine.steps import Vocabulary

from jaxllm import functional
from jaxllm.analysis.compiling import model_on_mesh, trace_training
from jaxllm.checkpoints.opening import open_config
from jaxllm.devices.costs import Workload
from jaxllm.devices.mesh_rules import MESH_AXES
from jaxllm.devices.page_layout import page_layout
from jaxllm.devices.sharding import sharding_for
from jaxllm.engine.runner import Program, Runner
from jaxllm.kernels.ring import Extent, PageTable, Span
from jaxllm.model.cache import cache_shapes, placeholder, pool_shapes
from jaxllm.model.decoder import Pictures
from jaxllm.model.vision import VisionTower
from jaxllm.spec.storage import PLAIN

ROWS = 8
MAX_LENGTH = 8192
PAGES = 1000  # no other axis has this size
DEVICE_KINDS = {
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


def runner_for(model, frames=PAGES, slots=ROWS):
    """`frames` is for each pool, on all the devices together."""
    runner, sizes = (
        Runner(model, slots, MAX_LENGTH, Vocabulary(model.spec.vocab_size, stop=frozenset({1})), {}),
        model.backend.mesh.shape,
    )
    runner.resize([frames // (sizes["dp"] * sizes["fsdp"])] * len(page_layout(model.spec).pools))
    return runner


def pools_of(model, frames=PAGES):
    return pool_shapes(model, [frames] * len(page_layout(model.spec).pools))


def program_of(model, kind, rows=1, width=1, pictures=False, longest=MAX_LENGTH):
    reads_pages = kind in ("prefill", "decode", "verify", "feed")
    reach = Reach(longest, rows * longest // model.backend.page_size) if reads_pages else Reach()
    return Program(kind, rows, width, pictures, reach)


def trace_engine(model, *program, **options):
    with _on_its_mesh(model):
        return runner_for(model).trace(program_of(model, *program, **options))


def paged_step(model, entries, width, pictures=False, pages=PAGES, longest=MAX_LENGTH, **options):
    """A forward pass over pages, and its arguments. Each table has room for the whole pool."""
    by_entry = _whole(model, (entries,))
    span = Span(by_entry, by_entry, by_entry, extent=Extent(longest))
    layout = page_layout(model.spec)
    pools = pools_of(model, pages)
    tables = [PageTable(_whole(model, (kind.frames, pages)), by_entry) for kind in layout.kinds]
    tokens = _whole(model, (entries, width))
    images = Pictures(_whole(model, (entries, width, model.spec.dim), model.dtype), tokens) if pictures else None
    step = jax.jit(functional.run_chunk, donate_argnums=1, **options)
    return step, (model, pools, tokens, span, images, tables)


def trace_paged(model, *shape, **sizes):
    step, arguments = paged_step(model, *shape, **sizes)
    with _on_its_mesh(model):
        return step.trace(*arguments)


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
