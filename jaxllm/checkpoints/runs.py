"""Reading the adapters of a training run, as changes to the tensors of their base."""

from collections import defaultdict

import numpy as np
from etils.epath import Path

from checkpoints_convert.zarr_io import open_array, read_part
from jaxllm.checkpoints.changes import Change, Changes, Factors, TokenRows
from jaxllm.checkpoints.mapping import PREFIX, leaves_by_path
from jaxllm.families.description import Description
from jaxllm.spec.lora import LORA_A, LORA_B, TOKEN_ROWS, Lora


def read_adapters(step: Path, lora: Lora, description: Description) -> Changes:
    declared = lora.parameters(description.spec)
    leaves = leaves_by_path(description)

    def read(path: str) -> np.ndarray:
        place = step / (PREFIX + path)
        return np.asarray(read_part(open_array(place, declared[path].shape), place), np.float32)

    parts = defaultdict(list)
    for path, adapted in lora.adapted(description.spec).items():
        for entry, a, b in zip(adapted.entries, read(path + LORA_A), read(path + LORA_B), strict=True):
            parts[leaves[path].tensors[entry]].append(Factors(a, b, lora.scale, leaves[path].view.start))
    changes = {name: Change(factors=tuple(sorted(own, key=lambda x: x.first_row))) for name, own in parts.items()}
    for path, name in description.model_tensors.items():
        if path + TOKEN_ROWS in declared:
            changes[name] = Change(rows=TokenRows(np.array(lora.tokens), read(path + TOKEN_ROWS)))
    return changes
