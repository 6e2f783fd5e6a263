"""How fast a `tokenizer.jsonl` of PLaMo 3's size loads and encodes.

The vocabulary is the commonest substrings of Python's own library, so that long pieces match often.
"""

import json
import math
import sysconfig
import tempfile
import time
from collections import Counter
from pathlib import Path

from jaxllm import load_tokenizer

VOCABULARY = 107_520
LONGEST_PIECE = 16


def write_tokenizer(folder: Path, text: str) -> None:
    counts = Counter(text[at : at + size] for size in range(1, LONGEST_PIECE + 1) for at in range(0, len(text), 5))
    rows = [[f"<0x{byte:02X}>", 0.0, "BYTE"] for byte in range(256)]
    rows += [[piece, math.log(n / len(text)), "NORMAL"] for piece, n in counts.most_common(VOCABULARY - 256)]
    (folder / "tokenizer.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = {"break_around_repeated_chars_threshold": 4, "break_around_consecutive_spaces_threshold": 2}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def main() -> None:
    library = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    code = "".join(path.read_text("utf-8") for path in library)[:1_000_000]
    with tempfile.TemporaryDirectory() as folder:
        write_tokenizer(Path(folder), code)
        start = time.perf_counter()
        tokenizer = load_tokenizer(folder)
        print(f"load {tokenizer.vocab_size:,} pieces: {time.perf_counter() - start:.2f} s")
    for name, text in {"source code": code, "a tenth of it": code[:100_000], "only spaces": " " * 1_000_000}.items():
        start = time.perf_counter()
        tokenizer.encode(text)
        print(f"{name}: {len(text) / (time.perf_counter() - start):,.0f} characters a second")


if __name__ == "__main__":
    main()
