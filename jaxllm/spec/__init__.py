"""A model described as data, without JAX. Families write a spec, and everything else only reads it."""

from jaxllm.spec.models import DEFAULT_MAX_LENGTH, Markers, ModelSpec, Stack, VisionSpec, split_into_periods, split_path
from jaxllm.spec.parts import Activation, AttentionSpec, BlockSpec, ExpertsSpec, NormSpec, RopeSpec

__all__ = [
    "DEFAULT_MAX_LENGTH",
    "Activation",
    "AttentionSpec",
    "BlockSpec",
    "ExpertsSpec",
    "Markers",
    "ModelSpec",
    "NormSpec",
    "RopeSpec",
    "Stack",
    "VisionSpec",
    "split_into_periods",
    "split_path",
]
