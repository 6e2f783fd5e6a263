"""Whole models over pools of pages, against their plain pass."""

import jax
import numpy as np
import pytest

import jaxllm
from jaxllm.devices.page_layout import page_layout
from jaxllm.devices.sharding import on_mesh
from jaxllm.functional import run_chunk
from jaxllm.model.cache import allocate, pool_shapes
from jaxllm.model.decoder import Pictures
from tests.support import pages
from tests.support.checkpoints import GEMMA, PLAMO, random_ids
from tests.support.models import assert_close, with_kernels
from tests.support.routed import DEEPSEEK, GPT_OSS
from tests.support.small_gemma import SMALL_GEMMA

TOTAL, PAGE_SIZE, WIDTHS = 22, 4, (8, 1)
EACH = -(-TOTAL // PAGE_SIZE)  # the pages of a sequence


@jax.jit
def step(model, pools, *inputs):
    hidden, pools = run_chunk(model, pools, *inputs)
    return model.logits(hidden), pools


def check_model(model, image=None):
    """Each group of devices that splits the batch has three sequences, and its own pages of each kind."""
    rng, groups, length = np.random.default_rng(0), model.backend.mesh.shape["dp"], TOTAL + WIDTHS[0]
    ids = random_ids(groups * pages.SEQUENCES, length).reshape(groups, pages.SEQUENCES, length)
    ids[:, -1, : 2 * PAGE_SIZE] = ids[:, 0, : 2 * PAGE_SIZE]
    ahead, images = pages.ahead_in(image, length), None
    if image:
        in_image = np.where(np.isin(np.arange(length), image), ahead, -1)
        images = Pictures(
            rng.normal(size=(*ids.shape, model.spec.dim)).astype("f"), np.broadcast_to(in_image, ids.shape)
        )
    whole = jax.tree.map(np.concatenate, (ids, images))
    expected = np.asarray(jax.jit(type(model).__call__)(model, *whole)).reshape(*ids.shape, -1)

    count = pages.SEQUENCES * EACH
    layout, model = page_layout(model.spec), with_kernels(model, page_size=PAGE_SIZE)
    owners = [[pages.Pool(count, PAGE_SIZE, kind.window, rng) for _ in range(groups)] for kind in layout.kinds]
    # The frames of a page lie `count` apart, after those of the earlier kinds.
    ends = count * np.cumsum([kind.frames for kind in layout.kinds])
    pools = allocate(pool_shapes(model, [groups * ends[-1]] * len(layout.pools)))
    for width, entries, shares in pages.steps(rng, TOTAL, PAGE_SIZE, WIDTHS, image):
        tables = []
        for by_group, kind, end in zip(owners, layout.kinds, ends, strict=True):
            for owner in by_group if shares else ():
                owner.share(0, pages.SEQUENCES - 1, 2 * PAGE_SIZE)
            own = [owner.table(entries, pages.ends_of(entries, ahead), pages.ENTRIES * EACH) for owner in by_group]
            table = jax.tree.map(lambda *parts: np.concatenate(parts), *own)
            tables.append(table._replace(pages=table.pages + end - count * np.arange(1, kind.frames + 1)[:, None]))

        def fed(x, entries=entries, width=width):
            return np.concatenate([pages.pieces(own, entries, width) for own in x])

        span, shown = pages.span_of(entries * groups, TOTAL), jax.tree.map(fed, images) if width > 1 else None
        with on_mesh(model.backend.mesh):
            logits, pools = step(model, pools, fed(ids), span, shown, tables)
        is_real = np.arange(width) < span.lengths[:, None]
        assert_close(np.asarray(logits)[is_real], fed(expected)[is_real])


def tiny(config, mesh="tp=1"):
    return jaxllm.random_model(config, dtype="float32", mesh=mesh, max_length=32).model


@pytest.mark.parametrize("config", [SMALL_GEMMA, GPT_OSS, DEEPSEEK], ids=["shared caches", "sinks", "latent"])
def test_families(config):
    check_model(tiny(config))


def test_an_image_may_lie_in_several_entries():
    check_model(tiny(GEMMA | {"use_bidirectional_attention": "vision"}), image=range(9, 20))


@pytest.mark.parametrize("kernels", [{}, {"attention": ("dense",)}, {"writes_whole_pages": True}], ids=str)
def test_on_eight_devices(kernels):
    check_model(with_kernels(tiny(PLAMO, "dp=2,tp=4"), **kernels))
