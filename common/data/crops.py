"""Crop boxes for a batch, as rows of (top, left, height, width). Every decoder uses these."""

import numpy as np

MAX_ASPECT = 4 / 3
EVALUATION_SHARE = 224 / 256
_ATTEMPTS = 10
DRAWS_A_SAMPLE = 2 * _ATTEMPTS + 3  # an area and an aspect an attempt; top, left and flip


def random_crops(
    sizes: np.ndarray, draws: np.ndarray, areas: tuple[float, float]
) -> tuple[np.ndarray, np.ndarray]:
    """Boxes and flips. The first attempt that fits wins; failing all, the largest central box."""
    shares = areas[0] + (areas[1] - areas[0]) * draws[:, :_ATTEMPTS]
    pixels = shares * sizes.prod(axis=1, keepdims=True)
    aspects = MAX_ASPECT ** (2 * draws[:, _ATTEMPTS : 2 * _ATTEMPTS] - 1)
    attempts = np.sqrt(np.stack([pixels / aspects, pixels * aspects], axis=2)).round().clip(min=1)
    fits = (attempts <= sizes[:, None]).all(axis=2)
    fitted = fits.any(axis=1, keepdims=True)
    largest = np.minimum(sizes, (sizes[:, ::-1] * MAX_ASPECT).round())
    shapes = np.where(fitted, attempts[np.arange(len(sizes)), fits.argmax(axis=1)], largest)
    corners = np.floor(np.where(fitted, draws[:, -3:-1], 0.5) * (sizes - shapes + 1))
    return np.hstack([corners, shapes]).astype(np.int32), draws[:, -1] < 0.5


def centre_crops(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What is left by scaling the short side to 256 and cutting out the central 224."""
    sides = (sizes.min(axis=1, keepdims=True) * EVALUATION_SHARE).round().clip(min=1)
    boxes = np.hstack([(sizes - sides) // 2, sides, sides]).astype(np.int32)
    return boxes, np.zeros(len(sizes), bool)
