"""`jaxllm convert` and `jaxllm export`."""

from typing import Annotated, Any

from typer import Argument, Option

import jaxllm
from jaxllm.cli.flags import HOSTS, Base, Model, Quantize, Revision, Window, with_flags
from jaxllm.cli.process import join_hosts, stay_on_cpu
from jaxllm.errors import blaming

Target = Annotated[str, Argument(help="The folder or bucket path to create. It appears whole or not at all.")]
_WRITING = {
    "revision": Revision,
    "window": Window,
    "base": Base,
    "dtype": Annotated[str | None, Option(help="bfloat16, float16 or float32. By default, each tensor keeps its own.")],
    "overwrite": Annotated[
        bool | None, Option("--overwrite", help="Replace a checkpoint there. Other files are kept.")
    ],
}


@with_flags(options=_WRITING | {"quantize": Quantize}, joining=HOSTS)
def convert(source: Model, target: Target, *, options: dict[str, Any], joining: dict[str, Any]) -> None:
    """Convert PyTorch safetensors to an Orbax checkpoint."""
    _start(joining, source, target, options)
    print(jaxllm.convert(source, target, **options))


_ADAPTER = Annotated[bool | None, Option("--adapter", help="Write a run's adapters alone, in PEFT's format.")]


@with_flags(options=_WRITING | {"adapter": _ADAPTER}, joining=HOSTS)
def export(source: Model, target: Target, *, options: dict[str, Any], joining: dict[str, Any]) -> None:
    """Write a checkpoint or a training run as a Hugging Face folder. Adapters are merged by default."""
    _start(joining, source, target, options)
    print(jaxllm.export(source, target, **options))


def _start(joining: dict[str, Any], *arguments: Any) -> None:
    """Only the first of a launcher's tasks writes, so no other may ask for something else."""
    stay_on_cpu()
    from jaxllm.devices import hosts

    join_hosts(joining)
    with blaming("For each task to write its own checkpoint, give --num-processes 1"):
        hosts.check_alike("its arguments", arguments)
