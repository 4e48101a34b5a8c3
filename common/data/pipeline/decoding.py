"""What a decoder does, and the choice between DALI and Pillow."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

from ...errors import InputError
from ...settings.schema import InputSettings
from .batches import EncodedBatch
from .pillow_decoder import PillowDecoder

# Waits for a batch's uint8 NHWC pixels: a NumPy array, or a DALI tensor list on the GPU.
Pending = Callable[[], Any]


class Decoder(Protocol):
    description: str

    def submit(self, batch: EncodedBatch) -> Pending:
        """Starts decoding. Up to `DecoderConfig.depth` batches make progress at once."""

    def hand_over(self, batch: EncodedBatch) -> Pending:
        """All that `submit` does before decoding starts, so that the host's share can be timed."""


@dataclass(frozen=True)
class DecoderConfig:
    """One way to decode."""

    library: str
    image_size: int
    batch_size: int
    threads: int
    gpu: int | None = None
    depth: int = 1
    hardware_load: float = 0.0
    whole_images: bool = False  # and not only their crops

    @classmethod
    def first_choice(
        cls, settings: InputSettings, batch_size: int, cores: int, gpu: int | None
    ) -> "DecoderConfig":
        threads = settings.dali_threads or cores
        on_cpu = cls(_choose_library(settings), settings.image_size, batch_size, threads)
        if on_cpu.library == "pillow" or gpu is None:
            return on_cpu
        return replace(
            on_cpu,
            gpu=gpu,
            depth=settings.dali_prefetch_queue,
            hardware_load=settings.dali_hw_decoder_load,
        )

    @property
    def on_cpu(self) -> "DecoderConfig":
        return replace(self, gpu=None, depth=1, hardware_load=0.0, whole_images=False)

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


def _choose_library(settings: InputSettings) -> str:
    installed = all(importlib.util.find_spec(name) for name in ("cv2", "nvidia", "nvidia.dali"))
    if settings.decoder == "dali" and not installed:
        raise InputError("DALI is not installed: install rn50 with its [dali] extra")
    return settings.decoder or ("dali" if installed else "pillow")
