"""Drawing what `inspect` found."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxllm.analysis.inspection import SMALL_GAIN, Json
from jaxllm.errors import JaxLLMError, optional_import

Series = dict[str, list[tuple[Any, Any]]]


def draw(report: Json, folder: Path) -> list[Path]:
    paths = []
    for name, figure in _figures(report):
        paths.append(folder / f"{name}.png")
        try:
            figure.savefig(paths[-1], dpi=130)
        except OSError as error:
            raise JaxLLMError(f"Cannot write {paths[-1]}: {error.strerror}.") from None
    return paths


def _figures(report: Json) -> Iterator[tuple[str, Any]]:
    cosines = {row["name"]: row["cosine"] for row in report.get("similarity", [])}
    spread, kurtosis, similar = (defaultdict[str, list[Any]](list) for _ in range(3))
    for row in (row for row in report["tensors"] if row["layer"] is not None and len(row.get("shape", ())) > 1):
        parts = row.get("parts", [row])
        for part in parts:
            spread[part["role"]].append((row["layer"], part["std"]))
            kurtosis[part["role"]].append((row["layer"], part["kurtosis"]))
        if cosines.get(row["name"]) is not None:
            similar[" + ".join(part["role"] for part in parts)].append((row["layer"], cosines[row["name"]]))
    gains = {path: [(x["layer"], x["mean"]) for x in rows] for path, rows in report["norm_gains"].items()}
    residual = report.get("residual_rms", [])
    tokens = {"first token": "first", "last token": "last", "mean over tokens": "mean"}
    charts: dict[str, tuple[str, Series]] = {
        "weight_std": ("Standard deviation", spread),
        "weight_kurtosis": ("Excess kurtosis", kurtosis),
        "norm_gains": ("Mean effective gain", gains),
        "layer_scalars": ("Layer scalar", {"": [(x["layer"], x["value"]) for x in report["layer_scalars"]]}),
        "residual_rms": (
            "RMS of the residual after the layer (-1: the embedding)",
            {label: [(at - 1, row[key]) for at, row in enumerate(residual)] for label, key in tokens.items()},
        ),
        "similarity": ("Cosine similarity", similar),
    }
    for name, (label, series) in charts.items():
        if any(series.values()):
            yield name, _by_layer(label, series)
    if report["rotary_gains"]:
        yield "rotary_gains", _heat_maps(report["rotary_gains"])


def _figure(width: float, height: float) -> Any:
    return optional_import("matplotlib.figure", "plot").Figure(figsize=(width, height), layout="constrained")


def _by_layer(label: str, series: Series) -> Any:
    figure = _figure(9, 4.5)
    axes = figure.subplots()
    for at, (name, points) in enumerate(series.items()):
        axes.plot(*np.array(points, float).T, marker=".", label=name, linestyle="-" if at < 10 else "--")
    values = np.array([y for points in series.values() for _, y in points], float)
    values = values[np.isfinite(values)]
    if len(values) and values.min() > 0 and 30 * np.quantile(values, 0.1) < values.max():
        axes.set_yscale("log")
    axes.set(xlabel="Layer", ylabel=label)
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.grid(alpha=0.3)
    if len(series) > 1:
        figure.legend(loc="outside right upper", fontsize="small")
    return figure


def _heat_maps(groups: list[Json]) -> Any:
    figure = _figure(11, 3.6 * -(-len(groups) // 2))
    for at, group in enumerate(groups, 1):
        axes, gains, layers = figure.add_subplot(-(-len(groups) // 2), 2, at), np.array(group["gains"]), group["layers"]
        figure.colorbar(
            axes.imshow(gains, aspect="auto", cmap="Blues", interpolation="nearest"), label="Effective gain"
        )
        axes.scatter(*np.nonzero(np.abs(gains) < SMALL_GAIN)[::-1], s=6, color="tab:orange", marker="s")
        axes.axvline(group["head_dim"] / 2 - 0.5, color="black", linewidth=0.8)
        shown = range(0, len(layers), -(-len(layers) // 8))
        axes.set_yticks(shown, [layers[row] for row in shown])
        title = f"{group['of'].title()} (orange: under {SMALL_GAIN})"
        axes.set(title=title, xlabel=f"Lane; j pairs with j + {group['head_dim'] // 2}", ylabel="Layer")
    return figure
