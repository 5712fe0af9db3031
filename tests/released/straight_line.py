import numpy as np


def simulate(theta, rng):
    return theta[0] * np.linspace(0, 1, 4) + theta[1] + 0.1 * rng.standard_normal(4)
