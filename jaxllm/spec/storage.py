"""The forms in which devices can hold a model's weights and its KV cache."""

from dataclasses import dataclass

from jaxllm.errors import JaxLLMError
from jaxllm.spec.encoding import Encoding


@dataclass(frozen=True)
class Storage:
    """How weights and cache are held, besides the model's dtype."""

    int8_weights: bool = False
    int8_cache: bool = False
    encoding: Encoding | None = None  # of a checkpoint that was published narrow

    @classmethod
    def of(cls, quantize: str | None, kv_dtype: str | None = None, encoding: Encoding | None = None) -> "Storage":
        for name, value in (("quantize", quantize), ("kv_dtype", kv_dtype)):
            if value is not None and not (isinstance(value, str) and value == "int8"):
                raise JaxLLMError(f"{name} must be 'int8', or be left out, not {value!r}.")
        if quantize and encoding:
            raise JaxLLMError(
                f"These weights are {encoding.name} already. Leave quantize out, or give it to `jaxllm convert` "
                "together with --dtype, which widens them first."
            )
        return cls(quantize is not None, kv_dtype is not None, encoding)

    @property
    def narrow_weights(self) -> str | None:
        """The name of the weights' form, unless it is the model's dtype."""
        if self.encoding:
            return self.encoding.name
        return "int8" if self.int8_weights else None

    def merges_exactly(self, itemsize: int) -> bool:
        """Whether weights of so many bytes can take an adapter in. BF16 or int8 would round much of it away."""
        return itemsize >= 4 and not self.narrow_weights


PLAIN = Storage()
