"""Both decoders against the pixels that went into each file."""

import io
import struct
import zlib
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from common.data import images
from common.data.dataset import BadImage
from common.data.pipeline import dali_graph
from common.data.pipeline.batches import read_batch, synthetic_batch
from common.data.pipeline.dali_decoder import DaliDecoder
from common.data.pipeline.decoding import DecoderConfig
from common.data.pipeline.loader import Loader
from common.data.pipeline.pillow_decoder import PillowDecoder
from common.data.pipeline.resizing import resize_into
from common.data.pipeline.sampler import Sampler
from common.distributed.cluster import Cluster
from common.engines.selftest.decoder_trial import DecoderTrial, prove_decoder
from common.engines.selftest.ladder import SelfTest
from common.errors import InputError, RunError
from tests.support import encode, load, picture, write

SIZE = 32
PICTURE = picture(1, 96, 144)
GREY = PICTURE.convert("L")
JPEG = encode(PICTURE, quality=98)


def with_orientation(orientation, kind):
    """A file that displays as PICTURE, going by Pillow's own reading of the tag."""
    exif = Image.Exif()
    exif.endian = "<>"[orientation % 2]
    exif[0x010F] = "a camera"
    exif[0x0112] = {6: 8, 8: 6}.get(orientation, orientation)
    stored = PICTURE.copy()
    stored.info["exif"] = exif.tobytes()
    stored = ImageOps.exif_transpose(stored)
    exif[0x0112] = orientation
    return encode(stored, kind, exif=exif, quality=98)


def png(width, height, depth, colour_type, rows):
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    pixels = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")
    )


def deep_png(image, colour_type):
    return png(*image.size, 16, colour_type, (np.asarray(image, "u2") * 257).astype(">u2"))


def translucent():
    image = PICTURE.copy()
    image.putalpha(100)
    return encode(image, "PNG")


ODDITIES = {
    "jpeg": (JPEG, PICTURE),
    "progressive": (encode(PICTURE, quality=98, progressive=True), PICTURE),
    "trailing-bytes": (JPEG + b"junk", PICTURE),
    "grey": (encode(GREY, quality=98), GREY),
    "cmyk": (encode(PICTURE.convert("CMYK"), quality=98), PICTURE),
    "png-named-jpeg": (encode(PICTURE, "PNG"), PICTURE),
    "rgba": (translucent(), PICTURE),
    "palette": (encode(PICTURE.quantize(), "PNG"), PICTURE.quantize()),
    "grey-16-bit": (deep_png(GREY, 0), GREY),
    "tiff-16-bit": (encode(Image.fromarray(np.asarray(GREY, "u2") * 257), "TIFF"), GREY),
    "rgb-16-bit": (deep_png(PICTURE, 2), PICTURE),
    "webp": (encode(PICTURE, "WEBP", quality=98), PICTURE),
    "bmp": (encode(PICTURE, "BMP"), PICTURE),
    "gif": (encode(PICTURE.quantize(), "GIF"), PICTURE.quantize()),
    "one-pixel": (encode(Image.new("RGB", (1, 1), "teal")), Image.new("RGB", (1, 1), "teal")),
    **{f"exif-{n}": (with_orientation(n, "JPEG"), PICTURE) for n in range(1, 9)},
    **{f"exif-{kind}": (with_orientation(6, kind), PICTURE) for kind in ("PNG", "WEBP", "TIFF")},
}


class DaliThroughout(DaliDecoder):
    """The graph that a GPU runs, resize and flip included, on the CPU."""

    def _build(self):
        self._dali_resizes = True
        return super()._build()

    def submit(self, batch):
        pending = super().submit(batch)
        return lambda: pending().as_array()


@pytest.fixture(scope="module", params=["pillow", "dali", "gpu-crops", "gpu-whole-images"])
def decoder(request):
    if request.param in ("pillow", "dali"):
        return DecoderConfig(request.param, SIZE, 4, 2).start()
    whole_images = request.param == "gpu-whole-images"
    return DaliThroughout(DecoderConfig("dali", SIZE, 4, 2, depth=3, whole_images=whole_images))


def one_image(folder, content):
    write(folder / "class" / "image.JPEG", content)
    return load(folder)


def assert_shows(decoder, data, source, mean_error=2):
    sampler = Sampler(1, 4)
    for plan in (next(sampler.training(0, 1, [0])), *sampler.evaluation()):
        batch = read_batch(data, plan, (0.05, 1))
        assert plan.draws is None or 0 < batch.flips.sum() < 4
        for found, (top, left, height, width), flip in zip(
            decoder.submit(batch)(), batch.boxes.tolist(), batch.flips, strict=True
        ):
            crop = source.convert("RGB").crop((left, top, left + width, top + height))
            expected = np.asarray(crop.resize((SIZE, SIZE), Image.Resampling.BILINEAR), float)
            assert np.abs(found - expected[:, :: -1 if flip else 1]).mean() < mean_error


@pytest.mark.parametrize("oddity", ODDITIES)
def test_oddities_decode_to_their_pixels(decoder, tmp_path, oddity):
    content, source = ODDITIES[oddity]
    assert_shows(decoder, one_image(tmp_path, content), source)


@given(st.integers(24, 600), st.integers(24, 600))
def test_opencv_resizes_as_sharply_as_pillow(height, width):
    noise = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    expected = np.asarray(Image.fromarray(noise).resize((48, 48), Image.Resampling.BILINEAR))
    found = np.empty_like(expected)
    resize_into(noise, found)
    assert found.std() == pytest.approx(expected.std(), rel=0.15)


def test_a_6000_pixel_image_shrinks_without_aliasing(decoder, tmp_path):
    # Sampling these stripes without a filter would be off by about 75.
    stripes = Image.fromarray(np.tile(np.uint8([0, 0, 255]), (1000, 2000)))
    assert_shows(decoder, one_image(tmp_path, encode(stripes)), stripes, mean_error=10)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (b"<html>Not found</html>", "it is not an image"),
        (JPEG[: len(JPEG) * 9 // 10], "truncated"),
        (JPEG.replace(b"\xff\xc4", b"\xff\xc4\x00\x04\xff\xff\xff\xc4", 1), "cannot be decoded"),
        (
            png(40, 40, 8, 2, np.zeros((40, 120), "u1")).replace(b"IDATx", b"IDATy"),
            "cannot be decoded",
        ),
        (png(20_000, 20_000, 8, 0, []), "20000x20000 exceeds the limit"),
        (encode(Image.new("F", (8, 8), 0.5), "TIFF"), "their range is unknown"),
        (encode(Image.new("I", (8, 8), 200), "TIFF"), "their range is unknown"),
    ],
    ids=["empty", "text", "cut", "bad-table", "bad-png", "huge", "float", "32-bit"],
)
def test_a_bad_image_is_named(decoder, tmp_path, content, cause):
    for name in "abd":
        write(tmp_path / "class" / f"{name}.jpg", JPEG)
    write(tmp_path / "class" / "c.jpg", content)
    loader = Loader(load(tmp_path), Sampler(4, 4).evaluation(), decoder.submit, 2)
    with closing(loader), pytest.raises(InputError, match=rf"class/c\.jpg: .*{cause}"):
        next(loader)


@pytest.mark.parametrize("image", [PICTURE, GREY], ids=["colour", "grey"])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"keep_rgb": True}], ids=str)
def test_an_ordinary_jpeg_has_the_pixels_that_image_open_gives(image, options):
    content = encode(image, **options)
    assert images.read_header(memoryview(content))[2]
    expected = Image.open(io.BytesIO(content)).convert("RGB")
    assert np.array_equal(images.decode(memoryview(content)), expected)


def test_a_frame_that_only_libjpeg_would_find_is_not_ordinary():
    """A restart marker has no length, so what follows it must not be stepped over."""
    hidden = encode(picture(1, 96, 2000))[2:]
    content = b"\xff\xd8\xff\xd0" + struct.pack(">H", len(hidden) + 2) + hidden + JPEG[2:]
    assert images.read_header(memoryview(content)) == (96, 2000, False)


@given(st.integers(0, 700), st.binary(min_size=1, max_size=4), st.sampled_from(list(ODDITIES)))
def test_a_corrupt_header_never_crashes(position, junk, oddity):
    content = bytearray(ODDITIES[oddity][0])
    content[position : position + len(junk)] = junk
    try:
        height, width, _ = images.read_header(memoryview(bytes(content)))
        decoded = images.decode(memoryview(bytes(content)))
    except BadImage:
        return
    assert (decoded.size, decoded.mode) == ((width, height), "RGB")


def test_batches_in_flight_keep_their_order_past_one_that_dali_rejects(tmp_path, capsys):
    for index in range(8):
        write(tmp_path / "class" / f"{index}.jpg", encode(picture(index), quality=98))
    data = load(tmp_path)
    batches = [read_batch(data, plan, (1, 1)) for plan in Sampler(8, 2).evaluation()]
    # Pillow reads a TGA file, and DALI does not.
    batches[1].images[0] = memoryview(encode(picture(2), "TGA"))
    decoder = DaliThroughout(DecoderConfig("dali", SIZE, 2, 2, depth=3))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(images, "decode", lambda encoded: Image.open(io.BytesIO(encoded)))
        for batch, pending in [(batch, decoder.submit(batch)) for batch in batches]:
            expected = PillowDecoder(SIZE, 1).submit(batch)()
            assert np.abs(pending().astype(float) - expected).mean() < 2
    assert capsys.readouterr().err.count("DALI has rejected 1 batch(es), left to Pillow") == 1


def test_running_out_of_memory_is_not_hidden_by_pillow():
    def fail():
        raise RuntimeError("Can't allocate 1073741824 bytes on device 0")

    decoder = DaliThroughout(DecoderConfig("dali", SIZE, 2, 2, depth=2))
    pending = decoder.submit(synthetic_batch(2))
    decoder._pipeline.outputs = fail
    with pytest.raises(RunError, match="DALI failed: Can't allocate"):
        pending()


@pytest.mark.parametrize("whole_images", [False, True])
def test_dali_accepts_the_gpus_graph(whole_images, monkeypatch):
    way = DecoderConfig("dali", 224, 400, 6, gpu=0, depth=5, whole_images=whole_images)
    pipeline = dali_graph.dali.Pipeline
    monkeypatch.setattr(dali_graph.dali, "Pipeline", lambda b, t, _, **o: pipeline(b, t, None, **o))
    graph = dali_graph.define_pipeline(way, resizes=True).serialize()
    assert b"mixed" in graph and b"preallocate_width_hint" in graph


@pytest.mark.slow
def test_a_machine_whose_gpu_cannot_decode_uses_its_cpu():
    said, way = [], DecoderConfig("dali", SIZE, 4, 2, gpu=63, depth=2)
    assert prove_decoder(way, SelfTest(Cluster(), "no such GPU", said.append)) == way.on_cpu
    dropped = [line.split(": ")[1] for line in said if "dropped" in line]
    assert dropped == [f"dropped decoding {part} on the GPU" for part in ("crops", "whole images")]


@pytest.mark.parametrize("size", [32, 224])
def test_the_decoding_trial_passes_right_pixels_and_catches_a_missed_flip(size, monkeypatch):
    way = DecoderConfig("dali", size, 16, 2, depth=3, whole_images=True)
    assert DecoderTrial(way)() > 0 and DecoderTrial(way.on_cpu)() > 0

    inputs = DaliDecoder._inputs

    def unflipped(decoder, batch):
        return inputs(decoder, replace(batch, flips=batch.flips & False))

    monkeypatch.setattr(DaliDecoder, "_inputs", unflipped)
    with pytest.raises(RunError, match="levels off Pillow's"):
        DecoderTrial(way)()
