"""`jaxllm eval`."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import jaxllm
from jaxllm.cli.flags import HOSTS, LOADING, AsJson, Model, with_flags
from jaxllm.cli.process import join_hosts
from jaxllm.errors import JaxLLMError, blaming, optional_import
from jaxllm.progress import progress_bar

_TASKS = {
    "tasks": Annotated[str | None, Option(help="lm-eval tasks, separated by commas: names, or paths of YAML files.")],
    "include_path": Annotated[Path | None, Option(help="A folder of more tasks.", exists=True, file_okay=False)],
    "num_fewshot": Annotated[int | None, Option(help="Examples before each question.", min=0)],
    "limit": Annotated[int | None, Option(help="Only the first so many questions of each task.", min=1)],
    "apply_chat_template": Annotated[bool | None, Option("--apply-chat-template", help="Ask each question as a chat.")],
}


@with_flags(harness=_TASKS, loading=LOADING, joining=HOSTS)
def evaluate(
    model: Model,
    file: Annotated[Path | None, Argument(help='For perplexity: a text, or records with a "text".')] = None,
    *,
    as_json: AsJson = False,
    harness: dict[str, Any],
    loading: dict[str, Any],
    joining: dict[str, Any],
) -> None:
    """Measure perplexity on a file, or run lm-eval tasks."""
    if "tasks" not in harness and (harness or not file):
        raise JaxLLMError(
            f"--{next(iter(harness)).replace('_', '-')} needs --tasks." if harness else "Give a FILE or --tasks."
        )
    from jaxllm.analysis import perplexity
    from jaxllm.devices import hosts
    from jaxllm.requests.prepare import open_model

    join_hosts(joining)
    with hosts.together():
        documents = perplexity.read_documents(file) if file else {}
        source, builder = open_model(model, loading)
        tokenizer, pieces = builder.need_tokenizer(), []
        length = builder.spec.checked_length(loading.get("max_length"))
        if length < 2:
            raise JaxLLMError("max_length must be at least 2, for one token to follow another.")
        for where, text in documents.items():
            with blaming(where):
                windows = perplexity.windows(tokenizer, text, length)
                pieces += [builder.encode(window, replies=False, scored=True).ids for window in windows]
        if file and not pieces:
            raise JaxLLMError(f"{file} has no document of two tokens or more.")
        tasks = _find_tasks(harness) if harness else None
    if not tasks:
        loading["max_length"] = length
    lm, report = jaxllm.load(source, **loading), dict[str, Any]()
    if file:
        with progress_bar("Scoring", sum(len(x) - 1 for x in pieces), "tokens", shown=hosts.is_first()) as advance:
            report = perplexity.perplexity(lm, pieces, advance) | {
                "documents": len(documents),
                "max_length": length,
            }
    if tasks:
        report["tasks"] = _run_tasks(lm, tasks)
    print(json.dumps(report, default=str) if as_json else _as_text(report))


def _find_tasks(flags: dict[str, Any]) -> dict[str, Any]:
    """The arguments of lm-eval's `simple_evaluate`."""
    names, folder = [name.strip() for name in flags.pop("tasks").split(",")], flags.pop("include_path", None)
    files = [name for name in names if name.endswith((".yaml", ".yml")) and Path(name).is_file()]
    # Indexing lm-eval's own thousands of tasks takes seconds.
    manager = optional_import("lm_eval.tasks", "eval").TaskManager(include_path=folder, include_defaults=files != names)
    found = {name: [name] if name in files else manager.match_tasks([name]) for name in names}
    if unknown := [name for name, matches in found.items() if not matches]:
        raise JaxLLMError(
            f"lm-eval has no task {unknown[0]!r}. `lm-eval ls tasks` lists them, and --include-path adds more."
        )
    return flags | {"tasks": [task for matches in found.values() for task in matches], "task_manager": manager}


def _run_tasks(lm: "jaxllm.LanguageModel", arguments: dict[str, Any]) -> dict[str, dict[str, Any]]:
    import lm_eval

    from jaxllm.harness import JaxLLM

    try:
        with redirect_stdout(sys.stderr):
            results = lm_eval.simple_evaluate(JaxLLM(lm), log_samples=False, **arguments)["results"]
    except Exception as error:  # a task is a config, a template and a download, each with errors of its own
        raise JaxLLMError(f"lm-eval failed: {type(error).__name__}: {error}") from error
    return {task: {k.removesuffix(",none"): v for k, v in row.items() if "," in k} for task, row in results.items()}


def _as_text(report: dict[str, Any]) -> str:
    lines = [_PERPLEXITY.format(**report)] if "perplexity" in report else []
    for task, row in report.get("tasks", {}).items():
        lines.append(
            f"{task}: " + ", ".join(f"{name} {x:.4f}" for name, x in row.items() if isinstance(x, int | float))
        )
    return "\n".join(lines)


_PERPLEXITY = "Perplexity {perplexity:.4f} over {tokens:,} tokens, in windows of up to {max_length:,}"
