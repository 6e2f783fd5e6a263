"""The largest sizes that a config or a recipe may state. Each is far above any real model's.

Beyond them, merely describing a model could take hours, or overflow the 32-bit integers that devices count in.
"""

from typing import Annotated

from pydantic import Field

MAX_LAYERS = 2**12
MAX_STACKS = 2**9  # the layers of all the segments' periods, each of which is compiled on its own
MAX_WIDTH = 2**20
MAX_HEADS = 2**14
MAX_HEAD_DIM = 2**12
MAX_EXPERTS = 2**16
MAX_VOCABULARY = 2**24
MAX_TOKENS = 2**30  # in a context, a window or a training batch
MAX_ROWS = 2**20  # in a batch
MAX_BEAMS = 32
MAX_STEPS = 2**30
MAX_LORA_RANK = 2**16

Layers = Annotated[int, Field(gt=0, le=MAX_LAYERS)]
Width = Annotated[int, Field(gt=0, le=MAX_WIDTH)]
Heads = Annotated[int, Field(gt=0, le=MAX_HEADS)]
HeadDim = Annotated[int, Field(gt=0, le=MAX_HEAD_DIM)]
Experts = Annotated[int, Field(gt=0, le=MAX_EXPERTS)]
VocabularySize = Annotated[int, Field(gt=0, le=MAX_VOCABULARY)]
Tokens = Annotated[int, Field(gt=0, le=MAX_TOKENS)]
