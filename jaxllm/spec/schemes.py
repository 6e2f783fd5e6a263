"""What a checkpoint's config says of its quantized matrices: which they are, their forms, and how they are stored."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from jaxllm.spec.forms import INT8, Form

# Whose names and packing a matrix's tensors have. The last two are compressed-tensors'.
Convention = Literal["jaxllm", "gpt-oss", "deepseek", "unpacked", "packed"]


class Scheme(NamedTuple):
    form: Form
    convention: Convention
    of_inputs: tuple[str, ...] = ()  # tensors with a calibrated scale for the activations, which only travel along


@dataclass(frozen=True)
class Quantization:
    """A target is a module's name, a class's name, or "re:" and a regular expression for names."""

    schemes: tuple[tuple[str, Scheme], ...]  # by target; the first that matches applies
    ignored: tuple[str, ...] = ()
    # Once the files are known: the matrices that they hold quantized, by the names that those would have otherwise.
    # That overrules the targets, whose names and classes differ from one version of transformers to the next.
    in_files: frozenset[str] | None = None
    has_linear_experts: bool = False  # whether those files have tensors for each expert, which the family fuses

    def scheme_for(self, tensor: str, spellings: Sequence[str], kind: str | None) -> Scheme | None:
        """`spellings` are the names of the tensor's module, and `kind` is its class."""

        def matches(target: str) -> bool:
            if target.startswith("re:"):
                return any(re.match(target[3:], name) for name in spellings)
            return target == kind or target in spellings

        if self.in_files is None:
            if not kind or any(map(matches, self.ignored)):
                return None
            return next((scheme for target, scheme in self.schemes if matches(target)), None)
        if tensor not in self.in_files:
            return None
        *specific, (_, otherwise) = self.schemes
        return next((scheme for target, scheme in specific if matches(target)), otherwise)


CONVERTED_TO_INT8 = Quantization((("re:", Scheme(INT8, "jaxllm")),))
