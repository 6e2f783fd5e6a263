"""Whether the host's work grows in step with its input, on four paths where it could grow with its square.

It prints the CPU time at a size and at ten times that size, and exits with 1 if any ratio is over 15.
"""

import shutil
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
import psutil
from simulation import Simulation

from jaxllm import load_tokenizer
from jaxllm.text.streaming import TextStream
from jaxllm.text.tokenizer import Tokenizer, byte_tokenizer_folder
from jaxllm.training.data.packing import packed
from jaxllm.training.data.reader import Reader, Rules

MOST_RATIO = 15
ROUNDS = 5
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|plamo:eos|>{% endfor %}"

Work = Callable[[], object]


def chat_masks(tokenizer: Tokenizer, turns: int) -> Work:
    roles = ("user", "assistant") * turns
    chat = [{"role": role, "content": f"This is message {n} of a long chat. " * 4} for n, role in enumerate(roles)]
    reader = Reader(tokenizer, Rules(tokenizer.vocab_size, tokenizer.eos_id, limit=2**30))
    return lambda: reader.read({"messages": chat})


def packing(count: int) -> Work:
    """Each example takes over half a row, so every row stays open."""
    lengths = np.random.default_rng(0).integers(513, 1000, count).tolist()
    return lambda: packed(lengths, 1024)


def streaming(tokenizer: Tokenizer, characters: int) -> Work:
    ids = tokenizer.encode("\ufffd" * characters, add_special_tokens=False)
    stream = TextStream(tokenizer, tokenizer.encode("a"), ["stop"])
    return lambda: [*map(stream.push, ids), stream.finish()]


def admission(slots: int, *, reuse: bool) -> Work:
    """As many requests as slots, which open with the same 64 tokens. Only prefill runs, on simulated devices."""
    sizes = {"max_batch_size": slots, "max_length": 128, "prefix_cache_gib": 1e-9 * reuse}
    engine = Simulation("plamo3-tiny", "h100", **sizes).engine
    prompts = [[*range(64), *own] for own in np.random.default_rng(0).integers(256, size=(slots, 20)).tolist()]
    engine.add(engine.groups_for(prompts, [{"max_new_tokens": 16}] * slots))

    def admit_all() -> None:
        while engine.num_waiting:
            engine.step(decode=False)

    return admit_all


def seconds(work: Work) -> float:
    """Of CPU time, with that of the processes that render templates."""

    def now() -> float:
        return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in helpers)

    helpers = psutil.Process().children()
    return timeit.timeit(work, timer=now, number=1)  # which pauses the garbage collector


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(byte_tokenizer_folder(), folder, dirs_exist_ok=True)
        (Path(folder) / "chat_template.jinja").write_text(TEMPLATE)
        tokenizer = load_tokenizer(folder)
    paths: dict[str, tuple[Callable[[int], Work], int]] = {
        "masks of a chat, by turns": (partial(chat_masks, tokenizer), 30),
        "packing, by examples": (packing, 30_000),
        "streaming U+FFFD, by characters": (partial(streaming, tokenizer), 500),
        "admission, by slots": (partial(admission, reuse=False), 400),
        "admission with prefix reuse, by slots": (partial(admission, reuse=True), 400),
    }
    ratios = []
    print(f"{'path':<40}{'n':>8}{'s at n':>10}{'s at 10n':>10}{'ratio':>8}")
    for name, (prepare, size) in paths.items():
        # Ten small runs take turns with a large one, so that both meet the same load on the machine.
        rounds = [
            (fmean(seconds(prepare(size)) for _ in range(10)), seconds(prepare(10 * size))) for _ in range(ROUNDS)
        ]
        small, large = map(min, zip(*rounds, strict=True))
        ratios.append(large / small)
        print(f"{name:<40}{size:>8,}{small:>10.4f}{large:>10.4f}{ratios[-1]:>8.1f}", flush=True)
    if max(ratios) > MOST_RATIO:
        sys.exit(f"A ratio is over {MOST_RATIO}.")


if __name__ == "__main__":
    main()
