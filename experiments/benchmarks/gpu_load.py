"""Times the engine on one GPU in under 8 minutes, and downloads nothing: python experiments/benchmarks/gpu_load.py

The model has random weights in BF16, and the engine its defaults. It compiles from nothing as a server does, takes one
request alone, and then the traces of `jaxllm bench --load`. Each result is printed at once, as a line of JSON.
`plamo3-tiny --context 64 --requests 2 2` tries the script on a CPU.
"""

import argparse
import json
import os
import time
from typing import Any

NEW_TOKENS = 64


def report(case: str, **figures: Any) -> None:
    print(json.dumps({"case": case, **figures}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="plamo3-31b", help="A preset or a config file.")
    parser.add_argument("--context", type=int, default=4096, help="The prompt's tokens, in the request that is alone.")
    parser.add_argument("--requests", type=int, nargs=2, default=[1000, 150], metavar=("CHAT", "1K1K"))
    parser.add_argument("--quantize")
    parser.add_argument("--kv-dtype")
    args = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"

    import jaxllm
    from jaxllm.analysis import bench, traces

    start = time.perf_counter()
    lm = jaxllm.random_model(args.model, dtype="bfloat16", mesh="tp=1", quantize=args.quantize, kv_dtype=args.kv_dtype)
    loaded, engine = time.perf_counter(), lm._engine
    report("load", seconds=loaded - start, device=lm.mesh.devices.flat[0].device_kind)
    engine.take_whole_cache(serving=True)
    bench.run_trace(engine, traces.warm_up_trace(), 1, lambda _: None)
    report("first reply", seconds_after_loading=time.perf_counter() - loaded, cache_tokens=engine.cache_tokens)
    engine.compile()
    report("all programs", seconds_after_loading=time.perf_counter() - loaded)

    alone = bench.median_run(lm, 1, args.context, NEW_TOKENS, rounds=3)
    report("one request", ms_a_token=1e3 * alone["decode"] / NEW_TOKENS, prefill_seconds=alone["prefill"])
    for name, requests in zip(("chat", "1k1k"), args.requests, strict=True):
        timings = bench.run_trace(engine, traces.make_trace(name, requests), traces.DEFAULT_CONCURRENCY, lambda _: None)
        report(name, **traces.load_figures(timings))


if __name__ == "__main__":
    main()
