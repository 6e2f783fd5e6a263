"""The forms in which devices can hold a model's weights and its KV cache."""

from dataclasses import dataclass

from jaxllm.errors import JaxLLMError


@dataclass(frozen=True)
class Storage:
    """How weights and cache are held, besides the model's dtype."""

    int8_weights: bool = False
    int8_cache: bool = False
    slack: int = 0  # positions that a local ring holds beyond its window, by which a row can be rolled back

    @classmethod
    def of(cls, quantize: str | None, kv_dtype: str | None = None, slack: int = 0) -> "Storage":
        for name, value in (("quantize", quantize), ("kv_dtype", kv_dtype)):
            if value is not None and not (isinstance(value, str) and value == "int8"):
                raise JaxLLMError(f"{name} must be 'int8', or be left out, not {value!r}.")
        return cls(quantize is not None, kv_dtype is not None, slack)


PLAIN = Storage()
