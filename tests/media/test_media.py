import base64
import io

import av
import numpy as np
import pytest
from PIL import Image, ImageOps

from jaxllm.checkpoints.opening import open_config
from jaxllm.media import images, videos
from jaxllm.media.images import read_image, token_grid
from jaxllm.media.videos import read_video
from tests.support.checkpoints import random_image
from tests.support.models import refused

SPEC = open_config("gemma4-31b").tower.spec
RED, BLUE, GREY, WHITE = (255, 0, 0), (0, 0, 255), (128,) * 3, (255,) * 3


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def halves(mode="RGB"):
    image = Image.new("RGB", (80, 40), RED)
    image.paste(BLUE, (40, 0, 80, 40))
    return image.convert(mode)


def video(container="mp4", codec="mpeg4", frames=50, rotation=0):
    """Frame n has n white columns."""
    with av.open(file := io.BytesIO(), "w", format=container) as output:
        stream = output.add_stream(codec, rate=5, width=64, height=32)
        stream.set_display_rotation(rotation) if rotation else None
        for at in range(frames):
            output.mux(
                stream.encode(
                    av.VideoFrame.from_ndarray(np.tile(np.uint8(255 * (np.arange(64) < at))[:, None], (32, 1, 3)))
                )
            )
        output.mux(stream.encode())
    return file.getvalue()


def test_published_token_counts():
    sizes = ((500, 500), (480, 640), (1080, 1920), (1, 9999), (9999, 1))
    assert [np.prod(token_grid(*size, SPEC, 280)) for size in sizes] == [256, 266, 264, 280, 280]


def test_every_kind_of_image_shows_the_same_colours(tmp_path):
    turned, exif = halves().rotate(90, expand=True), Image.Exif()
    exif[0x0112] = 6
    clear = halves("RGBA")
    clear.paste((0, 0, 0, 0), (40, 0, 80, 40))
    (tmp_path / "a.png").write_bytes(saved(halves()))
    for source, left, right in (
        (tmp_path / "a.png", RED, BLUE),
        ("data:image/png;base64," + base64.b64encode(saved(halves())).decode(), RED, BLUE),
        (np.asarray(halves()), RED, BLUE),
        (saved(halves("P")), RED, BLUE),
        (saved(halves("CMYK"), "JPEG"), RED, BLUE),
        *((saved(turned, kind, exif=exif), RED, BLUE) for kind in ("JPEG", "PNG", "WEBP")),
        *((source, RED, WHITE) for source in (clear, saved(clear), saved(clear, "WEBP"), saved(clear.convert("P")))),
        (saved(Image.new("L", (80, 40), 128), "JPEG"), GREY, GREY),
        (saved(Image.new("I;16", (80, 40), 2**15)), GREY, GREY),
    ):
        pixels = read_image(source, SPEC, 70).pixels
        assert pixels.shape == (240, 528, 3)
        assert np.abs(pixels[100, [50, 480]] - np.array([left, right])).max() < 8


def test_every_exif_orientation_as_pillow_turns_it():
    exif = Image.Exif()
    for exif[0x0112] in range(10):
        data = saved(Image.fromarray(random_image(20, 30)), exif=exif)
        upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
        assert read_image(data, SPEC, 70).digest == read_image(upright, SPEC, 70).digest


def test_bad_images(tmp_path, monkeypatch):
    whole = saved(Image.fromarray(random_image(60, 60)))
    for source, message in (
        (whole[:-200], "corrupt"),
        (saved(Image.fromarray(random_image(60, 60)), "JPEG")[:-200], "corrupt"),
        (b"", "not a PNG, JPEG or WebP"),
        (saved(halves(), "TIFF"), "not a PNG, JPEG or WebP"),
        (saved(halves(), save_all=True, append_images=[halves("L")]), "animated"),
        (saved(Image.new("1", (9000, 9000))), "9000 x 9000 pixels"),
        (tmp_path / "absent.png", "Cannot read .*absent.png"),
        ("https://127.0.0.1/a.png", "none is fetched"),
        ("data:image/png;base64,???", "cannot be decoded"),
        (np.zeros((3, 9, 9), np.uint8), r"shape \[3, 9, 9\]"),
        (np.zeros((9, 9, 3)), "float64"),
        (halves("F"), "range is unknown"),
    ):
        with refused(message):
            read_image(source, SPEC, 70)
    monkeypatch.setattr(images, "MAX_PIXELS", 3599)
    with refused("limit is 3,599"):
        read_image(whole, SPEC, 70)


@pytest.mark.parametrize("kind", [("mp4", "mpeg4"), ("webm", "libvpx"), ("avi", "mpeg4")])
def test_frames_are_evenly_spaced(kind):
    clip = read_video(video(*kind), SPEC, 70, 4)
    assert clip.seconds == [0, 2.4, 5, 7.4]
    assert [round(64 * (frame.pixels > 127).mean()) for frame in clip.frames] == [0, 12, 25, 37]


def test_short_and_turned_videos():
    clip = read_video(video(frames=3, rotation=90), SPEC, 70, 32)
    assert [frame.pixels.shape for frame in clip.frames] == [(528, 240, 3)] * 3


def test_bad_videos(tmp_path, monkeypatch):
    (tmp_path / "a.mp4").write_bytes(video())
    playlist = f"ffconcat version 1.0\nfile '{tmp_path / 'a.mp4'}'\n".encode()
    for source in (b"", video()[:-300], playlist, saved(halves())):
        with refused("corrupt|truncated"):
            read_video(source, SPEC, 70, 4)
    for kind in (("matroska", "mpeg4"), ("webm", "libvpx"), ("avi", "mpeg4")):
        with refused("corrupt|truncated"):
            read_video((data := video(*kind, frames=50))[: len(data) - 1200], SPEC, 70, 4)
    for name, message in (("MAX_FRAMES", "50 frames"), ("MAX_FRAME_PIXELS", "64 x 32 pixels")):
        monkeypatch.setattr(videos, name, 49)
        with refused(message):
            read_video(tmp_path / "a.mp4", SPEC, 70, 4)
