"""What the families that have experts in place of Llama's MLP share."""

from dataclasses import replace
from typing import Any, ClassVar

from jaxllm.errors import JaxLLMError
from jaxllm.families import llama_like
from jaxllm.limits import Experts
from jaxllm.spec import BlockSpec, ExpertsSpec

LAYER_TENSORS = llama_like.LAYER_TENSORS | {
    "experts.router": "mlp.gate.weight",
    "experts.gate": "mlp.experts.{expert}.gate_proj.weight",
    "experts.up": "mlp.experts.{expert}.up_proj.weight",
    "experts.down": "mlp.experts.{expert}.down_proj.weight",
}


class Config(llama_like.Config):
    default_experts: ClassVar[int]
    num_experts: Experts | None = None
    num_local_experts: Experts | None = None  # this and the next are other spellings
    n_routed_experts: Experts | None = None
    num_experts_per_tok: Experts


def with_experts(dense: BlockSpec, config: Config, width: int, where: str, **expert_fields: Any) -> BlockSpec:
    """The layer with experts in place of its MLP. `expert_fields` are further fields of its ExpertsSpec."""
    stated = config.model_dump(include={"num_experts", "num_local_experts", "n_routed_experts"}, exclude_none=True)
    if len({*stated.values()}) > 1:
        raise JaxLLMError(f"{where}: {', but '.join(f'{key} is {value}' for key, value in stated.items())}. Keep one.")
    count = next(iter(stated.values()), config.default_experts)
    active = config.num_experts_per_tok
    if active > count:
        raise JaxLLMError(f"{where}: num_experts_per_tok is {active}, which is more than the {count} experts.")
    return replace(dense, mlp=None, experts=ExpertsSpec(count, active, width, **expert_fields))
