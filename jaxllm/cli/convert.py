"""`jaxllm convert` and `jaxllm export`."""

from typing import Annotated, Any

from typer import Argument, Option

import jaxllm
from jaxllm.cli.flags import Base, Model, Quantize, Revision, Window, with_flags
from jaxllm.cli.process import stay_on_cpu

Target = Annotated[str, Argument(help="The folder or bucket path to create. It appears whole or not at all.")]
_WRITING = {
    "revision": Revision,
    "window": Window,
    "base": Base,
    "dtype": Annotated[str | None, Option(help="bfloat16, float16 or float32. By default, each tensor keeps its own.")],
    "overwrite": Annotated[bool | None, Option("--overwrite", help="Replace a checkpoint that is already there.")],
}


@with_flags(options=_WRITING | {"quantize": Quantize})
def convert(source: Model, target: Target, *, options: dict[str, Any]) -> None:
    """Convert PyTorch safetensors to an Orbax checkpoint."""
    stay_on_cpu()
    print(jaxllm.convert(source, target, **options))


@with_flags(options=_WRITING)
def export(source: Model, target: Target, *, options: dict[str, Any]) -> None:
    """Write a checkpoint or a training run as a Hugging Face folder. Adapters are merged."""
    stay_on_cpu()
    print(jaxllm.export(source, target, **options))
