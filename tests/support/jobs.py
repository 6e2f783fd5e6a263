"""Training jobs on small data, and what they would train."""

import json

from jaxllm.training.data.tokenizing import TRAINED
from jaxllm.training.job import Job
from jaxllm.training.recipe import Recipe


def write_jsonl(path, *records):
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), "utf-8")
    return path


def job_on(model, data, **options):
    given = {"model": model, "data": data, "seq_length": 64, **options}
    return Job.of(Recipe(**{key: str(x) if hasattr(x, "parent") else x for key, x in given.items() if x is not None}))


def job_for(model, tmp_path, *records, **options):
    return job_on(model, write_jsonl(tmp_path / "data.jsonl", *records), **options)


def examples(rows):
    """The ids and the targets of each example, in the order of the files."""
    spans = sorted(rows.spans.tolist())
    stored = (rows.tokens.read(start, length) for start, length, _ in spans)
    return [((x & ~TRAINED).tolist(), (x[1:][x[1:] >= TRAINED] & ~TRAINED).tolist()) for x in stored]


def targets(job):
    return [job.tokenizer.decode(trained) for _, trained in examples(job.data.rows)]
