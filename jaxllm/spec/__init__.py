"""A model described as data, without JAX. Families write a spec, and everything else only reads it."""

from jaxllm.spec.attention import AttentionPart, AttentionSpec, RopeSpec
from jaxllm.spec.block import BlockSpec
from jaxllm.spec.feed_forward import Activation, Clamp, ExpertsSpec, MLPSpec, SigmoidRouting
from jaxllm.spec.latent_attention import LatentAttentionSpec
from jaxllm.spec.models import USUAL_LENGTH, Markers, ModelSpec, VisionSpec, split_path
from jaxllm.spec.part import NormSpec
from jaxllm.spec.per_layer_input import PerLayerEmbeddingSpec, PerLayerInputSpec
from jaxllm.spec.segments import Segment, Stack, period_and_tail, segments_of

__all__ = [
    "USUAL_LENGTH",
    "Activation",
    "AttentionPart",
    "AttentionSpec",
    "BlockSpec",
    "Clamp",
    "ExpertsSpec",
    "LatentAttentionSpec",
    "MLPSpec",
    "Markers",
    "ModelSpec",
    "NormSpec",
    "PerLayerEmbeddingSpec",
    "PerLayerInputSpec",
    "RopeSpec",
    "Segment",
    "SigmoidRouting",
    "Stack",
    "VisionSpec",
    "period_and_tail",
    "segments_of",
    "split_path",
]
