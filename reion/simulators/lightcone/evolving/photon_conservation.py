"""Photon conservation in its redshift form (Park et al. 2022).

The excursion set loses photons, so its box reionizes later than their count, x_HI = 1 − n̄, says that it should. A
calibration box without X-rays or recombinations measures that delay as a function of x_HI. The real box then takes
its ionizing sources from a time that is later by so much.
"""

import numpy as np

TINY = 1e-300
CALIBRATION_END = 3.5  # a redshift
START, END = 0.995, 0.01  # the neutral fractions between which the delay is measured

# The approximations of 21cmFAST 4.3.
CALIBRATION_RADIUS = 15.0  # Mpc; replaces R_BUBBLE_MAX in the calibration of a box with recombinations
LAST_MEASURED = 0.3  # below this neutral fraction, the delay is extrapolated
SAMPLE_SPACING = (START - LAST_MEASURED) / 99
SMOOTHING_SAMPLES = 17  # on each side
TANGENT_STEP, TANGENT_FACTOR = 0.025, 1.1
FADING = 0.04  # for each node after the end


def compute_source_redshifts(z: np.ndarray, mean_photons: np.ndarray, calibration: np.ndarray) -> np.ndarray:
    """Return the redshifts whose sources ionize the nodes at falling `z`.

    Each is the redshift at which the calibration box has x_HI = 1 − n̄(z). Once 1 − n̄ is below `END`, or below the
    minimum of `calibration`, the delay is constant.

    Args:
        mean_photons: n̄ at those nodes.
        calibration: the mean neutral fraction of the calibration box there.
    """
    log_counted = np.log(mean_photons + TINY)
    log_simulated = np.log(np.maximum.accumulate(1 - calibration) + TINY)
    log_ionized = log_counted.clip(max=min(np.log(1 - END), log_simulated[-1]))
    delay = np.interp(log_ionized, log_counted, z) - np.interp(log_ionized, log_simulated, z)
    return np.where(mean_photons > 1 - START, np.maximum(z - delay, 0), z)


def approximate_source_redshifts(z: np.ndarray, mean_photons: np.ndarray, calibration: np.ndarray) -> np.ndarray:
    """Return `compute_source_redshifts` with the smoothing and the extrapolation of 21cmFAST 4.3."""
    lowest = max(calibration.min(), 1 - mean_photons.max(), END)
    if lowest >= START - SAMPLE_SPACING:
        return z
    neutral = np.linspace(lowest, START, round((START - lowest) / SAMPLE_SPACING) + 1)

    def counted(x_hi: np.ndarray) -> np.ndarray:
        return np.interp(np.log(1 - x_hi), np.log(mean_photons + TINY), z)

    def simulated(x_hi: np.ndarray) -> np.ndarray:
        return np.interp(np.log(1 - x_hi), np.log(np.maximum.accumulate(1 - calibration) + TINY), z)

    delay = np.abs(counted(neutral) - simulated(neutral))
    if lowest < LAST_MEASURED:
        # The last neutral gas lingers in the excursion set. A straight line to the end keeps the history smooth.
        knee = np.array([LAST_MEASURED, LAST_MEASURED + TANGENT_STEP])
        slope = np.diff(counted(knee))[0] / (TANGENT_FACTOR * TANGENT_STEP)
        at_end = np.abs(counted(knee)[1] + slope * (lowest - knee[1]) - simulated(neutral[0]))
        line = np.interp(neutral, [lowest, LAST_MEASURED], [at_end, np.interp(LAST_MEASURED, neutral, delay)])
        delay = np.where(neutral < LAST_MEASURED, line, delay)
    half_widths = [min(SMOOTHING_SAMPLES, place, len(delay) - 1 - place) for place in range(len(delay))]
    delay = np.array([delay[place - half : place + half + 1].mean() for place, half in enumerate(half_widths)])

    wanted = 1 - mean_photons
    trend = 1 - FADING if delay[1] > delay[0] else 1 + FADING
    shift = np.interp(wanted, neutral, delay, right=0) * trend ** np.cumsum(wanted < END)
    return np.maximum(z - shift, 0)
