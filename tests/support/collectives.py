"""Reading a compiled program for what its devices exchange."""

import re

COLLECTIVE = re.compile(r" (all-reduce|all-gather|all-to-all|reduce-scatter|collective-[a-z]+)(?:-start)?\(")


def exchanged_shapes(compiled):
    lines = (line.split(" = ")[1] for line in compiled.as_text().splitlines() if COLLECTIVE.search(line))
    results = (re.findall(r"\w\[([\d,]+)\]", line[: COLLECTIVE.search(line).start()]) for line in lines)
    return [tuple(map(int, sizes.split(","))) for result in results for sizes in result]
