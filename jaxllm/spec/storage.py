"""How devices hold a model's weights and its KV cache."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from jaxllm.errors import JaxLLMError
from jaxllm.spec.forms import INT8, Form
from jaxllm.spec.models import ModelSpec, Place, VisionSpec, split_path
from jaxllm.spec.parameter import Parameter, Parameters


class Forms(dict[Place, Form]):
    """The form of each quantized matrix. It is never changed, and each call of a `jit` hashes it."""

    def __hash__(self) -> int:  # type: ignore[override]
        return len(self)

    @cached_property
    def name(self) -> str | None:
        return " and ".join(sorted({form.name for form in self.values()})) or None


@dataclass(frozen=True)
class Storage:
    """How weights and cache are held, besides the model's dtype."""

    quantize: str | None = None  # if jaxllm quantizes the weights itself, and so may do it again once they change
    int8_cache: bool = False
    forms: Forms = Forms()  # noqa: RUF009  # of a checkpoint that was published quantized

    @classmethod
    def of(cls, quantize: str | None, kv_dtype: str | None = None, forms: Mapping[Place, Form] = {}) -> "Storage":
        for name, value in (("quantize", quantize), ("kv_dtype", kv_dtype)):
            if value is not None and not (isinstance(value, str) and value == "int8"):
                raise JaxLLMError(f"{name} must be 'int8', or be left out, not {value!r}.")
        storage = cls(quantize, kv_dtype is not None, Forms(forms))
        if quantize and forms:
            raise JaxLLMError(
                f"These weights are {storage.forms.name} already. Leave quantize out, or give it to `jaxllm convert` "
                "together with --dtype, which dequantizes them first."
            )
        return storage

    @property
    def quantized_as(self) -> str | None:
        """The name of the weights' form, unless it is the model's dtype."""
        return self.quantize or self.forms.name

    def merges_exactly(self, itemsize: int) -> bool:
        """Whether weights of so many bytes can take an adapter in. BF16 or int8 would round much of it away."""
        return itemsize >= 4 and not self.quantized_as

    def held(self, parameter: Parameter, layer: int | None, name: str) -> Parameter:
        """The parameter with its form."""
        form = INT8 if self.quantize and parameter.quantizes else self.forms.get((layer, name))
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
            declared[path] = self.held(parameter, layer, name)
        return declared


PLAIN = Storage()


def places_in(spec: ModelSpec, path: str) -> list[Place]:
    """The place of each matrix in the array at a path such as `blocks.3.mlp.gate`."""
    stack, name = split_path(path)
    return [(None, name)] if stack is None else [(layer, name) for layer in spec.stacks[stack].layers]
