"""Gemma 4's vision tower, on one image without padding. Patches and tokens are in reading order."""

import numpy as np
from jaxtyping import Float, UInt8

from jaxllm.analysis.reference.equations import Heads, attend, gelu, rope_frequencies, rotate, split_heads, unit_rms
from jaxllm.analysis.reference.tensors import Tensors

Grid = Float[np.ndarray, "rows columns dim"]
_ROOT = "model.vision_tower"


class Gemma4Tower(Tensors):
    def embed(self, image: UInt8[np.ndarray, "height width 3"]) -> Grid:
        side = self.config.get("patch_size", 16)
        rows, columns = image.shape[0] // side, image.shape[1] // side
        patches = [[patch.ravel() for patch in np.hsplit(strip, columns)] for strip in np.vsplit(image, rows)]
        x = self.project(2 * (np.array(patches) / 255 - 0.5), f"{_ROOT}.patch_embedder.input_proj")
        by_column, by_row = self.tensor(f"{_ROOT}.patch_embedder.position_embedding_table")
        return x + by_column[None, :columns] + by_row[:rows, None]

    def block(self, layer: int, x: Grid) -> Grid:
        at, size = f"{_ROOT}.encoder.layers.{layer}", self.config.get("head_dim", 64)
        h = self.norm(x, f"{at}.input_layernorm")
        q, k, v = (split_heads(self.project(h, f"{at}.self_attn.{part}_proj.linear"), size) for part in "qkv")
        q = self._rotate(self.norm(q, f"{at}.self_attn.q_norm"))
        k = self._rotate(self.norm(k, f"{at}.self_attn.k_norm"))
        v = unit_rms(v, self.epsilon)
        q, k, v = (y.reshape(1, -1, *y.shape[2:]) for y in (q, k, v))  # the grid as one sequence
        mixed = attend(q, k, v, window=None, causal=False).reshape(*x.shape[:2], -1)
        x = x + self.norm(self.project(mixed, f"{at}.self_attn.o_proj.linear"), f"{at}.post_attention_layernorm")
        h = self.norm(x, f"{at}.pre_feedforward_layernorm")
        gate, up = (self.project(h, f"{at}.mlp.{part}_proj.linear") for part in ("gate", "up"))
        y = self.project(gelu(gate) * up, f"{at}.mlp.down_proj.linear")
        return x + self.norm(y, f"{at}.post_feedforward_layernorm")

    def tokens(self, x: Grid) -> Float[np.ndarray, "tokens text_dim"]:
        pool = self.config.get("pooling_kernel_size", 3)
        rows, columns, dim = x.shape
        squares = x.reshape(rows // pool, pool, columns // pool, pool, dim)
        pooled = squares.mean(axis=(1, 3)).reshape(-1, dim) * np.sqrt(dim)
        if self.config.get("standardize"):
            pooled = (pooled - self.tensor(f"{_ROOT}.std_bias")) * self.tensor(f"{_ROOT}.std_scale")
        return self.project(unit_rms(pooled, self.epsilon), "model.embed_vision.embedding_projection")

    def _rotate(self, x: Heads) -> Heads:
        """The first half of a head turns with the patch's column, and the second with its row."""
        theta = (self.config.get("rope_parameters") or {}).get("rope_theta", 100)
        first, second = np.split(x, 2, axis=-1)
        frequencies = rope_frequencies(theta, first.shape[-1])
        by_column = rotate(first, frequencies, 1)  # it takes the second axis for the position
        by_row = rotate(second.swapaxes(0, 1), frequencies, 1).swapaxes(0, 1)
        return np.concatenate([by_column, by_row], axis=-1)
