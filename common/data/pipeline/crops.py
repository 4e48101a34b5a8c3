"""Crop boxes for a batch, as rows of (top, left, height, width). Every decoder uses these."""

import numpy as np

MAX_ASPECT = 4 / 3
EVALUATION_FRACTION = 224 / 256
_ATTEMPTS = 10
DRAWS_A_SAMPLE = 2 * _ATTEMPTS + 3  # an area and an aspect an attempt; top, left and flip


def random_crops(
    sizes: np.ndarray, draws: np.ndarray, areas: tuple[float, float]
) -> tuple[np.ndarray, np.ndarray]:
    """Boxes and flips, as in Inception's training (Szegedy et al., 2014).

    `sizes` is images x (height, width), and `draws` images x DRAWS_A_SAMPLE.
    """
    area_draws = draws[:, :_ATTEMPTS]
    aspect_draws = draws[:, _ATTEMPTS : 2 * _ATTEMPTS]
    corner_draws = draws[:, -3:-1]
    flip_draws = draws[:, -1]

    # images x attempts x (height, width), uniform in area and in the logarithm of the aspect.
    least, most = areas
    pixels = (least + (most - least) * area_draws) * sizes.prod(axis=1, keepdims=True)
    aspects = MAX_ASPECT ** (2 * aspect_draws - 1)
    attempts = np.sqrt(np.stack([pixels / aspects, pixels * aspects], axis=2)).round().clip(min=1)

    # The first attempt that fits wins; failing all, the largest central box.
    fits = (attempts <= sizes[:, None]).all(axis=2)
    any_fits = fits.any(axis=1, keepdims=True)
    first_fit = attempts[np.arange(len(sizes)), fits.argmax(axis=1)]
    largest = np.minimum(sizes, (sizes[:, ::-1] * MAX_ASPECT).round())
    shapes = np.where(any_fits, first_fit, largest)
    corners = np.floor(np.where(any_fits, corner_draws, 0.5) * (sizes - shapes + 1))
    return np.hstack([corners, shapes]).astype(np.int32), flip_draws < 0.5


def centre_crops(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What is left by scaling the short side to 256 and cutting out the central 224."""
    sides = (sizes.min(axis=1, keepdims=True) * EVALUATION_FRACTION).round().clip(min=1)
    boxes = np.hstack([(sizes - sides) // 2, sides, sides]).astype(np.int32)
    return boxes, np.zeros(len(sizes), bool)


def whole_images(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.hstack([np.zeros_like(sizes), sizes]).astype(np.int32), np.zeros(len(sizes), bool)
