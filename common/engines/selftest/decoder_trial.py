"""The self-test of decoding: does a way give Pillow's pixels, and how fast?"""

import time
from collections import deque
from dataclasses import dataclass, replace

import numpy as np

from ...data.pipeline.batches import EncodedBatch, synthetic_batch
from ...data.pipeline.decoding import Decoder, DecoderConfig, Pending
from ...data.pipeline.pillow_decoder import PillowDecoder
from ...errors import RunError
from .ladder import Candidate, Rung, SelfTest

_MOST_MEAN_ERROR = 12.0  # of 255: resamplers differ by up to 9, and a wrong crop by about 40
_TIMED_BATCHES = 12


def prove_decoder(first_choice: DecoderConfig, test: SelfTest) -> DecoderConfig:
    """The first choice, or a plainer one. Collective."""
    if first_choice.gpu is None:
        return first_choice
    configs = {
        "decoding crops on the GPU": first_choice,
        "decoding whole images on the GPU": replace(first_choice, whole_images=True),
        "decoding on the CPU": first_choice.on_cpu,
    }
    ladder = [Rung([Candidate(name, each, DecoderTrial(each))]) for name, each in configs.items()]
    return test.fastest_that_agrees(ladder)


@dataclass(frozen=True)
class DecoderTrial:
    config: DecoderConfig

    def __call__(self) -> float:
        """Seconds a batch. Raises if the pixels are not Pillow's."""
        decoder = self.config.start()
        # An image that the library rejects must not pass by going to Pillow.
        batch = replace(synthetic_batch(self.config.batch_size), may_fall_back=False)

        expected = PillowDecoder(self.config.image_size, self.config.threads).submit(batch)()
        pixels = decoder.submit(batch)()
        if not isinstance(pixels, np.ndarray):
            pixels = pixels.as_cpu().as_array()
        error = np.abs(pixels.astype(np.int16) - expected).mean(axis=(1, 2, 3)).max()
        if error > _MOST_MEAN_ERROR:
            raise RunError(f"an image's pixels are {error:.0f} levels off Pillow's")
        return self._time(decoder, batch)

    def _time(self, decoder: Decoder, batch: EncodedBatch) -> float:
        started = time.perf_counter()
        in_flight: deque[Pending] = deque()
        for _ in range(_TIMED_BATCHES):
            in_flight.append(decoder.submit(batch))
            if len(in_flight) == self.config.depth:
                in_flight.popleft()()
        for pending in in_flight:
            pending()
        return (time.perf_counter() - started) / _TIMED_BATCHES
