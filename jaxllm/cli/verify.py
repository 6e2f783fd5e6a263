"""`jaxllm verify`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from jaxllm.cli.flags import HOSTS, LOADING, AsJson, Model, with_flags
from jaxllm.cli.process import join_hosts, note, show
from jaxllm.errors import JaxLLMError, optional_import
from jaxllm.progress import progress_bar


@with_flags(loading={x: LOADING[x] for x in ("mesh", "revision", "base", "window", "unstacked")}, joining=HOSTS)
def verify(
    model: Model,
    *,
    source: Annotated[str | None, Option(help="The safetensors that MODEL was converted from, if they moved.")] = None,
    against: Annotated[str | None, Option(help="`transformers` compares with it too, on the CPU.")] = None,
    expected: Annotated[Path | None, Option(help="A .safetensors or .npz file of input_ids and logits.")] = None,
    as_json: AsJson = False,
    loading: dict[str, Any],
    joining: dict[str, Any],
) -> None:
    """Prove a checkpoint right on this hardware, or name the first rung and block that diverge."""
    if against not in (None, "transformers"):
        raise JaxLLMError(f"--against takes transformers, not {against!r}.")
    for module in ("torch", "transformers") if against else ():
        optional_import(module, "parity")
    from jaxllm.analysis.verify import Ladder, Options
    from jaxllm.analysis.witnesses import Expected, Witness
    from jaxllm.devices import hosts
    from jaxllm.engine.compiler import enable_compile_cache
    from jaxllm.requests.prepare import open_model

    join_hosts(joining)
    enable_compile_cache()
    with hosts.together():
        opened, _ = open_model(model, loading)
        spec = opened.description.spec
        options = Options(
            loading.get("mesh"),
            loading.get("unstacked"),
            bool(against),
            Expected.read(expected, spec) if expected else None,
        )
        options.check(opened)
        witness = Witness.of(opened, source, loading.get("window"))
        ladder = Ladder(opened, witness, options)
    note(witness.account)
    with progress_bar("Verifying", len(spec.layers), "blocks", shown=hosts.is_first()) as advance:
        ladder.climb(advance)
    rows = [rung.figures() for rung in ladder.rungs.values()]
    failure = next((row for row in rows if row["status"] == "FAILED"), None)
    report = {"passed": not failure, "first_failure": failure, "reference": witness.account, "rungs": rows}
    show(json.dumps(report) if as_json else _as_text(rows, failure))
    if failure:
        raise Exit(1)


def _as_text(rows: list[dict[str, Any]], failure: dict[str, Any] | None) -> str:
    lines = []
    for row in rows:
        error = "" if row["error"] is None else f"{row['error']:.1e} (limit {row['limit']:g}) "
        details = [*([f"{error}at {row['where']}"] if row["where"] else []), *row["notes"]]
        lines.append(f"{row['rung']:14}{row['status']:9}{'; '.join(details)}")
    verdict = "The first to diverge is rung {rung}, at {where}.".format(**failure) if failure else "Passed."
    return "\n".join([*lines, verdict])
