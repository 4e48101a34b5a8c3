"""Resizes with OpenCV, to pixels as sharp as those of Pillow, DALI and the device's store.

They shrink by a factor f through a triangle of radius f, whose variance is f^2 / 6. OpenCV's
triangle always has radius 1, so a blur first adds the missing (f^2 - 1) / 6. Without it, a model
loses 2 to 3 points between being trained on one kind of pixels and scored on the other.
"""

import math

import cv2
import numpy as np

# Beyond this factor a blur is slow, so pixels are first averaged, down to half of it.
_MOST_BLURRED_FACTOR = 8


def resize_into(image: np.ndarray, square: np.ndarray) -> None:
    size = len(square)
    longest = _MOST_BLURRED_FACTOR * size
    if max(image.shape[:2]) > longest:
        reduced = [min(side, longest // 2) for side in image.shape[1::-1]]
        image = cv2.resize(image, reduced, interpolation=cv2.INTER_AREA)

    taps_y, sigma_y = _blur(image.shape[0] / size)
    taps_x, sigma_x = _blur(image.shape[1] / size)
    blurred = cv2.GaussianBlur(image, (taps_x, taps_y), sigma_x, sigmaY=sigma_y)
    cv2.resize(blurred, (size, size), square)


def _blur(factor: float) -> tuple[int, float]:
    """The taps and the sigma of the Gaussian for one axis."""
    if factor <= 1:
        return 1, 1.0
    taps = 2 * math.ceil(factor) - 1
    variance = (factor**2 - 1) / 6
    if taps > 3:
        return taps, math.sqrt(variance)
    # Three taps are no bell curve. They must be v / 2, 1 - v and v / 2.
    return taps, 1 / math.sqrt(2 * math.log(2 / variance - 2))
