"""Decode speed with and without guesses, on a prompt that asks for a lightly edited copy of some code."""

import argparse
import inspect
import shlex
import statistics

import jaxllm
from jaxllm.analysis.bench import timed_run

CODE = inspect.getsource(shlex.split) + inspect.getsource(shlex.join) + inspect.getsource(shlex.quote)
REQUEST = f"Repeat this code exactly, but rename `lex` to `lexer`.\n\n```python\n{CODE}```"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--draft", default="lookup")
parser.add_argument("--new-tokens", type=int, default=200)
parser.add_argument("--rounds", type=int, default=5)
args = parser.parse_args()

models = [jaxllm.load(args.model, draft=draft, max_batch_size=1) for draft in (None, args.draft)]
assert models[0].tokenizer
prompt = models[0].tokenizer.encode_chat([{"role": "user", "content": REQUEST}])
replies = [lm.generate(prompt, max_new_tokens=args.new_tokens, temperature=0) for lm in models]
count = len(replies[0].token_ids) - 1
rounds = [[timed_run(lm, [prompt], count)["decode"] for lm in models] for _ in range(args.rounds)]
plain, drafted = (count / statistics.median(seconds) for seconds in zip(*rounds, strict=True))
totals = models[1]._engine.statistics
print(replies[0].text, f"\n\nThe two replies are {'the same' if replies[0] == replies[1] else 'not the same'}.")
print(f"{plain:.0f} tokens a second alone and {drafted:.0f} with {args.draft}: a ratio of {drafted / plain:.2f}.")
print(f"{totals.accepted_guesses / totals.guessed_tokens:.0%} of the guesses were right.")
