"""Gemma 4's full-size vision tower on CPU beside transformers, with random weights, on one image. They take turns."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil

import jaxllm
from jaxllm.families.presets import config_path
from jaxllm.files import read_json
from jaxllm.media.images import read_image

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rounds", type=int, default=3)
args = parser.parse_args()

config = read_json(config_path("gemma4-31b"))
image = Image.fromarray(np.random.default_rng(0).integers(256, size=(480, 640, 3), dtype=np.uint8))
one_layer = {"num_hidden_layers": 1, "layer_types": None, "hidden_size": 64, "intermediate_size": 64}
small = config | {"text_config": config["text_config"] | one_layer}  # the text model does not run
image_encoder = jaxllm.random_model(small, dtype="bfloat16", max_length=512, max_batch_size=1)._image_encoder


def ours() -> object:
    return image_encoder.see(
        [(0, 0, read_image(image, image_encoder.tower.spec, 280))], 1, 280
    ).embeddings.block_until_ready()


@torch.inference_mode()
def theirs(tower: torch.nn.Module) -> object:
    inputs = Gemma4ImageProcessorPil()(image, return_tensors="pt")
    return tower(inputs["pixel_values"], inputs["image_position_ids"])


def seconds(encode: Callable[[], object]) -> float:
    start = time.perf_counter()
    encode()
    return time.perf_counter() - start


engines: dict[str, Callable[[], object]] = {"jaxllm bfloat16": ours}
for dtype in ("bfloat16", "float32"):
    built = transformers.AutoModel.from_config(transformers.Gemma4VisionConfig(**config["vision_config"]), dtype=dtype)
    engines[f"transformers {dtype}"] = partial(theirs, built.eval())
rounds = [list(map(seconds, engines.values())) for _ in range(1 + args.rounds)][1:]
own, *peers = medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
for name, median in zip(engines, medians, strict=True):
    print(f"{name}: {median:.2f} s")
print(f"jaxllm is {min(peers) / own:.2f} times as fast as the best of transformers")
