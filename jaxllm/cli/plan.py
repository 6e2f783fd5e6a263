"""`jaxllm plan`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from jaxllm.cli.flags import LOADING, AsJson, with_flags
from jaxllm.cli.process import stay_on_cpu
from jaxllm.errors import JaxLLMError, positive_int

_ITEMSIZES = {"bfloat16": 2, "float32": 4}
_COUNTS = {"host_waits": "host waits", "cuda_graphs": "CUDA graphs", "launches": "launches"}
_PREFIXES = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


@with_flags(loading={name: flag for name, flag in LOADING.items() if name not in ("max_batch_size", "base")})
def plan(
    models: Annotated[list[str], Argument(help="Presets, configs, checkpoints or hub ids. No weight is read.")],
    *,
    hardware: Annotated[str, Option(help="A TPU from v4 to v8t, a100, h100, h200 or b200, and a count.")] = "v6e-8",
    batch_size: Annotated[int, Option(help="Sequences at once, over all devices.")] = 1,
    train: Annotated[bool, Option("--train", help="Plan a step of AdamW on all weights, not of decode.")] = False,
    lora_rank: Annotated[int | None, Option(help="Plan a step that trains adapters of this rank.")] = None,
    plot: Annotated[Path | None, Option(help="Draw cache size against context to this .png, .svg or .pdf.")] = None,
    run_compiler: Annotated[bool, Option("--compile", help="Also run the compiler. It needs no chip.")] = False,
    as_json: AsJson = False,
    loading: dict[str, Any],
) -> None:
    """Say whether a model fits, on which mesh, and how fast it could be at best."""
    from jaxllm.analysis.plan import Plan, plot_caches
    from jaxllm.checkpoints.opening import open_config
    from jaxllm.checkpoints.source import forms_in
    from jaxllm.devices.cache_size import CacheOptions
    from jaxllm.devices.costs import Workload
    from jaxllm.devices.hardware import Hardware
    from jaxllm.spec.lora import Lora
    from jaxllm.spec.storage import Storage, checked_quantize

    if (given := loading.get("dtype")) not in (None, *_ITEMSIZES):
        raise JaxLLMError(f"dtype must be 'bfloat16' or 'float32', not {given!r}.")
    lora = Lora(lora_rank) if lora_rank else None
    training, storage = train or lora_rank is not None, Storage.of(loading.get("quantize"), loading.get("kv_dtype"))
    if training and storage != Storage():
        raise JaxLLMError("--quantize and --kv-dtype are for inference. Training takes neither.")
    devices, plans, dtypes = Hardware.parse(hardware), {}, {}
    for name in models:
        description = open_config(name, loading.get("revision"), loading.get("window"))
        length = description.spec.checked_length(loading.get("max_length"))
        forms = forms_in(description) if lora or not training else {}  # training every weight dequantizes them all
        quantize = checked_quantize(loading.get("quantize"), None if training else description.quantize)
        own = Storage.of(quantize, loading.get("kv_dtype"), forms)
        dtype = dtypes[name] = given or ("float32" if description.merged and not (training or quantize) else "bfloat16")
        work = Workload(positive_int("batch_size", batch_size), length, _ITEMSIZES[dtype], training, lora, storage=own)
        sizing = CacheOptions.checked(description.spec, loading.get("max_length"), None, loading.get("cache_gib"), None)
        plans[name] = Plan.of(description, devices, work, loading.get("mesh"), sizing)
    if plot:
        plot_caches({name: each.description.spec for name, each in plans.items()}, work, plot)
    reports = [{"model": name, "dtype": dtypes[name], **each.figures()} for name, each in plans.items()]
    if run_compiler:
        stay_on_cpu()
        from jaxllm.analysis.compiling import compiler_figures

        for report, each in zip(reports, plans.values(), strict=True):
            report["compiler"] = compiler_figures(each, report["dtype"], loading.get("unstacked"))
    if as_json:
        print(json.dumps(reports[0] if len(reports) == 1 else reports))
    else:
        print("\n\n".join(map(_as_text, reports)))


def _as_text(report: dict[str, Any]) -> str:
    memory, time = report["device_bytes"], report["step_seconds_lower_bound"]
    parts = ", ".join(f"{name} {_size(n)}" for name, n in memory.items() if n and name not in ("total", "usable"))
    seconds = ", ".join(f"{name} {1e3 * time[name]:,.2f}" for name in ("memory", "compute", "network"))
    tokens = report["batch_size"] * (report["max_length"] if report["train"] else 1)
    vision, largest = report["parameters_with_vision"], report["largest_batch_size"]
    sharing = report["layers_without_cache"]
    shared = f"; {sharing} layers have none, and share an earlier layer's" if sharing else ""
    rows = {
        "Parameters": f"{report['parameters']:,}, of which {report['active_parameters']:,} are active",
        "  with vision": vision and f"{vision:,}",
        "Decode, a token": f"{report['decode_flops_per_token'] / 1e9:,.2f} GFLOP "
        f"({report['attention_flops_share']:.2%} in attention), {_size(report['kv_bytes_read_per_token'])} of cache",
        "Decode, a step": f"{_size(report['weight_bytes_read_per_step'])} of weights",
        "Training, a token": report["train"] and f"{report['train_flops_per_token'] / 1e9:,.2f} GFLOP",
        "Cache of the batch": not report["train"] and _size(report["kv_cache_bytes"]) + shared,
        "Mesh": report["mesh"],
        "Each device": f"{_size(memory['total'])} of {_size(memory['usable'])} usable: {parts}",
        **{f"  compiler, {step}": _compiled(figures) for step, figures in report.get("compiler", {}).items()},
        "Fits": "yes" if report["fits"] else "NO",
        "Largest batch": f"{largest:,}, on {report['largest_batch_mesh']}" if largest else "none",
        "Engine's cache": not report["train"] and _engine_cache(report),
        "Roofline bound": f"at least {1e3 * time['total']:,.2f} ms a step ({seconds}), "
        f"so at most {tokens / time['total']:,.0f} tokens a second",
    }
    held = "".join(f", int8 {name}" for name in ("weights", "cache") if report[f"int8_{name}"])
    held = f", {report['encoding']} weights{held}" if report["encoding"] else held
    held += ", 8-bit matmuls" if report["matmuls"] else ""
    title = "{model} in {dtype}{held} on {hardware}: batch {batch_size:,}, {max_length:,} tokens".format(
        held=held, **report
    )
    return "\n".join([title, *(f"{name:21}{text}" for name, text in rows.items() if text)])


def _engine_cache(report: dict[str, Any]) -> str:
    if report["engine_cache_tokens"] is None:
        return "none fits"
    size = _size(report["engine_cache_bytes"])
    return "{engine_cache_tokens:,} tokens in {} a device, and max_length {engine_max_length:,}".format(size, **report)


def _compiled(figures: dict[str, Any]) -> str:
    if "error" in figures:
        return figures["error"]
    sizes = (f"{name} {_size(n)}" for name, n in figures.items() if name not in ("total", *_COUNTS))
    counts = (f"{label} {figures[name]:,}" for name, label in _COUNTS.items() if name in figures)
    return f"{_size(figures['total'])}: " + ", ".join([*sizes, *counts])


def _size(count: int) -> str:
    prefix = [prefix for prefix, unit in _PREFIXES.items() if unit <= max(count, 1)][-1]
    return f"{count / _PREFIXES[prefix]:.2f} {prefix}iB" if prefix else f"{count} B"
