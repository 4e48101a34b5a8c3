"""The host's share of a batch: its bytes, sizes and crop boxes, ready for a decoder."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from . import crops, images
from .dataset import BadImage, Dataset
from .sampler import Plan


@dataclass(frozen=True)
class EncodedBatch:
    data: Dataset
    samples: np.ndarray
    labels: np.ndarray  # -1 for padding
    images: list[memoryview]
    ordinary: np.ndarray
    boxes: np.ndarray
    flips: np.ndarray

    def pillow_crop(self, index: int) -> Image.Image:
        top, left, height, width = self.boxes[index].tolist()
        try:
            return images.decode(self.images[index]).crop((left, top, left + width, top + height))
        except BadImage as error:
            raise self.data.refusal(self.samples[index], error) from None


def read_batch(data: Dataset, plan: Plan, crop_areas: tuple[float, float]) -> EncodedBatch:
    encoded = data.read(plan.samples)
    headers: list[images.Header] = []
    try:
        for image in encoded:
            headers.append(images.read_header(image))
    except BadImage as error:
        raise data.refusal(plan.samples[len(headers)], error) from None
    table = np.array(headers, np.int64)
    sizes, ordinary = table[:, :2], table[:, 2].astype(bool)
    if plan.draws is None:
        boxes, flips = crops.centre_crops(sizes)
    else:
        boxes, flips = crops.random_crops(sizes, plan.draws, crop_areas)
    labels = data.labels[plan.samples]
    labels[plan.real :] = -1
    return EncodedBatch(data, plan.samples, labels, encoded, ordinary, boxes, flips)
