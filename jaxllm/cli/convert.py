"""`jaxllm convert` and `jaxllm export`."""

from typing import Annotated

from typer import Argument, Option

import jaxllm
from jaxllm.cli.flags import Model, Revision, Window
from jaxllm.cli.process import stay_on_cpu

Target = Annotated[str, Argument(help="The folder or bucket path to create. It appears whole or not at all.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace a checkpoint that is already there.")]


def convert(
    source: Model,
    target: Target,
    revision: Revision = None,
    window: Window = None,
    overwrite: Overwrite = False,
) -> None:
    """Convert PyTorch safetensors to an Orbax checkpoint."""
    stay_on_cpu()
    print(jaxllm.convert(source, target, revision=revision, window=window, overwrite=overwrite))


def export(
    source: Model,
    target: Target,
    revision: Revision = None,
    window: Window = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a checkpoint back as a Hugging Face folder."""
    stay_on_cpu()
    print(jaxllm.export(source, target, revision=revision, window=window, overwrite=overwrite))
