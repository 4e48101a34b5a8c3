"""Decodes with DALI: on the GPU with several batches in flight, or on the CPU."""

import io
import re
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import cv2
import numpy as np
from nvidia import dali

from ...distributed.failures import is_out_of_memory
from ...errors import RunError
from ...terminal import warn
from .batches import EncodedBatch, synthetic_batch
from .dali_graph import define_pipeline
from .decoding import DecoderConfig, Pending
from .hardware_decoder import describe_hardware_decoder
from .resizing import resize_into

Inputs = dict[str, Any]

_CUDA_ERROR = re.compile("CUDA (runtime|driver) API error")


@dataclass
class _Request:
    batch: EncodedBatch
    inputs: Inputs  # DALI reads them in place, so they must outlive the request
    output: Any = None


class DaliDecoder:
    """One thread may submit batches while another waits for them."""

    def __init__(self, config: DecoderConfig) -> None:
        self._config = config
        # On a CPU, DALI's resize takes as long as the decoding, and OpenCV's a third of that.
        self._dali_resizes = config.gpu is not None or config.whole_images
        self._pool = ThreadPoolExecutor(config.threads)
        cv2.setNumThreads(0)
        self._lock = threading.Lock()
        self._in_flight: deque[_Request] = deque()
        self._rejections = 0
        self._pipeline = self._build()
        self._sink: Any = None

        self.description = f"DALI {dali.__version__} on the CPU"
        if config.gpu is not None:
            part = "whole images" if config.whole_images else "crops"
            hardware = describe_hardware_decoder(config.gpu, config.hardware_load)
            self.description = f"DALI {dali.__version__} on the GPU, {part}, {hardware}"

    def submit(self, batch: EncodedBatch) -> Pending:
        request = _Request(batch, self._inputs(batch))
        with self._lock:
            self._launch(request)
        if self._dali_resizes:
            return partial(self._collect, request)
        pixels = self._resize(self._collect(request), batch)
        return lambda: pixels

    def hand_over(self, batch: EncodedBatch) -> Pending:
        self._sink = self._sink or define_pipeline(
            replace(self._config, depth=1), resizes=False, decodes=False
        )
        self._sink.run(**self._inputs(batch))
        return lambda: None

    def _inputs(self, batch: EncodedBatch) -> Inputs:
        widths = np.where(batch.flips, -1, 1) * (batch.image_size or self._config.image_size)
        inputs = {
            "encoded": [np.frombuffer(image, np.uint8) for image in batch.images],
            "boxes": np.column_stack([batch.boxes, np.abs(widths), widths]).astype(np.float32),
        }
        self._substitute(batch, inputs, np.flatnonzero(~batch.ordinary))
        return inputs

    def _build(self) -> Any:
        pipeline = define_pipeline(self._config, self._dali_resizes)
        pipeline.build()
        # DALI's first launch is of as many batches as its queue holds, and each later one of one.
        inputs = self._inputs(synthetic_batch(1))
        for _ in range(self._config.depth):
            _feed(pipeline, inputs)
        pipeline.schedule_run()
        for _ in range(self._config.depth):
            pipeline.outputs()
        return pipeline

    def _launch(self, request: _Request) -> None:
        _feed(self._pipeline, request.inputs)
        self._pipeline.schedule_run()
        self._in_flight.append(request)

    def _collect(self, request: _Request) -> Any:
        with self._lock:
            while request.output is None:
                oldest = self._in_flight.popleft()
                try:
                    (oldest.output,) = self._pipeline.outputs()
                except RuntimeError as error:
                    self._recover(oldest, error)
        return request.output

    def _recover(self, request: _Request, error: RuntimeError) -> None:
        """DALI names no image when it fails. Pillow either names one, or decodes them all."""
        batch = request.batch
        cause = " ".join(str(error).split())
        if is_out_of_memory(error) or _CUDA_ERROR.search(cause) or not batch.may_fall_back:
            raise RunError(f"DALI failed: {cause}") from None

        # A pipeline that has failed is of no more use, so the later batches go into a new one.
        later = list(self._in_flight)
        self._in_flight.clear()
        self._pipeline = None  # frees its memory first
        self._pipeline = self._build()
        try:
            self._substitute(batch, request.inputs, np.flatnonzero(batch.ordinary))
            request.batch = replace(batch, may_fall_back=False)
            self._launch(request)
        finally:
            for each in later:
                self._launch(each)

        self._rejections += 1
        if self._rejections.bit_count() == 1:  # ever more rarely
            warn(f"DALI has rejected {self._rejections} batch(es), left to Pillow: {cause[:300]}")

    def _substitute(self, batch: EncodedBatch, inputs: Inputs, indices: np.ndarray) -> None:
        """Let Pillow decode these crops, and give them to DALI as bitmaps."""

        def substitute(index: int) -> None:
            bitmap = io.BytesIO()
            batch.pillow_crop(index).save(bitmap, "BMP")
            inputs["encoded"][index] = np.frombuffer(bitmap.getvalue(), np.uint8)
            inputs["boxes"][index, :2] = 0

        list(self._pool.map(substitute, indices))

    def _resize(self, crops: Any, batch: EncodedBatch) -> np.ndarray:
        size = batch.image_size or self._config.image_size
        pixels = np.empty((len(batch.images), size, size, 3), np.uint8)

        def fill(first: int) -> None:
            for index in range(first, len(pixels), self._config.threads):
                resize_into(crops.at(index), pixels[index])
                if batch.flips[index]:
                    cv2.flip(pixels[index], 1, pixels[index])

        list(self._pool.map(fill, range(self._config.threads)))
        return pixels


def _feed(pipeline: Any, inputs: Inputs) -> None:
    for name, value in inputs.items():
        pipeline.feed_input(name, value)
