"""A run's data, from the recipe's files to rows."""

import hashlib
import json
from typing import NamedTuple

from etils.epath import Path

from jaxllm.errors import JaxLLMError
from jaxllm.training.data.cache import cache_root
from jaxllm.training.data.corpus import Corpus
from jaxllm.training.data.first_release import old_data
from jaxllm.training.data.folders import find_files
from jaxllm.training.data.packing import Rows, arranged
from jaxllm.training.data.reader import Reader
from jaxllm.training.recipe import Recipe


class Dataset(NamedTuple):
    rows: Rows
    validation_rows: Rows
    digest: str  # the same if the rows to train on are
    stops: list[int | str]  # the ids and texts that end its trained answers
    report: list[str]
    files: list[Path]


def read_dataset(recipe: Recipe, reader: Reader, tokenizer_folder: Path, length: int) -> Dataset:
    root = cache_root(recipe.token_cache)

    def read(locations: list[str], share: float, *, for_validation: bool) -> Dataset:
        files, report = find_files(locations, Path(root.resolve()), for_validation=for_validation)
        corpus = Corpus.of(files, reader, tokenizer_folder, root)
        rows, held, long_ones = arranged(corpus, length, share, recipe.seed, pack=recipe.pack)
        report += [*long_ones, *corpus.notes()]
        if not len(rows):
            raise JaxLLMError(" ".join([f"{', '.join(locations)} has no target to train on.", *report]))
        digest = hashlib.sha256(json.dumps([corpus.digest, len(held.spans)]).encode()).hexdigest()
        return Dataset(rows, held, digest, corpus.stops, report, corpus.files)

    training = read(recipe.data, _held_share(recipe), for_validation=False)
    if not recipe.validation_data:
        return training
    validation = read(recipe.validation_data, 0, for_validation=True)
    return training._replace(validation_rows=validation.rows, report=training.report + validation.report)


def read_old_dataset(recipe: Recipe, old_reader: Reader, reader: Reader, length: int) -> Dataset:
    """For a run that the first release began."""
    old = old_data(recipe.data, old_reader, reader, length, _held_share(recipe), recipe.seed, pack=recipe.pack)
    held = old.held
    if recipe.validation_data:
        held = old_data(recipe.validation_data, old_reader, reader, length, 0, recipe.seed, pack=recipe.pack).training
    return Dataset(old.training, held, old.digest, sorted(old.stops, key=str), old.report, [])


def _held_share(recipe: Recipe) -> float:
    return 0 if recipe.validation_data else recipe.validation_split
