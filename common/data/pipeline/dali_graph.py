"""The DALI pipeline from encoded images and their crop boxes to pixels."""

from typing import Any

from nvidia import dali
from nvidia.dali import fn, types

from .decoding import DecoderConfig

# The last DALI for CUDA 11 is 1.50, where today's decoders were still experimental.
_DECODERS = fn.experimental.decoders if dali.__version__.startswith("1.") else fn.decoders
# NVIDIA's hints, sized for ImageNet's largest image, so that no buffer grows during the run.
_SIZE_HINTS = {
    "preallocate_width_hint": 5980,
    "preallocate_height_hint": 6430,
    "device_memory_padding": 256 << 20,
    "host_memory_padding": 256 << 20,
}
_MOST_PADDED_THREADS = 6  # the paddings are for each thread, and NVIDIA has this many


def define_pipeline(config: DecoderConfig, resizes: bool, decodes: bool = True) -> Any:
    """Its inputs are `encoded`, and `boxes` of top, left, height, width and the output's size, in
    which a negative width flips the image."""
    # Only the dynamic executor lets the caller keep several outputs.
    pipeline = dali.Pipeline(
        config.batch_size,
        config.threads,
        config.gpu,
        prefetch_queue_depth=config.depth,
        exec_dynamic=True,
    )
    options = {"adjust_orientation": False} | ({} if config.gpu is None else gpu_options(config))
    with pipeline:
        encoded = fn.external_source(name="encoded", dtype=types.UINT8, no_copy=True)
        boxes = fn.external_source(name="boxes", dtype=types.FLOAT)
        corner = boxes[:2]
        shape = boxes[2:4]
        size = boxes[4:]

        if not decodes:
            pipeline.set_outputs(encoded.shape(), boxes)
        elif config.whole_images:
            images = _DECODERS.image(encoded, **options)
            pipeline.set_outputs(
                fn.resize(images, size=size, roi_start=corner, roi_end=corner + shape)
            )
        else:
            crops = _DECODERS.image_slice(
                encoded,
                start=fn.cast(corner, dtype=types.INT32),
                shape=fn.cast(shape, dtype=types.INT32),
                axes=[0, 1],
                **options,
            )
            pipeline.set_outputs(fn.resize(crops, size=size) if resizes else crops)
    return pipeline


def gpu_options(config: DecoderConfig) -> dict[str, Any]:
    hints = dict(_SIZE_HINTS)
    for name in ("device_memory_padding", "host_memory_padding"):
        hints[name] = hints[name] * min(config.threads, _MOST_PADDED_THREADS) // config.threads
    return {"device": "mixed", "hw_decoder_load": config.hardware_load, "affine": False, **hints}
