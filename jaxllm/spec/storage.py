"""How devices hold a model's weights and its KV cache."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from jaxllm.errors import JaxLLMError
from jaxllm.spec.forms import INT8, WHOLE, Form, Fp8Form, Int4Form, Int8Form, MatmulKernel
from jaxllm.spec.models import ModelSpec, Place, VisionSpec, split_path
from jaxllm.spec.parameter import Parameter, Parameters

_WIDE_MODEL = 4096  # from this width on, a group has twice the inputs
_SMALLEST_GROUP = 8  # a stored word has so many codes


class Recipe(NamedTuple):
    """What jaxllm makes of a model's matrices, when it quantizes them itself."""

    form: Form
    quantizes_tables: bool = False  # the embeddings and the head

    def form_for(self, spec: ModelSpec) -> Form:
        """A model has one size of group, since vLLM needs that of the matrices that it fuses."""
        if (group := self.form.block[1]) == WHOLE:
            return self.form
        group = math.gcd(2 * group if spec.dim >= _WIDE_MODEL else group, spec.common_inputs)
        if group < _SMALLEST_GROUP:
            raise JaxLLMError(
                f"{self.form.name} needs matrices whose inputs are a multiple of {_SMALLEST_GROUP}, and some of this "
                "model's are not. Quantize it to 8 bits."
            )
        return replace(self.form, block=(1, group))

    def form_of(self, spec: ModelSpec, parameter: Parameter) -> Form | None:
        is_quantized = parameter.quantizes and (self.quantizes_tables or parameter.kind == "matrix")
        return self.form_for(spec) if is_quantized else None

    def makes(self, form: Form) -> bool:
        """Whether that is its form, but for the size of a group and the dtype of its scale."""
        if self.form.block[1] != WHOLE and form.block[1] != WHOLE:
            form = replace(form, block=(form.block[0], self.form.block[1]), scale_dtype=self.form.scale_dtype)
        return form == self.form


RECIPES = {  # by the value of `quantize`
    "int8": Recipe(INT8, quantizes_tables=True),
    "fp8": Recipe(Fp8Form(quantizes_inputs=True)),
    "w8a8": Recipe(Int8Form(quantizes_inputs=True)),
    "int4": Recipe(Int4Form(block=(1, 32), scale_dtype="bfloat16")),
}


class Forms(dict[Place, Form]):
    """The form of each quantized matrix. It is never changed, and each call of a `jit` hashes it."""

    def __hash__(self) -> int:  # type: ignore[override]
        return len(self)

    @cached_property
    def distinct(self) -> frozenset[Form]:
        return frozenset(self.values())


@dataclass(frozen=True)
class Storage:
    """How weights and cache are held, besides the model's dtype."""

    quantize: str | None = None  # if jaxllm quantizes the weights itself, and so may do it again once they change
    int8_cache: bool = False
    forms: Forms = Forms()  # noqa: RUF009  # of a checkpoint that was published quantized

    @classmethod
    def of(cls, quantize: str | None, kv_dtype: str | None = None, forms: Mapping[Place, Form] = {}) -> "Storage":
        for name, value, choices in (("quantize", quantize, RECIPES), ("kv_dtype", kv_dtype, ["int8"])):
            if value is not None and not (isinstance(value, str) and value in choices):
                raise JaxLLMError(f"{name} must be {', '.join(map(repr, choices))}, or be left out, not {value!r}.")
        stored = cls(None, kv_dtype is not None, Forms(forms))
        if quantize and not all(map(RECIPES[quantize].makes, stored.distinct_forms)):
            raise _already_quantized(stored.form_names, quantize)
        return stored if forms else replace(stored, quantize=quantize)

    @property
    def recipe(self) -> Recipe | None:
        return RECIPES[self.quantize] if self.quantize else None

    @property
    def distinct_forms(self) -> frozenset[Form]:
        return frozenset([self.recipe.form]) if self.recipe else self.forms.distinct

    @property
    def matmuls(self) -> frozenset[MatmulKernel]:
        """The 8-bit matmuls that its forms ask for."""
        return frozenset(form.matmul for form in self.distinct_forms if form.matmul)

    @property
    def form_names(self) -> str | None:
        return " and ".join(sorted({form.name for form in self.distinct_forms})) or None

    @property
    def quantized_as(self) -> str | None:
        """The name of the weights' form, unless it is the model's dtype."""
        return self.quantize or self.form_names

    def merges_exactly(self, itemsize: int) -> bool:
        """Whether weights of so many bytes can take an adapter in. BF16 or codes would round much of it away."""
        return itemsize >= 4 and not self.quantized_as

    def held(self, spec: ModelSpec, parameter: Parameter, layer: int | None, name: str) -> Parameter:
        """The parameter with its form."""
        form = self.recipe.form_of(spec, parameter) if self.recipe else self.forms.get((layer, name))
        return parameter._replace(form=form) if form else parameter

    def stacked(self, spec: ModelSpec) -> ModelSpec:
        """The same model, in stacks whose layers have the same forms."""
        return spec.split_by(self.forms) if self.forms else spec

    def parameters(self, spec: ModelSpec | VisionSpec) -> Parameters:
        """Those of the `stacked` spec, with their forms."""
        if not self.quantized_as or isinstance(spec, VisionSpec):
            return spec.parameters
        spec, declared = self.stacked(spec), {}
        for path, parameter in spec.parameters.items():
            layer, name = places_in(spec, path)[0]
            declared[path] = self.held(spec, parameter, layer, name)
        return declared


PLAIN = Storage()


def checked_quantize(asked: str | None, stored: str | None) -> str | None:
    """`stored` is what a checkpoint was converted with, if its config does not say so."""
    Storage.of(asked)
    if asked and stored and asked != stored:
        raise _already_quantized(stored, asked)
    return asked or stored


def _already_quantized(name: str | None, asked: str) -> JaxLLMError:
    return JaxLLMError(
        f"These weights are {name} already, in another way than quantize={asked!r} makes. Leave quantize out, or give "
        "it to `jaxllm convert` together with --dtype, which dequantizes them first."
    )


def places_in(spec: ModelSpec, path: str) -> list[Place]:
    """The place of each matrix in the array at a path such as `blocks.3.mlp.gate`."""
    stack, name = split_path(path)
    return [(None, name)] if stack is None else [(layer, name) for layer in spec.stacks[stack].layers]
