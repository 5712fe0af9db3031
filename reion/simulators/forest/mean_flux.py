"""The measured mean transmitted flux of the Lyman-α forest, and the prior that follows from it."""

import functools

import numpy as np

# Bosman et al. (2022, MNRAS 514, 55): redshift, ⟨F⟩ and its upper error.
BOSMAN_2022 = (
    (4.8, 0.194, 0.018),
    (4.9, 0.171, 0.014),
    (5.0, 0.1581, 0.0082),
    (5.1, 0.1428, 0.0068),
    (5.2, 0.1222, 0.0046),
    (5.3, 0.1031, 0.0056),
    (5.4, 0.0801, 0.0061),
    (5.5, 0.0591, 0.0039),
    (5.6, 0.0447, 0.0033),
    (5.7, 0.0256, 0.0031),
    (5.8, 0.0172, 0.0022),
    (5.9, 0.0114, 0.0029),
    (6.0, 0.0089, 0.0033),
    (6.1, 0.0088, 0.0082),
    (6.2, 0.0047, 0.0045),
)
MEAN_FLUX_RANGE = (1e-4, 0.95)
PRIOR_SIGMAS = 4
TREND_DEGREE, MIN_DEPTH_ERROR = 4, 0.02
MIN_RELATIVE_ERROR = 0.0039 / 0.0591  # as at z = 5.5; samples of quasars differ by more than smaller errors


def _becker_2013(redshift: float) -> float:
    """Return ⟨F⟩ from the fit to τ_eff of Becker et al. (2013, MNRAS 430, 2067)."""
    return float(np.exp(0.132 - 0.751 * ((1 + redshift) / 4.5) ** 2.9))


def _measurements() -> np.ndarray:
    """Return the redshifts, ⟨F⟩ and its errors (3, Z)."""
    lower_redshifts = [(z, _becker_2013(z), 0.0) for z in np.linspace(2, 4.4, 25)]
    return np.array([*lower_redshifts, *BOSMAN_2022]).T


@functools.cache
def _log_depth_trend() -> np.polynomial.Polynomial:
    """Fit ln τ_eff with a smooth function of z, as neighbouring measurements scatter by more than it rises."""
    redshifts, fluxes, errors = _measurements()
    depths = -np.log(fluxes)
    relative_error = np.maximum(errors / fluxes / depths, MIN_DEPTH_ERROR)
    return np.polynomial.Polynomial.fit(redshifts, np.log(depths), TREND_DEGREE, w=1 / relative_error)


def depth_ratio(z: np.ndarray, reference: float) -> np.ndarray:
    """Return the measured τ_eff at redshifts z, over that at a reference redshift. Beyond z = 6.2 it stays the same.

    >>> depth_ratio(np.array([5.3, 5.7]), 5.5).round(1).tolist()
    [0.8, 1.2]
    """
    trend = _log_depth_trend()
    return np.exp(trend(np.clip(z, *trend.domain)) - trend(np.clip(reference, *trend.domain)))


def mean_flux_prior(redshift: float) -> list[float]:
    """Return the prior [low, high] on ⟨F⟩: the measured value ± four errors. Beyond z = 6.2, the last value is used.

    >>> mean_flux_prior(5.5), mean_flux_prior(5.2)
    ([0.0435, 0.0747], [0.0899, 0.154])
    """
    redshifts, fluxes, errors = _measurements()
    flux, error = np.interp(redshift, redshifts, fluxes), np.interp(redshift, redshifts, errors)
    half_width = PRIOR_SIGMAS * max(error, MIN_RELATIVE_ERROR * flux)
    return [float(f"{edge:.3g}") for edge in np.clip([flux - half_width, flux + half_width], *MEAN_FLUX_RANGE)]
