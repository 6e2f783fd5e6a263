"""The one declaration of a parameter.

Loading, sharding, initialisation, quantization, weight decay, Muon, freezing and LoRA all read it.
"""

from typing import Literal, NamedTuple

from jaxllm.spec.forms import Form

# An embedding has a row for each token or position, so the head is one too. A constant is never trained.
# A parameter that a user adds without a kind is "other": it is trained, but gets no weight decay and no Muon.
Kind = Literal["matrix", "embedding", "gain", "bias", "constant", "other"]
# These are the logical axes of an array's last dimensions. Dimensions before them, such as a stack's, stay whole.
Axes = tuple[str | None, ...]


class Uniform(NamedTuple):
    """An initialiser. It draws each value from `centre - radius` to `centre + radius`."""

    centre: float
    radius: float


ZEROS = Uniform(0.0, 0.0)
ONES = Uniform(1.0, 0.0)
# Random gains and biases vary, so that a test notices one that is left out.
NEAR_ONE = Uniform(1.0, 0.2)
NEAR_ZERO = Uniform(0.0, 0.02)


class Parameter(NamedTuple):
    """A matrix has the shape [outputs, inputs], as PyTorch stores it."""

    shape: tuple[int, ...]
    axes: Axes
    kind: Kind
    init: Uniform
    quantizes: bool = False  # whether a quantized model may hold it as codes
    indexed: bool = False  # whether its kernel takes the whole stack, and reads only what it needs of one layer
    narrows: bool = True  # whether a BF16 model or checkpoint holds it as BF16, and not as float32
    form: Form | None = None  # which `Storage` gives it, if it is held quantized

    @property
    def adaptable(self) -> bool:
        """Whether LoRA can adapt it, if it is in a layer."""
        return self.kind == "matrix" and not self.indexed

    def stacked(self, layers: int) -> "Parameter":
        return self._replace(shape=(layers, *self.shape))


Parameters = dict[str, Parameter]  # by paths such as `blocks.0.mlp.gate`, which are those of the model's attributes


def matrix(shape: tuple[int, ...], axes: Axes, *, quantizes: bool = True, indexed: bool = False) -> Parameter:
    """Its random values keep the variance of their input."""
    return Parameter(shape, axes, "matrix", Uniform(0.0, (3 / shape[-1]) ** 0.5), quantizes, indexed)


def embedding(shape: tuple[int, ...], axes: Axes) -> Parameter:
    return matrix(shape, axes)._replace(kind="embedding")


def vector(length: int, kind: Kind, init: Uniform) -> Parameter:
    return Parameter((length,), (None,), kind, init)


def bias_of(weight: Parameter) -> Parameter:
    """It has a value for each output of the matrix, and is sharded as those are."""
    return Parameter(weight.shape[:-1], weight.axes[:-1], "bias", NEAR_ZERO)


def within(module: str, parameters: Parameters) -> Parameters:
    return {f"{module}.{path}": parameter for path, parameter in parameters.items()}
