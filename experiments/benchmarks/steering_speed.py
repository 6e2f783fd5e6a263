"""Decode speed of a batch under a JSON schema or with tools, beside a free batch in the same run."""

import argparse
import json
import statistics
import time
from typing import Any

import jsonschema

import jaxllm

PLACE = {
    "type": "object",
    "properties": {"県": {"enum": ["東京都", "大阪府", "北海道"]}, "name": {"type": "string", "maxLength": 30}},
    "required": ["県", "name"],
    "additionalProperties": False,
}
SCHEMA = {
    "type": "object",
    "properties": {"天気": {"enum": ["晴れ", "曇り", "雨"]}, "from": PLACE, "to": PLACE, "story": {"type": "string"}},
    "required": ["天気", "from", "to", "story"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "log_trip", "parameters": SCHEMA}}]
# The default model has no format for calls, so it gets Hermes's.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ tools | map(attribute='function.name') | join if tools }}"
    "{{ m.content }}{% for c in m.tool_calls or [] %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--batch-size", type=int, default=8)
parser.add_argument("--new-tokens", type=int, default=64)
parser.add_argument("--rounds", type=int, default=7)
parser.add_argument("--validated", type=int, default=200, help="how many whole replies to sample and check")
args = parser.parse_args()

lm = jaxllm.load(args.model, max_batch_size=args.batch_size, max_length=512)
assert lm.tokenizer
lm.tokenizer.chat_template = TEMPLATE
prompts = [f"Trip {number}, as JSON:\n" for number in range(args.batch_size)]
CASES: dict[str, dict[str, Any]] = {
    "free": {},
    "under the schema": {"json_schema": SCHEMA},
    "with penalties": {"frequency_penalty": 0.5, "logit_bias": {5: -1}},
    "with tools": {"tools": TOOLS},
    "inside calls": {"tools": TOOLS, "tool_choice": "required"},
}


def rate(options: dict[str, Any], seed: int) -> float:
    """Tokens a second by the wall clock, which counts the host's work. A call for one token is taken off."""
    seconds, tokens = [], []
    given = [{"messages": [{"role": "user", "content": x}]} for x in prompts] if "tools" in options else prompts
    for limit in (1, args.new_tokens):
        start = time.perf_counter()
        replies = lm.generate(given, max_new_tokens=limit, temperature=1, seed=seed, ignore_eos=True, **options)
        seconds.append(time.perf_counter() - start)
        tokens.append(sum(len(reply.token_ids) for reply in replies))
    return (tokens[1] - tokens[0]) / (seconds[1] - seconds[0])


rounds = [[rate(options, seed) for options in CASES.values()] for seed in range(args.rounds + 1)][1:]
for column, name in enumerate(CASES):
    ratios = [own[column] / own[0] for own in rounds]
    speed = statistics.median(own[column] for own in rounds)
    print(
        f"{name}: {speed:.0f} tokens/s, ratio {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    )

if args.validated:
    replies = lm.generate(prompts[0], json_schema=SCHEMA, n=args.validated, seed=0, max_new_tokens=160)
    whole = [reply.text for reply in replies if reply.finish_reason != "length"]
    for text in whole:
        jsonschema.validate(json.loads(text), SCHEMA)
    print(f"{len(whole)} of {len(replies)} replies fit the schema, and the rest ran out of tokens.")
