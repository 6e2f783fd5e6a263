"""The traces of `jaxllm bench --load`, through the real engine at its defaults, with each step priced.

No step runs, so the figures are modelled. simulation.py has the prices.
"""

import argparse
import json
import sys
from collections import Counter
from typing import Any

import jax
from simulation import PRICES, QUANTIZED_PRICES, Pass, Simulation

from jaxllm.analysis.bench import run_trace
from jaxllm.analysis.traces import DEFAULT_CONCURRENCY, TRACES, load_figures, make_trace
from jaxllm.errors import JaxLLMError

COLUMNS = {
    "Hardware": "{hardware}",
    "Trace": "{load}",
    "Output tokens a second": "{output_tokens_per_second:,.0f}",
    "Most at once": "{most_running}",
    "Padding": "{padding_share:.0%}",
    "Programs run": "{programs}",
    "First token, median s": "{first_token_seconds[p50]:,.1f}",
    "Between tokens, median ms": "{gap_p50:,.0f}",
    "99th percentile": "{gap_p99:,.0f}",
}


def modelled(hardware: str, load: str, args: argparse.Namespace) -> dict[str, Any]:
    trace = make_trace(load, args.requests, args.max_prompt_tokens)
    options = {name: getattr(args, name) for name in ("max_batch_size", "quantize", "kv_dtype")}
    simulation = Simulation(args.model, hardware, **options)
    totals = Counter[str]()

    def count(work: Pass) -> None:
        totals.update(passes=1, padded=work.tokens, real=sum(x.length for x in work.chunks), cache=work.cache_bytes)
        totals["most"] = max(totals["most"], simulation.engine.num_running)

    simulation.on_pass = count
    timings = run_trace(simulation.engine, trace, args.concurrency, lambda _: None, lambda: simulation.now)
    return {
        "hardware": hardware,
        "load": load,
        **load_figures(timings),
        "most_running": totals["most"],
        "preemptions": simulation.engine.statistics.preemptions,
        "passes": totals["passes"],
        "padding_share": 1 - totals["real"] / totals["padded"],
        "cache_bytes_read": totals["cache"],
        "programs": len(simulation.programs),
    }


def as_row(figures: dict[str, Any]) -> str:
    gaps = {f"gap_{rank}": 1000 * seconds for rank, seconds in figures["between_tokens_seconds"].items()}
    return f"| {' | '.join(cell.format(**figures, **gaps) for cell in COLUMNS.values())} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="plamo3-31b", help="A preset or a config file.")
    parser.add_argument("--hardware", nargs="+", choices=PRICES, default=list(PRICES))
    parser.add_argument("--load", nargs="+", choices=TRACES, default=list(TRACES))
    parser.add_argument("--concurrency", type=int, default=DEFAULT_CONCURRENCY)
    for flag in ("--requests", "--max-prompt-tokens", "--max-batch-size"):
        parser.add_argument(flag, type=int)
    parser.add_argument("--quantize", choices=("fp8", "w8a8", "int4"))
    parser.add_argument("--kv-dtype")
    parser.add_argument("--json", action="store_true", help="Print a line of JSON for each case.")
    args = parser.parse_args()
    if args.quantize and not all((hardware, args.quantize) in QUANTIZED_PRICES for hardware in args.hardware):
        parser.error(f"There are prices for {', '.join(f'{own} on {x}' for x, own in QUANTIZED_PRICES)} alone.")

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    if not args.json:
        print(f"{args.model}, modelled\n\n| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    for hardware in args.hardware:
        for load in args.load:
            try:
                figures = modelled(hardware, load, args)
            except JaxLLMError as error:  # such as a trace that is too long for the model
                print(f"{hardware}, {load}: {error}", file=sys.stderr)
            else:
                print(json.dumps(figures) if args.json else as_row(figures), flush=True)


if __name__ == "__main__":
    main()
