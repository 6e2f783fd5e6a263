"""Streams tensors between safetensors and Orbax by a mapping that it is handed. It knows no model.

Its modules are internal. Use `jaxllm.convert` and `jaxllm.export`, or `python -m checkpoints_convert SRC DST`.
"""

__all__: list[str] = []
