"""What a layer lends to the later ones that share its KV cache.

Those borrowers need the ring as the lender read it. Where the lender reads before it writes, its chunk could overwrite
keys that their first queries need. So there its write waits until the last layer has run.
"""

from dataclasses import dataclass, field

import jax
from jaxtyping import Array, Float, Int

from jaxllm.kernels.attention import write_late
from jaxllm.kernels.backend import Backend
from jaxllm.kernels.ring import Chunk, Ring, Span


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Loan:
    """A scan treats the layers of a stack alike. So each of them makes a loan, though only the last one's is read."""

    chunk: Chunk
    layer: Int[Array, "*stack"]  # the lender's entry in its ring
    awaits_write: bool = field(metadata={"static": True})  # whether there is a ring, which does not hold the chunk yet


def last_of(stacked: Loan) -> Loan:
    return jax.tree.map(lambda x: x[-1], stacked)


def settled(ring: Ring, stacked: Loan, span: Span, output: Float[Array, "batch time dim"], backend: Backend) -> Ring:
    """The ring with the chunk of each of its layers. `output` is that of the model's last layer."""
    if not stacked.awaits_write:
        return ring

    def add(ring: Ring, loan: Loan) -> tuple[Ring, None]:
        return write_late(ring, loan.chunk, loan.layer, span, output[:, 0, 0], backend), None

    return jax.lax.scan(add, ring, stacked)[0]
