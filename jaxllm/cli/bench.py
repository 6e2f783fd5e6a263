"""`jaxllm bench`."""

import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import jaxllm
from jaxllm.cli.flags import DRAFTING, HOSTS, LOADING, AsJson, with_flags
from jaxllm.cli.process import join_hosts, note, show
from jaxllm.errors import JaxLLMError, positive_int
from jaxllm.progress import progress_bar

if TYPE_CHECKING:
    from jaxllm.analysis.traces import TraceRequest
    from jaxllm.language_model import LanguageModel

Report = dict[str, Any]
_COLUMNS = {
    "Batch": "{batch_size}",
    "Context": "{context}",
    "First token, s": "{first_token_seconds:.3f}",
    "Prefill/s": "{prefill_tokens_per_second:,.0f}",
    "of FLOP rate": "{prefill_flop_share:.0%}",
    "Decode/s": "{decode_tokens_per_second:,.1f}",
    "of bandwidth": "{decode_bandwidth_share:.0%}",
}
_LATENCIES = {
    "first_token_seconds": "To the first token",
    "between_tokens_seconds": "Between tokens",
    "per_token_seconds": "A token, over a reply",
}
_OVER_THE_CEILING = (
    "A share is over 100%, so do not trust it. Either the machine was busier while its own rates were measured, "
    "or the model is small enough to stay in the processor's cache."
)


def _case(text: str) -> Any:
    return Option(help=text, rich_help_panel="Prefill and decode apart (without --load)")


def _trace(text: str) -> Any:
    return Option(help=text, rich_help_panel="Under load")


_CASES = {
    "batch_sizes": Annotated[str | None, _case("Separated by commas. Default 1,8.")],
    "contexts": Annotated[str | None, _case("Prompt lengths, separated by commas. Default 512.")],
    "new_tokens": Annotated[int | None, _case("Decode steps to time after each prompt. Default 32.")],
    "rounds": Annotated[int | None, _case("Each figure is the median of this many runs. Default 3.")],
}
_TRAFFIC = {
    "load": Annotated[str | None, _trace("The trace of requests to run: chat, 1k1k, 8k1k or mixed.")],
    "requests": Annotated[int | None, _trace("How many. Default 1,000, or 300 of 8k1k. A CPU wants about 100.")],
    "concurrency": Annotated[int | None, _trace("Clients that each send one request after another. Default 256.")],
    "max_prompt_tokens": Annotated[int | None, _trace("Cut longer prompts, for a model with a short context.")],
    "url": Annotated[str | None, _trace("An OpenAI-compatible server to measure. MODEL is its name for the model.")],
    "api_key": Annotated[str | None, _trace("That server's key. Or better, set JAXLLM_BENCH_API_KEY.")],
}


@with_flags(cases=_CASES, traffic=_TRAFFIC, loading=LOADING | DRAFTING, joining=HOSTS)
def bench(
    model: Annotated[str, Argument(help="A checkpoint or hub id; or a preset or config file, for random weights.")],
    *,
    profile: Annotated[Path | None, Option(help="Write a profile of each run here, for XProf or Perfetto.")] = None,
    as_json: AsJson = False,
    cases: dict[str, Any],
    traffic: dict[str, Any],
    loading: dict[str, Any],
    joining: dict[str, Any],
) -> None:
    """Measure prefill and decode against this device's own rates or, with --load, throughput and latency."""
    _check_flags(cases, traffic, loading, joining | ({"profile": profile} if profile else {}))
    try:
        if profile:
            profile.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise JaxLLMError(f"Cannot write a profile in {profile}: {error.strerror}.") from None
    if traffic:
        report = _under_load(model, loading, joining, profile, **traffic)
        show(json.dumps(report) if as_json else _load_as_text(report))
    else:
        report = _prefill_and_decode(model, loading, joining, profile, **cases)
        show(json.dumps(report) if as_json else _cases_as_text(report))


def _check_flags(cases: Report, traffic: Report, loading: Report, local: Report) -> None:
    """A flag that had no effect would make a figure pass for what it is not."""

    def refuse(given: Any, reason: str) -> None:
        if given:
            raise JaxLLMError(f"--{min(given).replace('_', '-')} {reason}.")

    if "load" not in traffic:
        refuse(traffic, "needs --load")
        refuse(loading.keys() & {"max_length", "max_batch_size"}, "needs --load")
        return
    refuse(cases, "cannot be used with --load, whose trace has its own sizes")
    if "url" in traffic:
        refuse(loading | local, "cannot be used with --url, since the server runs the model")
    else:
        refuse(traffic.keys() & {"api_key"}, "needs --url")


def _prefill_and_decode(
    model: str,
    loading: dict[str, Any],
    joining: dict[str, Any],
    profile: Path | None,
    batch_sizes: str = "1,8",
    contexts: str = "512",
    new_tokens: int = 32,
    rounds: int = 3,
) -> Report:
    sizes, lengths = _numbers("--batch-sizes", batch_sizes), _numbers("--contexts", contexts)
    longest = max(lengths) + positive_int("new_tokens", new_tokens) + 1
    positive_int("rounds", rounds)
    from jaxllm.analysis import bench as measure

    hint = "Here, --contexts and --new-tokens set max_length, and --batch-sizes sets max_batch_size."
    lm, load_seconds = _load(model, loading | {"max_length": longest, "max_batch_size": max(sizes)}, joining, hint)
    measure.check_room(lm, max(sizes), longest)
    lm._engine.take_whole_cache()
    measure.timed_run(lm, measure.random_prompts(lm, max(sizes), 2, seed=0), min(new_tokens, 2))  # it compiles
    runs = {}
    for case in ((size, length) for length in lengths for size in sizes):
        note("Batch {}, context {}".format(*case))
        runs[case] = measure.median_run(lm, *case, new_tokens, rounds)
        if profile:
            with _profiled(profile, "batch{}-context{}".format(*case)):
                measure.timed_run(lm, measure.random_prompts(lm, *case, seed=rounds), new_tokens)
    setting = _setting(model, lm, load_seconds)
    rates = measure.device_rates(lm)  # after the peak memory is read, since this takes some
    figures = [measure.case_figures(lm, *case, new_tokens, seconds, rates) for case, seconds in runs.items()]
    if any(case[share] > 1 for case in figures for share in ("prefill_flop_share", "decode_bandwidth_share")):
        note(_OVER_THE_CEILING)
    return setting | rates | {"cases": figures}


def _under_load(
    model: str,
    loading: dict[str, Any],
    joining: dict[str, Any],
    profile: Path | None,
    load: str,
    requests: int | None = None,
    concurrency: int | None = None,
    max_prompt_tokens: int | None = None,
    url: str | None = None,
    api_key: str | None = None,
) -> Report:
    from jaxllm.analysis.traces import DEFAULT_CONCURRENCY, make_trace

    clients = DEFAULT_CONCURRENCY if concurrency is None else positive_int("concurrency", concurrency)
    # A server gets new ids in each run, since its prefix cache may still hold those of the last.
    trace = make_trace(load, requests, max_prompt_tokens, seed=0 if url is None else None)
    if url is None:
        report = _in_process(model, trace, clients, loading, joining, profile)
    else:
        report = _through_http(model, trace, clients, url, api_key)
    return {"load": load, "concurrency": clients, "max_prompt_tokens": max_prompt_tokens} | report


def _in_process(
    model: str,
    trace: list["TraceRequest"],
    clients: int,
    loading: dict[str, Any],
    joining: dict[str, Any],
    profile: Path | None,
) -> Report:
    from jaxllm.analysis.bench import run_trace
    from jaxllm.analysis.traces import load_figures, longest_request, warm_up_trace
    from jaxllm.devices import hosts

    longest = longest_request(trace)
    hint = f"This trace needs a max_length of {longest}, unless --max-prompt-tokens cuts its prompts."

    def check_fits(max_length: int) -> None:
        if max_length < longest:
            raise JaxLLMError(f"max_length is {max_length}. {hint}")

    check_fits(loading.get("max_length", longest))
    lm, load_seconds = _load(model, loading, joining, "")
    check_fits(lm.max_length)
    lm._engine.take_whole_cache()
    run_trace(lm._engine, warm_up_trace(), 1, lambda _: None)
    bar = progress_bar("Running", len(trace), "requests", shown=hosts.is_first())
    with bar as advance, _profiled(profile, "load"):
        timings = run_trace(lm._engine, trace, clients, advance)
    size = {"max_batch_size": lm.max_batch_size, "max_length": lm.max_length, "cache_tokens": lm._engine.cache_tokens}
    return _setting(model, lm, load_seconds) | size | load_figures(timings)


def _through_http(model: str, trace: list["TraceRequest"], clients: int, url: str, api_key: str | None) -> Report:
    from jaxllm.analysis.trace_client import TraceClient
    from jaxllm.analysis.traces import load_figures, warm_up_trace

    client = TraceClient(url, model, api_key or os.environ.get("JAXLLM_BENCH_API_KEY"))
    client.run(warm_up_trace(), 1, lambda _: None)
    with progress_bar("Running", len(trace), "requests") as advance:
        figures = load_figures(client.run(trace, clients, advance))
    asked = {
        "prompt_tokens": sum(len(request.ids) for request in trace),
        "output_tokens": sum(request.reply_tokens for request in trace),
    }
    for name, count in asked.items():
        if figures[name] != count:
            counts = f"{figures[name]:,} {name.replace('_', ' ')}, and the trace has {count:,}"
            show(f"The server counted {counts}. So its figures may not compare with others.", file=sys.stderr)
    return {"model": model, "url": client.shown_url} | figures


def _numbers(flag: str, text: str) -> list[int]:
    if not all(word.strip().isdecimal() and int(word) for word in text.split(",")):
        raise JaxLLMError(f"{flag} takes positive integers, like 1,8, not {text!r}.")
    return [int(word) for word in text.split(",")]


def _load(model: str, loading: dict[str, Any], joining: dict[str, Any], hint: str) -> tuple["LanguageModel", float]:
    """Gives the seconds that it took, too. `hint` follows an error about max_length."""
    import jax

    from jaxllm.families.presets import is_preset

    is_random = is_preset(model) or (model.endswith(".json") and Path(model).is_file())
    if is_random and (given := sorted(loading.keys() & {"revision", "base"})):
        raise JaxLLMError(f"--{given[0]} applies to checkpoints, and {model} has random weights.")
    join_hosts(joining)
    start = time.perf_counter()
    try:
        lm = jaxllm.random_model(model, **loading) if is_random else jaxllm.load(model, **loading)
    except JaxLLMError as error:
        raise JaxLLMError(f"{error} {hint}" if hint and "max_length" in str(error) else str(error)) from None
    jax.block_until_ready(lm.model)
    return lm, time.perf_counter() - start


@contextmanager
def _profiled(folder: Path | None, name: str) -> Iterator[None]:
    import jax

    with jax.profiler.trace(folder / name, create_perfetto_trace=True) if folder else nullcontext():
        yield


def _setting(model: str, lm: "LanguageModel", load_seconds: float) -> Report:
    from jaxllm.analysis.bench import peak_memory
    from jaxllm.devices.mesh_rules import spell_sizes

    return {
        "model": model,
        "weights": lm.model.storage.quantized_as or lm.model.dtype.name,
        "device": lm.mesh.local_devices[0].device_kind,
        "mesh": spell_sizes(lm.mesh.shape),
        "attention": lm.model.backend.attention_name,
        "load_seconds": load_seconds,
        "compile_seconds": lm._engine.statistics.compile_seconds,
        "peak_memory_bytes": peak_memory(lm),
    }


def _setting_as_lines(report: Report) -> list[str]:
    if "url" in report:
        return ["{model} at {url}".format(**report)]
    return [
        "{model} in {weights} on {device}, mesh {mesh}, {attention} attention".format(**report),
        f"Load {report['load_seconds']:.1f} s, compile {report['compile_seconds']:.1f} s, "
        f"peak memory {report['peak_memory_bytes'] / 2**30:.2f} GiB",
    ]


def _cases_as_text(report: Report) -> str:
    rows = [[text.format(**case).rjust(len(name)) for name, text in _COLUMNS.items()] for case in report["cases"]]
    lines = [
        *_setting_as_lines(report),
        f"Measured here: {report['bytes_per_second'] / 1e9:,.0f} GB/s, {report['flops_per_second'] / 1e9:,.0f} GFLOP/s",
    ]
    return "\n".join([*lines, *("  ".join(row) for row in (_COLUMNS, *rows))])


def _load_as_text(report: Report) -> str:
    cut = f", with prompts cut to {most:,} tokens" if (most := report["max_prompt_tokens"]) else ""
    lines = [
        *_setting_as_lines(report),
        "Trace {load}: {requests:,} requests, up to {concurrency:,} at once, in {seconds:,.1f} s".format(**report)
        + cut,
        "{output_tokens_per_second:,.1f} output tokens a second, {total_tokens_per_second:,.1f} with prompts".format(
            **report
        ),
        f"{'Milliseconds':<22}" + "".join(f"{rank:>12}" for rank in report["first_token_seconds"]),
    ]
    for key, label in _LATENCIES.items():
        if percentiles := report[key]:
            lines.append(f"{label:<22}" + "".join(f"{1000 * seconds:>12,.1f}" for seconds in percentiles.values()))
    return "\n".join(lines)
