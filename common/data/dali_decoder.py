"""Decodes just the crops with DALI: on the GPU with its hardware decoder, or on the CPU."""

import io
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import cv2
import numpy as np
from nvidia import dali
from nvidia.dali import fn, types

from ..errors import RunError
from .batches import EncodedBatch

Inputs = dict[str, Any]

# The last DALI for CUDA 11 is 1.50, where today's decoders were still experimental.
_DECODERS = fn.experimental.decoders if dali.__version__.startswith("1.") else fn.decoders


class DaliDecoder:
    def __init__(
        self, image_size: int, batch_size: int, threads: int, gpu: int | None, hardware_share: float
    ) -> None:
        self._size, self._batch_size, self._threads = image_size, batch_size, threads
        self._gpu, self._hardware_share = gpu, hardware_share
        # On a CPU, DALI's resize takes as long as the decoding, and OpenCV's a fifth of that.
        self._dali_resizes = gpu is not None
        self._pool = ThreadPoolExecutor(threads)
        cv2.setNumThreads(0)
        self._pipeline = self._build()
        self._sink: Any = None
        self.description = f"DALI {dali.__version__} on the {'CPU' if gpu is None else 'GPU'}"

    def decode(self, batch: EncodedBatch) -> Any:
        inputs = self._inputs(batch)
        try:
            (decoded,) = self._pipeline.run(**inputs)
        except RuntimeError:
            decoded = self._retry(batch, inputs)
        return decoded if self._dali_resizes else self._resize(decoded, batch)

    def hand_over(self, batch: EncodedBatch) -> None:
        self._sink = self._sink or self._build(decodes=False)
        self._sink.run(**self._inputs(batch))

    def _inputs(self, batch: EncodedBatch) -> Inputs:
        # After each box comes the output's size, in which a negative width flips the image.
        widths = np.where(batch.flips, -1, 1) * (batch.side or self._size)
        inputs = {
            "encoded": [np.frombuffer(image, np.uint8) for image in batch.images],
            "boxes": np.column_stack([batch.boxes, np.abs(widths), widths]).astype(np.float32),
        }
        self._substitute(batch, inputs, np.flatnonzero(~batch.ordinary))
        return inputs

    def _build(self, decodes: bool = True) -> Any:
        # The loader prefetches, so that it knows which batch failed. Only the dynamic executor
        # lets it keep several outputs.
        pipeline = dali.Pipeline(
            self._batch_size, self._threads, self._gpu, prefetch_queue_depth=1, exec_dynamic=True
        )
        on_gpu = {"device": "mixed", "hw_decoder_load": self._hardware_share, "affine": False}
        with pipeline:
            encoded = fn.external_source(name="encoded", dtype=types.UINT8, no_copy=True)
            boxes = fn.external_source(name="boxes", dtype=types.FLOAT)
            images = _DECODERS.image_slice(
                encoded,
                start=fn.cast(boxes[:2], dtype=types.INT32),
                shape=fn.cast(boxes[2:4], dtype=types.INT32),
                axes=[0, 1],
                adjust_orientation=False,
                **({} if self._gpu is None else on_gpu),
            )
            if self._dali_resizes:
                images = fn.resize(images, size=boxes[4:])
            pipeline.set_outputs(*((images,) if decodes else (encoded.shape(), boxes)))
        pipeline.build()
        return pipeline

    def _substitute(self, batch: EncodedBatch, inputs: Inputs, indices: np.ndarray) -> None:
        """Let Pillow decode these crops, and give them to DALI as bitmaps."""

        def substitute(index: int) -> None:
            bitmap = io.BytesIO()
            batch.pillow_crop(index).save(bitmap, "BMP")
            inputs["encoded"][index] = np.frombuffer(bitmap.getvalue(), np.uint8)
            inputs["boxes"][index, :2] = 0

        list(self._pool.map(substitute, indices))

    def _retry(self, batch: EncodedBatch, inputs: Inputs) -> Any:
        """DALI names no image when it fails. Pillow either names one, or decodes them all."""
        self._substitute(batch, inputs, np.flatnonzero(batch.ordinary))
        self._pipeline = self._build()
        try:
            return self._pipeline.run(**inputs)[0]
        except RuntimeError as error:
            raise RunError(f"DALI failed on images that Pillow can decode: {error}") from None

    def _resize(self, crops: Any, batch: EncodedBatch) -> np.ndarray:
        flips, side = batch.flips, batch.side or self._size
        pixels = np.empty((len(flips), side, side, 3), np.uint8)

        def fill(first: int) -> None:
            for index in range(first, len(flips), self._threads):
                _shrink(crops.at(index), pixels[index])
                if flips[index]:
                    cv2.flip(pixels[index], 1, pixels[index])

        list(self._pool.map(fill, range(self._threads)))
        return pixels


def _shrink(crop: np.ndarray, target: np.ndarray) -> None:
    """Bilinear skips pixels, and so aliases, beyond a factor of 2. Averaging is 4 times slower."""
    side = len(target)
    factor = max(crop.shape[:2]) / side
    if 2 < factor <= 4:
        crop = cv2.resize(crop, [max(side, (n + 1) // 2) for n in crop.shape[1::-1]])
    method = cv2.INTER_AREA if factor > 4 else cv2.INTER_LINEAR
    cv2.resize(crop, (side, side), target, interpolation=method)
