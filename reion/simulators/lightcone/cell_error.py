"""The power that a simulation lacks near the size of its cells, over which a model with a telescope is marginalised.

Matter is shared out among cells, and again by redshift-space distortions, which smooths the field; the sky is not
smoothed. With k in radians per cell, cells of half the size give a power that is higher by about

    1 + a (k∥² + k⊥² / 2).

At 4 Mpc, a runs from 0.25 where bubbles dominate to 0.8 in neutral gas. So it is drawn anew for each box.
"""

import numpy as np
import torch
from torch import Tensor

from hpc.streams import Key, stream
from reion.cosmology.fields import frequencies

SHARE_WITHOUT = 0.1  # the simulator's own lightcones must not lie at the edge of the training set
SMALLEST_IN_A_BOX = 0.25  # of a lightcone's largest a
WEIGHT_ACROSS = 0.5


def draw_coefficients(largest: float, keys: list[Key], boxes: int) -> Tensor:
    """Return a (B, boxes) for each key."""
    uniform = np.array([stream(*key, "cell error").random(1 + boxes) for key in keys])
    of_lightcone = largest * (uniform[:, :1] - SHARE_WITHOUT).clip(min=0) / (1 - SHARE_WITHOUT)
    return torch.tensor(of_lightcone * (SMALLEST_IN_A_BOX + (1 - SMALLEST_IN_A_BOX) * uniform[:, 1:])).float()


def amplitude_factors(coefficients: Tensor, reach: int, cells: int) -> Tensor:
    """Return the factor (B, reach + 1, 2 reach + 1, boxes, cells) on each mode of a `Response`."""
    across = np.hypot(*np.ogrid[: reach + 1, -reach : reach + 1])[..., None, None]
    squares = (2 * np.pi / cells) ** 2 * (frequencies(cells) ** 2 + WEIGHT_ACROSS * across**2)
    return (coefficients[:, None, None, :, None] * coefficients.new_tensor(squares)).add_(1).sqrt_()
