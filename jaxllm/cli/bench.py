"""`jaxllm bench`."""

import json
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import jaxllm
from jaxllm.cli.flags import DRAFTING, HOSTS, LOADING, AsJson, with_flags
from jaxllm.cli.process import join_hosts, note
from jaxllm.errors import JaxLLMError, positive_int

if TYPE_CHECKING:
    from jaxllm.language_model import LanguageModel

_COLUMNS = {
    "Batch": "{batch_size}",
    "Context": "{context}",
    "First token, s": "{first_token_seconds:.3f}",
    "Prefill/s": "{prefill_tokens_per_second:,.0f}",
    "of FLOP rate": "{prefill_flop_share:.0%}",
    "Decode/s": "{decode_tokens_per_second:,.1f}",
    "of bandwidth": "{decode_bandwidth_share:.0%}",
}
_OVER_THE_CEILING = (
    "A share is over 100%, so do not trust it. Either the machine was busier while its own rates were measured, "
    "or the model is small enough to stay in the processor's cache."
)


@with_flags(
    loading={k: v for k, v in (LOADING | DRAFTING).items() if k not in ("max_length", "max_batch_size")}, joining=HOSTS
)
def bench(
    model: Annotated[str, Argument(help="A checkpoint or hub id; or a preset or config file, for random weights.")],
    *,
    batch_sizes: Annotated[str, Option(help="Separated by commas.")] = "1,8",
    contexts: Annotated[str, Option(help="Prompt lengths, separated by commas.")] = "512",
    new_tokens: Annotated[int, Option(help="Decode steps to time after each prompt.")] = 32,
    rounds: Annotated[int, Option(help="Each figure is the median of this many runs.")] = 3,
    profile: Annotated[Path | None, Option(help="Write a trace of each case here, for XProf or Perfetto.")] = None,
    as_json: AsJson = False,
    loading: dict[str, Any],
    joining: dict[str, Any],
) -> None:
    """Measure prefill and decode, and the share that they reach of this device's own rates."""
    sizes, lengths = _numbers("--batch-sizes", batch_sizes), _numbers("--contexts", contexts)
    longest = max(lengths) + positive_int("new_tokens", new_tokens) + 1
    positive_int("rounds", rounds)
    try:
        if profile:
            profile.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise JaxLLMError(f"Cannot write a trace in {profile}: {error.strerror}.") from None
    import jax

    from jaxllm.analysis import bench as measure
    from jaxllm.devices.mesh_rules import spell_sizes

    join_hosts(joining)
    start = time.perf_counter()
    try:
        lm = _load(model, loading | {"max_length": longest, "max_batch_size": max(sizes)})
    except JaxLLMError as error:
        hint = " Here, --contexts and --new-tokens set max_length, and --batch-sizes sets max_batch_size."
        raise JaxLLMError(f"{error}{hint if 'max_length' in str(error) else ''}") from None
    jax.block_until_ready(lm.model)
    load_seconds = time.perf_counter() - start
    measure.timed_run(lm, measure.random_prompts(lm, max(sizes), 2, seed=0), min(new_tokens, 2))  # it compiles
    runs = {}
    for case in ((size, length) for length in lengths for size in sizes):
        note("Batch {}, context {}".format(*case))
        runs[case] = measure.median_run(lm, *case, new_tokens, rounds)
        if profile:
            with jax.profiler.trace(profile / "batch{}-context{}".format(*case), create_perfetto_trace=True):
                measure.timed_run(lm, measure.random_prompts(lm, *case, seed=rounds), new_tokens)
    peak, rates = measure.peak_memory(lm), measure.device_rates(lm)  # in this order, since the second takes memory
    report = {
        "model": model,
        "weights": lm.model.storage.narrow_weights or lm.model.dtype.name,
        "device": lm.mesh.local_devices[0].device_kind,
        "mesh": spell_sizes(lm.mesh.shape),
        "attention": lm.model.backend.attention_name,
        "load_seconds": load_seconds,
        "compile_seconds": lm._engine.statistics.compile_seconds,
        "peak_memory_bytes": peak,
        **rates,
        "cases": [measure.case_figures(lm, *case, new_tokens, seconds, rates) for case, seconds in runs.items()],
    }
    if any(case[share] > 1 for case in report["cases"] for share in ("prefill_flop_share", "decode_bandwidth_share")):
        note(_OVER_THE_CEILING)
    print(json.dumps(report) if as_json else _as_text(report))


def _numbers(flag: str, text: str) -> list[int]:
    if not all(word.strip().isdecimal() and int(word) for word in text.split(",")):
        raise JaxLLMError(f"{flag} takes positive integers, like 1,8, not {text!r}.")
    return [int(word) for word in text.split(",")]


def _load(model: str, loading: dict[str, Any]) -> "LanguageModel":
    from jaxllm.families.presets import is_preset

    if not (is_preset(model) or (model.endswith(".json") and Path(model).is_file())):
        return jaxllm.load(model, **loading)
    if given := sorted(loading.keys() & {"revision", "base"}):
        raise JaxLLMError(f"--{given[0]} applies to checkpoints, and {model} has random weights.")
    return jaxllm.random_model(model, **loading)


def _as_text(report: dict[str, Any]) -> str:
    rows = [[text.format(**case).rjust(len(name)) for name, text in _COLUMNS.items()] for case in report["cases"]]
    lines = [
        "{model} in {weights} on {device}, mesh {mesh}, {attention} attention".format(**report),
        f"Load {report['load_seconds']:.1f} s, compile {report['compile_seconds']:.1f} s, "
        f"peak memory {report['peak_memory_bytes'] / 2**30:.2f} GiB",
        f"Measured here: {report['bytes_per_second'] / 1e9:,.0f} GB/s, {report['flops_per_second'] / 1e9:,.0f} GFLOP/s",
    ]
    return "\n".join([*lines, *("  ".join(row) for row in (_COLUMNS, *rows))])
