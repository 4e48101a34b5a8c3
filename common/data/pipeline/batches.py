"""The host's share of a batch: its bytes, sizes and crop boxes, ready for a decoder."""

import io
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from PIL import Image

from .. import images
from ..dataset import BadImage, Dataset
from . import crops
from .sampler import Plan


@dataclass(frozen=True)
class EncodedBatch:
    refusal: Callable[[int, BadImage], Exception]  # names the image at an index
    labels: np.ndarray  # -1 for padding
    images: list[memoryview]
    ordinary: np.ndarray  # whether every decoder gives the same pixels
    boxes: np.ndarray
    flips: np.ndarray
    image_size: int | None = None  # to resize to, if not the decoder's own
    may_fall_back: bool = True  # to Pillow, if the decoder rejects it

    def pillow_crop(self, index: int) -> Image.Image:
        top, left, height, width = self.boxes[index].tolist()
        try:
            image = images.decode(self.images[index])
        except BadImage as error:
            raise self.refusal(index, error) from None
        if image.size == (width, height):
            return image
        return image.crop((left, top, left + width, top + height))


def read_batch(data: Dataset, plan: Plan, crop_areas: tuple[float, float]) -> EncodedBatch:
    def refusal(index: int, cause: BadImage) -> Exception:
        return data.refusal(plan.samples[index], cause)

    encoded = data.read(plan.samples)
    headers: list[images.Header] = []
    try:
        for image in encoded:
            headers.append(images.read_header(image))
    except BadImage as error:
        raise refusal(len(headers), error) from None
    table = np.array(headers, np.int64)
    sizes = table[:, :2]
    ordinary = table[:, 2].astype(bool)

    if plan.is_whole:
        boxes, flips = crops.whole_images(sizes)
    elif plan.draws is None:
        boxes, flips = crops.centre_crops(sizes)
    else:
        boxes, flips = crops.random_crops(sizes, plan.draws, crop_areas)

    labels = data.labels_of(plan.samples)
    labels[plan.real :] = -1
    return EncodedBatch(refusal, labels, encoded, ordinary, boxes, flips, plan.image_size)


def synthetic_batch(size: int) -> EncodedBatch:
    """Crops of one JPEG of ImageNet's usual shape, for warming up without touching the data."""
    random = np.random.default_rng(0)
    shape = (375, 500)
    coarse = Image.fromarray(random.integers(0, 256, (15, 20, 3), np.uint8))
    # Grain brings it to ImageNet's usual 110 kB, on which a decoder's speed depends.
    grainy = np.asarray(coarse.resize(shape[::-1])) + random.normal(0, 8, (*shape, 1))
    jpeg = io.BytesIO()
    Image.fromarray(grainy.clip(0, 255).astype(np.uint8)).save(jpeg, "JPEG", quality=96)

    draws = random.random((size, crops.DRAWS_A_SAMPLE))
    boxes, flips = crops.random_crops(np.tile(shape, (size, 1)), draws, (0.05, 1))
    return EncodedBatch(
        refusal=lambda _, cause: cause,
        labels=np.zeros(size, np.int32),
        images=[memoryview(jpeg.getvalue())] * size,
        ordinary=np.ones(size, bool),
        boxes=boxes,
        flips=flips,
    )
