import base64
import io
import itertools
import struct
import tracemalloc
from fractions import Fraction

import av
import numpy as np
import psutil
import pytest
from PIL import Image, ImageOps

from jaxllm.checkpoints.opening import open_config
from jaxllm.helper_process import Cancelled, cancelled_when
from jaxllm.media import budget, images, sources, videos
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


def video(container="mp4", codec="mpeg4", frames=50, turn=(), times=None, pixel_aspect=None, **options):
    """Frame n has n white columns. `times` are in fifths of a second."""
    with av.open(file := io.BytesIO(), "w", format=container) as output:
        stream = output.add_stream(codec, rate=5, width=64, height=32, options=options)
        stream.set_display_rotation(*turn) if turn else None
        if pixel_aspect:
            stream.codec_context.sample_aspect_ratio = pixel_aspect
        for at, time in enumerate(times or range(frames)):
            frame = av.VideoFrame.from_ndarray(np.tile(np.uint8(255 * (np.arange(64) < at))[:, None], (32, 1, 3)))
            frame.pts = time
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


def numbers(clip):
    return [round(64 * (frame.pixels > 127).mean()) for frame in clip.frames]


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
        (saved(halves("CMYK"), "TIFF"), RED, BLUE),
        (saved(halves(), "ICO", sizes=[(80, 40)]), RED, BLUE),
        *((saved(halves(), x), RED, BLUE) for x in ("GIF", "BMP", "AVIF", "JPEG2000", "PPM", "QOI", "PCX", "TGA")),
        *((saved(turned, kind, exif=exif), RED, BLUE) for kind in ("JPEG", "PNG", "WEBP", "TIFF", "AVIF")),
        (saved(clear, "GIF"), RED, WHITE),
        *((source, RED, WHITE) for source in (clear, saved(clear), saved(clear, "WEBP"), saved(clear.convert("P")))),
        (saved(Image.new("L", (80, 40), 128), "JPEG"), GREY, GREY),
        *((saved(Image.new("I;16", (80, 40), 2**15), x), GREY, GREY) for x in ("PNG", "TIFF", "PPM", "JPEG2000")),
        (saved(Image.new("I;16", (80, 40), 2**15), transparency=2**15), WHITE, WHITE),
    ):
        pixels = read_image(source, SPEC, 70).pixels
        assert pixels.shape == (240, 528, 3)
        assert np.abs(pixels[100, [50, 480]] - np.array([left, right])).max() < 8


@pytest.mark.parametrize("strip_pixels", [2**21, 7000])
@pytest.mark.parametrize("size", [(20, 30), (700, 450)])
def test_every_exif_orientation_as_pillow_turns_and_resizes_it(size, strip_pixels, monkeypatch):
    monkeypatch.setattr(images, "_STRIP_PIXELS", strip_pixels)
    exif = Image.Exif()
    for exif[0x0112] in range(10):
        data = saved(Image.fromarray(random_image(*size)), exif=exif, compress_level=0)
        pixels = read_image(data, SPEC, 70).pixels
        upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        np.testing.assert_array_equal(pixels, upright.resize(pixels.shape[1::-1], Image.Resampling.BICUBIC))


def test_bad_images(tmp_path, monkeypatch):
    whole = saved(Image.fromarray(random_image(60, 60)))
    for source, message in (
        (whole[:-200], "corrupt"),
        (saved(Image.fromarray(random_image(60, 60)), "JPEG")[:-200], "corrupt"),
        (b"", "none of PNG, JPEG"),
        (saved(halves(), "EPS"), "none of PNG, JPEG"),  # which would run Ghostscript
        *((saved(halves(), x, save_all=True, append_images=[halves("L")]), "animated") for x in ("PNG", "GIF", "TIFF")),
        (saved(Image.new("1", (1, 70_000))), "65,536 a side"),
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


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (("mp4", "mpeg4"), {}),
        (("webm", "libvpx"), {"g": "7"}),
        (("avi", "mpeg4"), {"bf": "2"}),
        (("avi", "libx264"), {}),
        (("mp4", "libx264"), {"x264-params": "keyint=13:open-gop=1:b-adapt=0:scenecut=0"}),
        (("matroska", "libx264"), {"x264-params": "keyint=10:intra-refresh=1"}),
    ],
)
def test_frames_are_evenly_spaced(kind, options):
    clip = read_video(video(*kind, **options), SPEC, 70, 4)
    assert clip.seconds == [0, 2.4, 5, 7.4]
    assert numbers(clip) == [0, 12, 25, 37]


@pytest.mark.parametrize("kind", [("mp4", "mpeg4"), ("matroska", "libx264"), ("avi", "mpeg4")])
def test_frames_are_chosen_and_labelled_by_their_own_times(kind):
    assert read_video(video(*kind, times=[0, 5, 250]), SPEC, 70, 4).seconds == [0, 1, 50]
    clip = read_video(video(*kind, times=[*range(40), *range(50, 301, 50)]), SPEC, 70, 4)
    assert (clip.seconds, numbers(clip)) == ([0, 10, 30, 40], [0, 40, 42, 43])


def test_times_count_from_the_first_frame():
    assert read_video(video("matroska", times=[100, 105, 110]), SPEC, 70, 4).seconds == [0, 1, 2]


def test_every_turn_and_flip_of_the_display_matrix():
    corner = np.zeros((32, 64, 3), np.uint8)
    corner[:16, :16] = 255
    for turns, across, down in itertools.product(range(4), (False, True), (False, True)):
        with av.open(file := io.BytesIO(), "w", format="mp4") as output:
            stream = output.add_stream("mpeg4", rate=5, width=64, height=32)
            stream.set_display_rotation(90 * turns, hflip=across, vflip=down)
            output.mux([*stream.encode(av.VideoFrame.from_ndarray(corner)), *stream.encode()])
        shown = np.rot90(corner, turns)[:: -1 if down else 1, :: -1 if across else 1]
        (frame,) = read_video(file.getvalue(), SPEC, 70, 32).frames
        assert np.abs(frame.pixels - read_image(shown, SPEC, 70).pixels.astype(int)).mean() < 3


def test_slanted_and_anamorphic_videos_keep_their_shape():
    for data in (video(frames=3, turn=[45]), video(frames=3, pixel_aspect=Fraction(1, 2))):
        assert [frame.pixels.shape for frame in read_video(data, SPEC, 70, 32).frames] == [(384, 384, 3)] * 3


def test_a_budget_bounds_a_request_and_nothing_else(monkeypatch):
    clip, webp = video(g="5"), saved(halves(), "WEBP")
    for name, limit, read, message in (
        ("MAX_TOKENS", 100, lambda: [read_image(webp, SPEC, 70) for _ in range(2)], "over 100 tokens"),
        ("MAX_IMAGE_BYTES", 80 * 40 * 8, lambda: read_image(webp, SPEC, 70), "Decoding the image takes"),
        ("MAX_VIDEO_PIXELS", 64 * 32, lambda: read_video(clip, SPEC, 70, 4), "16,384 pixels decoded"),  # 8 frames of 50
        ("MAX_CPU_SECONDS", -1, lambda: read_video(clip, SPEC, 70, 4), "takes over -1 s"),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(budget, name, limit)
            read()
            with refused(message), budget.media_budget():
                read()


def test_a_helper_decodes_as_this_process_does():
    image, clip = saved(Image.fromarray(random_image(30, 50)), "AVIF"), video(codec="libx264")

    def read():
        return repr([read_image(image, SPEC, 70), read_video(clip, SPEC, 70, 4)])  # which shows their digests

    with budget.media_budget() as spent:
        in_helper = read()
    assert in_helper == read()
    assert spent.seconds > 0


def test_a_header_that_lies_is_stopped_at_the_limit_on_memory(monkeypatch):
    data, samples = bytearray(video(frames=1)), 30_000_000
    struct.pack_into(">II", data, data.rfind(b"stsz") + 8, 1, samples)
    struct.pack_into(">I", data, data.rfind(b"stts") + 12, samples)
    struct.pack_into(">I", data, data.rfind(b"stsc") + 16, samples)
    with budget.media_budget():
        with refused("empty|takes over 256 MiB"):  # FFmpeg drops an index that it has no memory for
            read_video(bytes(data), SPEC, 70, 4)
        monkeypatch.setattr(budget, "MAX_DECODING_BYTES", 2**24)
        with refused("takes over 16 MiB"):
            read_image(saved(Image.new("1", (8000, 8000))), SPEC, 70)
        assert read_image(saved(halves()), SPEC, 70).tokens == 55


def test_a_helper_is_ended_when_cancelled_or_out_of_time(monkeypatch):
    def helpers():
        return {x for x in psutil.Process().children() if "decoding_program" in str(x.as_dict(["cmdline"]))}

    slow, polls = saved(Image.new("1", (8000, 8000))), itertools.count()
    with budget.media_budget():
        read_image(saved(halves()), SPEC, 70)
    before = helpers()
    with pytest.raises(Cancelled), cancelled_when(lambda: next(polls) > 0), budget.media_budget():
        read_image(slow, SPEC, 70)
    assert helpers() < before
    monkeypatch.setattr(budget, "MAX_CPU_SECONDS", 0.01)
    with refused("takes over 0.01 s"), budget.media_budget():
        read_image(slow, SPEC, 70)
    assert helpers() < before


def test_a_clients_image_writes_nothing_to_the_log(capfd, recwarn):
    tags = b"".join(struct.pack("<HHII", 1000 + at, 7, 10_000, 8) for at in range(100))  # which overlap
    data = saved(halves(), exif=(b"II*\0" + struct.pack("<IH", 8, 100) + tags).ljust(10_008, b"\0"))
    with budget.media_budget():
        read_image(data, SPEC, 70)
    assert not (recwarn.list or capfd.readouterr().err)
    with pytest.warns(UserWarning):
        read_image(data, SPEC, 70)


def test_whitespace_in_a_data_url_takes_no_memory_of_its_own():
    url = "data:a/b;base64," + "YW Jj\r\n" * 50_000
    tracemalloc.start()
    try:
        with sources.opened(url) as file:
            assert file.read() == b"abc" * 50_000
        assert tracemalloc.get_traced_memory()[1] < 4 * len(url)
    finally:
        tracemalloc.stop()


def test_bad_videos(tmp_path, monkeypatch):
    (tmp_path / "a.mp4").write_bytes(video())
    playlist = f"ffconcat version 1.0\nfile '{tmp_path / 'a.mp4'}'\n".encode()
    for source in (b"", video()[:-300], playlist, saved(halves())):
        with refused("corrupt|truncated"):
            read_video(source, SPEC, 70, 4)
    for kind in (("matroska", "mpeg4"), ("webm", "libvpx"), ("avi", "mpeg4")):
        with refused("corrupt|truncated"):
            read_video((data := video(*kind, frames=50))[: len(data) - 1200], SPEC, 70, 4)
    for name, message in (("MAX_FRAMES", "over 49 frames"), ("MAX_FRAME_PIXELS", "64 x 32 pixels")):
        monkeypatch.setattr(videos, name, 49)
        with refused(message):
            read_video(tmp_path / "a.mp4", SPEC, 70, 4)
