"""An accelerator's shapes of steps, on a CPU."""

from dataclasses import replace

from jaxllm.engine import placement
from jaxllm.kernels import choose
from tests.support.gpu import gpu_settings
from tests.support.models import load

SETTINGS = {
    "tpu": lambda mesh: replace(choose.tpu_backend(mesh), attention=(), compiler_options=()),
    "gpu": gpu_settings,
}


def load_as(chip, source, monkeypatch, **options):
    with monkeypatch.context() as patch:
        patch.setattr(placement, "preferred_backend", SETTINGS[chip])
        return load(source, **options)
