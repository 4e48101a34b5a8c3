"""The ways to decode on this device, from the fastest to the plainest, and their self-test."""

import importlib.util
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from ..config import InputSettings
from ..errors import InputError, RunError
from ..selftest import Candidate, Rung, SelfTest
from .batches import EncodedBatch, made_up_batch
from .pillow_decoder import PillowDecoder

_MOST_MEAN_ERROR = 12.0  # of 255: resamplers differ by up to 9, and a wrong crop by about 40
_TIMED_BATCHES = 12

# Waits for a batch's uint8 NHWC pixels: a NumPy array, or a DALI tensor list on the GPU.
Pending = Callable[[], Any]


class Decoder(Protocol):
    description: str

    def submit(self, batch: EncodedBatch) -> Pending:
        """Starts decoding. Up to `Decoding.depth` batches make progress at once."""

    def hand_over(self, batch: EncodedBatch) -> Pending:
        """All that `submit` does before decoding starts, so that the host's share can be timed."""


@dataclass(frozen=True)
class Decoding:
    """One way to decode."""

    library: str
    image_size: int
    batch_size: int
    threads: int
    gpu: int | None = None
    depth: int = 1
    hardware_share: float = 0.0
    whole_images: bool = False  # and not only their crops

    @classmethod
    def first_choice(
        cls, settings: InputSettings, batch_size: int, cores: int, gpu: int | None
    ) -> "Decoding":
        threads = settings.dali_threads or cores
        on_cpu = cls(_choose_library(settings), settings.image_size, batch_size, threads)
        if on_cpu.library == "pillow" or gpu is None:
            return on_cpu
        share = settings.dali_hw_decoder_load
        return replace(on_cpu, gpu=gpu, depth=settings.dali_prefetch_queue, hardware_share=share)

    @property
    def on_cpu(self) -> "Decoding":
        return replace(self, gpu=None, depth=1, hardware_share=0.0, whole_images=False)

    def proven(self, test: SelfTest) -> "Decoding":
        """This way, or a plainer one. Collective."""
        if self.gpu is None:
            return self
        ways = {
            "decoding crops on the GPU": self,
            "decoding whole images on the GPU": replace(self, whole_images=True),
            "decoding on the CPU": self.on_cpu,
        }
        ladder = [Rung([Candidate(name, way, way.trial)]) for name, way in ways.items()]
        return test.fastest_that_agrees(ladder)

    def start(self) -> Decoder:
        if self.library == "pillow":
            return PillowDecoder(self.image_size, self.threads)
        try:
            from .dali_decoder import DaliDecoder
        except ImportError as error:
            raise InputError(
                f"DALI is installed but does not load ({error}); try --decoder pillow"
            ) from None
        return DaliDecoder(self)

    def trial(self) -> float:
        """Seconds a batch. Raises if the pixels are not Pillow's."""
        decoder, batch = self.start(), made_up_batch(self.batch_size)
        # An image that the library rejects must not pass by going to Pillow.
        batch = replace(batch, may_fall_back=False)
        expected = PillowDecoder(self.image_size, self.threads).submit(batch)()
        pixels = decoder.submit(batch)()
        if not isinstance(pixels, np.ndarray):
            pixels = pixels.as_cpu().as_array()
        error = np.abs(pixels.astype(np.int16) - expected).mean(axis=(1, 2, 3)).max()
        if error > _MOST_MEAN_ERROR:
            raise RunError(f"an image's pixels are {error:.0f} levels off Pillow's")

        started = time.perf_counter()
        in_flight: deque[Pending] = deque()
        for _ in range(_TIMED_BATCHES):
            in_flight.append(decoder.submit(batch))
            if len(in_flight) == self.depth:
                in_flight.popleft()()
        for pending in in_flight:
            pending()
        return (time.perf_counter() - started) / _TIMED_BATCHES


def _choose_library(settings: InputSettings) -> str:
    installed = all(map(importlib.util.find_spec, ("cv2", "nvidia"))) and bool(
        importlib.util.find_spec("nvidia.dali")
    )
    if settings.decoder == "dali" and not installed:
        raise InputError("DALI is not installed: install rn50 with its [dali] extra")
    return settings.decoder or ("dali" if installed else "pillow")
