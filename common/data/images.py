"""What an encoded image means: its upright size, and its pixels as 8-bit RGB."""

import io
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from .dataset import BadImage, Dataset

MAX_PIXELS = 1 << 27
_HEADERS_SAMPLED = 128
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)
_SEGMENT = struct.Struct(">HH")
_FRAME = struct.Struct(">BHHB")
_HUFFMAN_FRAMES = (0xFFC0, 0xFFC1, 0xFFC2)
_APP1 = 0xFFE1
# Tables, restart interval, comment and APP0 to APP15. libjpeg steps over these as we do, and so
# finds the same frame, which it must: Pillow's buffer has our size.
_SKIPPED_SEGMENTS = frozenset((0xFFC4, 0xFFDB, 0xFFDD, 0xFFFE, *range(0xFFE0, 0xFFF0)))
_START_OF_SCAN = 0xFFDA
_EXIF = b"Exif\0\0"

Image.MAX_IMAGE_PIXELS = None  # MAX_PIXELS takes its place
warnings.filterwarnings("ignore", module=r"PIL\.")  # broken metadata in a usable image

Header = tuple[int, int, bool]  # upright height and width, and whether the image is ordinary


def read_header(data: memoryview) -> Header:
    """Ordinary images look alike in every decoder. The rest are for `decode` alone."""
    if header := _ordinary_jpeg(data):
        return header
    with _opened(data) as image:
        orientation = _orientation(image.info.get("exif"))
        width, height = image.size
        if orientation in _SIDEWAYS:
            width, height = height, width
        simple = image.format == "PNG" and image.mode in ("RGB", "L") and orientation is None
        return height, width, simple and data[-8:-4] == b"IEND"


def sample_sizes(data: Dataset) -> list[tuple[int, int]]:
    """The heights and widths of some of its images, and always of the same ones."""
    count = min(_HEADERS_SAMPLED, len(data))
    samples = np.random.default_rng(0).choice(len(data), count, replace=False)
    sizes = []
    for sample, image in zip(samples, data.read(samples), strict=True):
        try:
            height, width, _ = read_header(image)
        except BadImage as error:
            raise data.refusal(sample, error) from None
        sizes.append((height, width))
    return sizes


def decode(data: memoryview) -> Image.Image:
    """Upright RGB. Transparency is dropped, as torchvision drops it."""
    if header := _ordinary_jpeg(data):
        # Image.open holds the GIL for as long as a small picture takes to decode.
        height, width, _ = header
        with suppress(ValueError):  # below, Pillow names the cause
            return Image.frombytes("RGB", (width, height), data, "jpeg", "RGB", "")

    with _opened(data) as image:
        orientation = _orientation(image.info.get("exif"))
        if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip to white
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        image.load()
        if image.mode != "RGB":
            image = image.convert("RGB")
        return image.transpose(_UPRIGHT[orientation]) if orientation else image


@contextmanager
def _opened(data: memoryview) -> Iterator[Image.Image]:
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise BadImage(
                f"{image.width}x{image.height} exceeds the limit of {MAX_PIXELS:,} pixels"
            )
        # Pillow would clip such a picture to black or to white.
        if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):
            raise BadImage(
                "its pixels are floating-point, signed or 32-bit, so their range is unknown; "
                "save it with 8 or 16 bits"
            )
        yield image
    except BadImage:
        raise
    except UnidentifiedImageError:
        raise BadImage("it is not an image" if data else "it is empty") from None
    except Exception as error:  # Pillow's parsers raise many types
        raise BadImage(f"it cannot be decoded: {error}") from None


def _orientation(exif: bytes | None) -> int | None:
    """None for an image that is upright as stored, or whose EXIF is unreadable."""
    # Image.Exif takes 60 µs, which is twice a rank's whole budget for an image.
    tiff = (exif or b"").removeprefix(_EXIF)
    order = "<" if tiff.startswith(b"II") else ">"
    with suppress(struct.error):
        (start,) = struct.unpack_from(order + "I", tiff, 4)
        (count,) = struct.unpack_from(order + "H", tiff, start)
        for entry in range(start + 2, start + 2 + 12 * count, 12):
            tag, value = struct.unpack_from(order + "H6xH", tiff, entry)
            if tag == ExifTags.Base.Orientation:
                return value if value in _UPRIGHT else None
    return None


def _ordinary_jpeg(data: memoryview) -> Header | None:
    """Nearly every sample takes this path, at a tenth of the cost of opening it with Pillow.

    simplejpeg reads no orientation, and gives up the GIL for each image, which stalls a reader.
    """
    if data[:2] != b"\xff\xd8" or data[-2:] != b"\xff\xd9":
        return None

    position = 2
    header = None
    try:
        while True:
            marker, length = _SEGMENT.unpack_from(data, position)
            if marker == _START_OF_SCAN:
                return header
            if marker in _HUFFMAN_FRAMES:
                bits, height, width, channels = _FRAME.unpack_from(data, position + 4)
                if bits != 8 or channels not in (1, 3) or not 0 < height * width <= MAX_PIXELS:
                    return None
                header = height, width, True
            elif marker == _APP1 and data[position + 4 : position + 10] == _EXIF:
                if _orientation(bytes(data[position + 4 : position + 2 + length])):
                    return None
            elif marker not in _SKIPPED_SEGMENTS:
                return None
            position += 2 + length
    except struct.error:
        return None
