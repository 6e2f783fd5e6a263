"""`jaxllm inspect`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from jaxllm.cli.flags import AsJson, Base, Model, Revision, Window
from jaxllm.cli.process import note, show
from jaxllm.errors import JaxLLMError, optional_import
from jaxllm.progress import progress_bar

Json = dict[str, Any]


def inspect(
    model: Model,
    *,
    prompt: Annotated[str | None, Option(help="Also the residual's RMS after each block, on this text.")] = None,
    token_ids: Annotated[bool, Option("--token-ids", help="The prompt is ids, like 1,42,7.")] = False,
    compare: Annotated[str | None, Option(help="Another checkpoint: the cosine of like-named tensors.")] = None,
    plot: Annotated[Path | None, Option(help="Draw the figures in this folder.")] = None,
    revision: Revision = None,
    base: Base = None,
    window: Window = None,
    as_json: AsJson = False,
) -> None:
    """Exact statistics of every tensor, and the norms' gains. The exit status is 1 if a tensor is damaged."""
    from jaxllm.analysis import figures, inspection
    from jaxllm.checkpoints.opening import open_source

    source, other = open_source(model, revision, window, base), compare and open_source(compare)
    ids = _prompt_ids(source, prompt, token_ids=token_ids)
    if plot:
        optional_import("matplotlib", "plot")
        try:
            plot.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise JaxLLMError(f"Cannot write figures in {plot}: {error.strerror}.") from None
    own, theirs = inspection.Inspection(source), other and inspection.Inspection(other)
    with progress_bar("Reading", len(own.names), "tensors") as advance:
        report: Json = {"model": model, "tensors": own.tensors(advance), **own.gains()}
    faults = [own.fault] if own.fault else []
    if theirs:
        with progress_bar("Comparing", len({*own.weights.tensors, *theirs.weights.tensors}), "tensors") as advance:
            report["similarity"] = own.similarity(theirs, advance)
    if ids:
        try:
            with progress_bar("Running", len(source.description.spec.layers), "blocks") as advance:
                report["residual_rms"] = inspection.residuals(source, ids, advance)
        except JaxLLMError as error:
            faults.append(f"The prompt could not run: {error}")
    damaged = [row["name"] for row in report["tensors"] if "error" in row or row["nan"] or row["inf"]]
    report |= {"damaged": damaged, "faults": faults}
    show(json.dumps(report) if as_json else "\n".join(_lines(report)))
    for path in figures.draw(report, plot) if plot else ():
        note(f"Drew {path}")
    if damaged or faults:
        raise Exit(1)


def _prompt_ids(source: Any, prompt: str | None, *, token_ids: bool) -> list[int]:
    if prompt is None:
        if token_ids:
            raise JaxLLMError("--token-ids needs --prompt.")
        return []
    from jaxllm.cli.prompts import read_prompts
    from jaxllm.requests.prepare import NO_MEDIA, RequestBuilder
    from jaxllm.requests.records import encode_record

    (record,) = read_prompts(prompt, None).values()
    return encode_record(record, RequestBuilder.of(source.origin), NO_MEDIA, token_ids=token_ids).ids


def _lines(report: Json) -> Iterator[str]:
    cosines = {row["name"]: row["cosine"] for row in report.get("similarity", [])}
    columns = [
        "mean",
        "std",
        "rms",
        "min",
        "1%",
        "median",
        "99%",
        "max",
        "kurtosis",
        "NaN",
        "Inf",
        *["cosine"] * bool(cosines),
    ]
    rows: list[list[Any]] = []
    for row in report["tensors"]:
        rows.append(
            [row["name"], *_figures(row), *([cosines.get(row["name"])] if cosines and "error" not in row else [])]
        )
        rows += [[f"  {part['role']}", *_figures(part)] for part in row.get("parts", [])]
    yield from _table("Tensor", columns, rows)
    gains = {
        path.removeprefix("attention."): {x["layer"]: x["mean"] for x in own}
        for path, own in report["norm_gains"].items()
    }
    gains |= (
        {"layer scalar": {x["layer"]: x["value"] for x in report["layer_scalars"]}} if report["layer_scalars"] else {}
    )
    layers = sorted({layer for own in gains.values() for layer in own})
    yield from _table(
        "Mean effective gain, layer", list(gains), [[n, *(own.get(n) for own in gains.values())] for n in layers]
    )
    for size in dict.fromkeys(group["head_dim"] for group in report["rotary_gains"]):
        groups = [group for group in report["rotary_gains"] if group["head_dim"] == size]
        names = [f"{group['of']}: {what}" for group in groups for what in ("mean gain", "near 0")]
        series = [group[key] for group in groups for key in ("mean_by_pair", "small_by_pair")]
        yield from _table(
            f"Heads of {size}, rotary pair", names, [[n, *row] for n, row in enumerate(zip(*series, strict=True))]
        )
    if residuals := report.get("residual_rms"):
        yield from _table(
            "Residual RMS, after", ["first token", "last token", "mean"], [[*x.values()] for x in residuals]
        )
    if apart := [row for row in report.get("similarity", []) if "error" in row]:
        yield f"{len(apart)} tensors were not compared, such as {apart[0]['name']}: {apart[0]['error']}."
    yield from report["faults"]
    yield f"Damaged: {', '.join(report['damaged'])}." if report["damaged"] else "No tensor is damaged."


def _figures(row: Json) -> list[Any]:
    if "error" in row:
        return [f"DAMAGED: {row['error']}"]
    quantiles = [(row["quantiles"] or {}).get(share) for share in ("0", "0.01", "0.5", "0.99", "1")]
    return [row["mean"], row["std"], row["rms"], *quantiles, row["kurtosis"], row["nan"], row["inf"]]


def _table(title: str, columns: list[str], rows: list[list[Any]]) -> Iterator[str]:
    first = max(len(str(row[0])) for row in [[title], *rows])
    for name, *cells in ([title, *columns], *rows):
        texts = ("-" if x is None else f"{x:.4g}" if isinstance(x, float) else str(x) for x in cells)
        yield " ".join(
            [str(name).ljust(first), *(x.rjust(max(len(c) + 1, 10)) for x, c in zip(texts, columns, strict=False))]
        )
    yield ""
