"""A kernel that fails at a real shape, and the user's say in kernels and compiler options."""

import warnings
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxllm
from jaxllm import functional, training
from jaxllm.devices.sharding import build_mesh
from jaxllm.kernels import attention_pallas, attention_splash, choose, grouped_megablox, trials
from jaxllm.kernels.fallback import FallbackJit
from tests.support.checkpoints import EXPERTS, GEMMA, LLAMA, random_ids
from tests.support.faults import failing, like_pallas, with_pallas
from tests.support.full_size import trace_step
from tests.support.models import assert_close, cached_logits, refused, with_kernels

IDS = random_ids(2, 6)
GRAPHS = "xla_gpu_enable_command_buffer"


def tiny(config=LLAMA, **changes):
    options = {"dtype": "float32", "mesh": "tp=1", "max_length": 16, "max_batch_size": 1}
    return jaxllm.random_model(config | {"num_hidden_layers": 1} | changes, **options)


@pytest.fixture(scope="module")
def sound():
    return tiny()


@pytest.fixture
def broken(monkeypatch, request):
    """Its TPU kernels do not compile. It has skipped their trials, as if they had passed."""
    monkeypatch.setattr(attention_pallas, "attend", like_pallas("compiling"))
    monkeypatch.setattr(attention_splash, "attend", lambda queries, *_, **__: failing("tracing", queries))
    lm = tiny()
    lm.model.backend = with_pallas(lm.model.backend, request.node.name, "splash", "dense")
    return lm


def falls_back(kernel):
    return pytest.warns(RuntimeWarning, match=f"the {kernel} kernel failed to compile. JAXLLM_SKIP_KERNELS={kernel} ")


@pytest.mark.warm_up
def test_the_engine_falls_back(sound, broken):
    options = {"max_new_tokens": 4, "ignore_eos": True}
    with falls_back("pallas"):
        broken._engine.compile()
    assert broken.generate([3, 4, 5], **options).token_ids == sound.generate([3, 4, 5], **options).token_ids


def test_prefill_falls_back_once_and_keeps_its_cache(sound, broken):
    with falls_back("pallas"):
        assert_close(cached_logits(broken.model, IDS, 4), sound.logits(IDS)[:, 3:])
    with warnings.catch_warnings(action="error"):
        assert_close(cached_logits(broken.model, IDS, 4), sound.logits(IDS)[:, 3:])


def test_scoring_falls_back(sound, broken):
    with falls_back("pallas"):
        assert_close(broken.logits(IDS), sound.logits(IDS))
    batch = {"input_ids": IDS}
    with falls_back("splash"):
        assert_close(training.token_logprobs(broken.model, batch), training.token_logprobs(sound.model, batch))


def test_training_falls_back(sound, broken):
    optimizer, batch = optax.sgd(1.0), {"input_ids": IDS}
    step = training.make_step(optimizer)
    expected, _ = step(training.init_state(sound, optimizer), batch)
    state = replace(training.init_state(sound, optimizer), backend=broken.model.backend)
    with falls_back("splash"):
        state, _ = step(state, batch)
    for path, value in expected.params.items():
        assert_close(state.params[path], value)


def test_two_kernels_are_left_out_together(broken, monkeypatch):
    monkeypatch.setattr(grouped_megablox, "product", lambda x, *_, **__: failing("tracing", x))
    lm = tiny(GEMMA | EXPERTS, layer_types=["full_attention"])
    expected = lm.logits(IDS)
    lm.model.backend = replace(broken.model.backend, attention=("pallas",), experts=("megablox",))
    with pytest.warns(RuntimeWarning, match="JAXLLM_SKIP_KERNELS=pallas,megablox "):
        assert_close(lm.logits(IDS), expected)


@pytest.mark.parametrize("stage", ["tracing", "compiling", "running"])
def test_a_failure_that_is_no_kernels_is_raised(broken, stage):
    program = FallbackJit(lambda _, x: failing(stage, x))
    with warnings.catch_warnings(action="error"), pytest.raises(Exception, match=r"no tiling|out_of_vmem|by zero"):
        program(broken.model, jnp.ones(2)).block_until_ready()


def test_a_loaded_model_does_not_score_with_a_wrong_splash(sound, monkeypatch):
    monkeypatch.setattr(attention_splash, "attend", lambda queries, *_, **__: queries)
    backend = replace(sound.model.backend, attention=("splash",))
    with pytest.warns(RuntimeWarning, match="splash kernel failed: it differs"):
        assert trials.checked_backend(backend, sound.model.spec, jnp.float32).attention == ()


def test_a_switch_leaves_kernels_out(monkeypatch):
    mesh = build_mesh({}, jax.devices())
    monkeypatch.setenv("JAXLLM_SKIP_KERNELS", "pallas, megablox,mosaic,fp8,dequant")
    assert choose.tpu_backend(mesh).kernels == ("splash",)
    assert choose.gpu_backend(mesh, 9.0).kernels == ("dense", "cudnn", "chosen", "all", "int8")
    monkeypatch.setenv("JAXLLM_SKIP_KERNELS", "palas")
    with refused("JAXLLM_SKIP_KERNELS takes pallas, .* not 'palas'"):
        choose.tpu_backend(mesh)


def test_only_decode_and_the_engine_have_collectives_in_their_graphs(monkeypatch):
    gpu = choose.gpu_backend(build_mesh({"tp": 2}, jax.devices()), 9.0)
    assert GRAPHS not in dict(gpu.compiler_options)  # which training and the vision tower take
    model = with_kernels(
        tiny().model, compiler_options=gpu.compiler_options, decode_only_options=gpu.decode_only_options
    )
    graphs = {}

    def jit(function, real=jax.jit, **options):
        graphs[function.__name__] = options.get("compiler_options", {}).get(GRAPHS, "")
        return real(function, **options)

    monkeypatch.setattr(jax, "jit", jit)
    monkeypatch.setattr(functional, "_jitted", functional._jitted.__wrapped__)
    trace_step(model, 8)
    cached_logits(model, np.ones((1, 2), int), 1)
    assert [name for name, kinds in graphs.items() if "COLLECTIVES" in kinds] == ["forward", "decode"]
    assert graphs["prefill"] == ""


@pytest.mark.parametrize("where", ["XLA_FLAGS", "LIBTPU_INIT_ARGS", "a file"])
def test_a_users_flag_wins_over_each_option(monkeypatch, tmp_path, where):
    mesh = build_mesh({"tp": 2}, jax.devices())

    def options():
        return dict(choose.gpu_backend(mesh, 9.0).decode_options + choose.tpu_backend(mesh).decode_options)

    ours = options()
    assert GRAPHS in ours
    for name in ours:
        flags = f"--{name}_and_more=1 --xla_dump_to=/a/--{GRAPHS}\n--{name}="
        (tmp_path / "flags").write_text(flags)
        monkeypatch.setenv(*(("XLA_FLAGS", str(tmp_path / "flags")) if where == "a file" else (where, flags)))
        assert options().keys() == ours.keys() - {name}
