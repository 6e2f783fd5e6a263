"""The two narrow forms in which models are published: MXFP4 and block FP8."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from jaxllm.spec.parameter import Parameter


@dataclass(frozen=True)
class Encoding:
    """Each value of a matrix is a short float, its *code*, times the scale of the block that it lies in."""

    name: Literal["MXFP4", "FP8"]
    block: tuple[int, int]  # the rows and the columns that share a scale
    experts_only: bool = False  # whether the other matrices of a layer are wide

    @property
    def is_mxfp4(self) -> bool:
        return self.name == "MXFP4"

    @property
    def codes_a_byte(self) -> int:
        return 2 if self.is_mxfp4 else 1

    @property
    def scale_bytes(self) -> int:
        """MXFP4 stores only the exponent of a power of two, and FP8 a float32."""
        return 1 if self.is_mxfp4 else 4

    def covers(self, parameter: Parameter) -> bool:
        """Embeddings, the head and routers are never encoded."""
        return parameter.kind == "matrix" and parameter.quantizes and (parameter.indexed or not self.experts_only)

    def kept(self, parameters: Sequence[tuple[Parameter, bool]]) -> "Encoding | None":
        """What is left of it once some matrices have changed. Each parameter comes with whether it still has its codes.

        Encoding a changed matrix again would round the change away, so it is held wide, and others of its kind too.
        """
        for encoding in (self, replace(self, experts_only=True)):
            covered = [has_codes for parameter, has_codes in parameters if encoding.covers(parameter)]
            if covered and all(covered):
                return encoding
        return None

    def blocks_in(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of a matrix's scales. The blocks at its far edges may be short."""
        *leading, rows, columns = shape
        return (*leading, -(-rows // self.block[0]), -(-columns // self.block[1]))


MXFP4 = Encoding("MXFP4", (1, 32), experts_only=True)
MXFP4_BLOCK_BYTES = 16  # a checkpoint gives the codes of a block an axis of their own
