"""Pictures against transformers. Its video processor needs torchvision, so frames go through the image one."""

import json
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from PIL import Image

from jaxllm.analysis import verify
from jaxllm.media.parts import listed_media
from tests.support import checkpoints
from tests.support.checkpoints import random_image
from tests.support.models import assert_close, load

pytestmark = pytest.mark.peer
IMAGE, VIDEO = "<|plamo:image|>", "<|plamo:video|>"
FRAMES = np.stack([random_image(20, 30, seed) for seed in range(100)])
# Every image is far longer than the window of 4.
CASES = [
    (f"ab{IMAGE}cd", [random_image(50, 50)], None),
    (f"{IMAGE}a{IMAGE}bc", [random_image(700, 300), random_image(9, 200)], None),
    (f"a {VIDEO}bc", [], FRAMES),
]


def pixels_of(pictures):
    from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil

    return Gemma4ImageProcessorPil(max_soft_tokens=70)(list(map(Image.fromarray, pictures)), return_tensors="pt")


def their_inputs(lm, text, images, video):
    import torch
    from transformers import video_utils
    from transformers.models.gemma4.processing_gemma4 import Gemma4Processor

    names = SimpleNamespace(**{f"{name}_token": f"<|plamo:{name}|>" for name in checkpoints.PICTURE_MARKERS})
    if video is None:
        made, pieces = pixels_of(images), text.split(IMAGE)
        text = pieces[0] + "".join(
            Gemma4Processor.replace_image_token(names, made, at) + x for at, x in enumerate(pieces[1:])
        )
        inputs = {"pixel_values": made["pixel_values"], "image_position_ids": made["image_position_ids"]}
    else:
        metadata = video_utils.VideoMetadata(total_num_frames=len(video), fps=24)
        metadata.frames_indices = video_utils.default_sample_indices_fn(metadata, num_frames=3)
        made = pixels_of(video[metadata.frames_indices])
        known = {"num_soft_tokens_per_video": made["num_soft_tokens_per_image"], "video_metadata": [metadata]}
        text = text.replace(VIDEO, Gemma4Processor.replace_video_token(names, known, 0))
        inputs = {"pixel_values_videos": made["pixel_values"], "video_position_ids": made["image_position_ids"]}
        inputs["num_frames_per_video"] = torch.tensor([3])
    return lm.tokenizer.encode(text), made, inputs


@pytest.mark.parametrize(
    ("mesh", "changes"),
    [
        ("tp=1", {}),
        ("dp=2,tp=4", checkpoints.EXPERTS),
        pytest.param("dp=2,tp=4", {}, marks=pytest.mark.exhaustive),
        pytest.param("tp=1", checkpoints.EXPERTS, marks=pytest.mark.exhaustive),
    ],
)
def test_logits_with_and_without_the_cache(tmp_path, mesh, changes):
    import torch
    import transformers

    source = checkpoints.write_seeing_gemma(tmp_path, **changes)
    lm = load(source, mesh=mesh, max_length=256, max_batch_size=2)
    peer = transformers.Gemma4ForConditionalGeneration.from_pretrained(source, dtype=torch.float32)
    texts, images, videos = map(list, zip(*CASES, strict=True))
    replies = lm.generate(texts, images=images, videos=videos, max_new_tokens=6, ignore_eos=True, logprobs=0)
    rows, expected = [], []
    for case, reply in zip(CASES, replies, strict=True):
        prompt, made, inputs = their_inputs(lm, *case)
        ours = lm._builder.encode(case[0], listed_media(*case[1:]))
        assert ours.ids == prompt
        for (_, picture), values, places in zip(
            ours.images, made["pixel_values"], made["image_position_ids"], strict=True
        ):
            patches, own = (x[: 9 * picture.tokens] for x in picture.patches(lm._builder.sight.spec))
            order = np.lexsort(own.T)
            assert np.array_equal(own[order], places[places[:, 0] >= 0])
            assert_close(patches[order] / 255, values[: len(order)], 1e-7)
        ids = torch.tensor([prompt + reply.token_ids])
        kinds = (ids == peer.config.image_token_id) + 2 * (ids == peer.config.video_token_id)
        with torch.inference_mode():
            expected.append(peer(ids, mm_token_type_ids=kinds, **inputs).logits[0].numpy())
        logprobs = np.asarray(jax.nn.log_softmax(expected[-1][-7:-1]))
        assert_close(reply.logprobs, logprobs[np.arange(6), reply.token_ids])
        rows.append(ids[0].tolist() + [0] * (256 - ids.shape[1]))
    for actual, wanted in zip(np.asarray(lm.logits(rows, images=images, videos=videos)), expected, strict=True):
        assert_close(actual[: len(wanted)], wanted)


def test_verify_compares_the_tower_with_transformers(run, tmp_path, monkeypatch):
    def failed_rungs():
        report = json.loads(run("verify", source, "--mesh", "tp=1", "--against", "transformers", "--json")[1])
        return [(row["rung"], row["where"]) for row in report["rungs"] if row["status"] == "FAILED"]

    source = checkpoints.write_seeing_gemma(tmp_path, num_hidden_layers=1, layer_types=["full_attention"])
    assert failed_rungs() == []
    theirs = verify.peer.image_tokens
    monkeypatch.setattr(verify.peer, "image_tokens", lambda model, image: theirs(model, image[:, ::-1]))
    assert failed_rungs() == [("transformers", "the tower")]
