"""Peak memory and time of a prefill against its length, for a narrow PLaMo 3 with the real window and period.

Each length runs in a process of its own, since a peak never falls.
"""

import json
import resource
import subprocess
import sys
import time

NARROW = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 16,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 4096,
}
LENGTHS = (3200, 32768)


def measure(length: int) -> dict[str, float]:
    import jax
    import numpy as np

    import jaxllm
    from jaxllm.families.presets import config_path
    from jaxllm.files import read_json

    jax.config.update("jax_enable_compilation_cache", False)  # the compiler's own memory must count in both
    config = read_json(config_path("plamo3-31b")) | NARROW
    model = jaxllm.random_model(config, dtype="float32", max_length=length, max_batch_size=1).model
    tokens = np.random.default_rng(0).integers(0, NARROW["vocab_size"], (1, length))
    # A first call with nothing to add compiles the program.
    _, cache = jax.block_until_ready(jaxllm.prefill(model, jaxllm.init_cache(model, 1, length), tokens, [0]))
    start = time.perf_counter()
    logits, cache = jaxllm.prefill(model, cache, tokens)
    assert np.isfinite(logits).all()
    return {
        "seconds": time.perf_counter() - start,
        "cache MiB": sum(x.nbytes for x in jax.tree.leaves(cache)) / 2**20,
        "peak MiB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10,
    }


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(measure(int(sys.argv[1]))))
    else:
        short, long = (json.loads(subprocess.check_output([sys.executable, __file__, str(n)])) for n in LENGTHS)
        print(f"{'tokens':10}{LENGTHS[0]:9}{LENGTHS[1]:9}{'growth':>9}")
        for name in short:
            print(f"{name:10}{short[name]:9.1f}{long[name]:9.1f}{long[name] - short[name]:9.1f}")
