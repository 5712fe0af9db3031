"""Rebinning real spectra onto a survey's pixels, and reporting everything that is left out."""

import collections
from typing import NamedTuple

import numpy as np

from hpc.errors import BadInput
from hpc.progress import say
from reion.simulators.forest.instrument import LIGHT_KMS
from reion.simulators.forest.spectra import Spectrum
from reion.simulators.forest.survey import LYMAN_ALPHA, Survey

COARSEST_PIXEL = 1.2  # the widest pixel that a spectrum may have, in survey pixels
MAX_NAMES = 10  # listed in a message about many spectra
# τ_eff may stray by this fraction over a path of Δz = 0.1. Even at the default prior's corners, under 0.5% of mocks
# stray further.
MAX_DEPTH_SCATTER, SCATTER_PATH = 1.4, 0.1


class Sightlines(NamedTuple):
    """Spectra on a survey's pixels.

    `flux` and `noise` are (sightlines, pixels), in units of the continuum. A noise of 0 marks an unusable pixel.
    """

    flux: np.ndarray
    noise: np.ndarray
    resolution: np.ndarray  # (sightlines,)
    names: list[str]


def rebin_to_survey(survey: Survey, spectra: list[Spectrum], default_resolution: float) -> Sightlines:
    """Rebin onto the survey's pixels those spectra that have any usable forest in its window."""
    kept, fluxes, noises, empty = [], [], [], []
    for spectrum in spectra:
        flux, noise = _rebinned(survey, spectrum)
        if noise.any():
            kept.append(spectrum)
            fluxes.append(flux)
            noises.append(noise)
        else:
            empty.append(f"{spectrum.name}: {_describe_forest(survey, spectrum)}")
    low, high = survey.window / LYMAN_ALPHA - 1
    if not kept:
        raise BadInput(
            f"the survey's redshifts are {low:.3f}-{high:.3f}, but no spectrum has usable forest there "
            f"({', '.join(empty[:3])}); train with another simulator.survey.redshift"
        )
    if empty:
        say(
            f"left out {len(empty)} of {len(spectra)} spectra, which have no usable forest at z = {low:.3f}-{high:.3f} "
            f"({', '.join(empty)})"
        )
    spectra = kept
    _report_lost_pixels(survey, spectra)
    if unused := sorted({name for spectrum in spectra for name in spectrum.unused}):
        say(f"columns of the spectra that are not used: {', '.join(unused)}")
    if unstated := [spectrum.name for spectrum in spectra if spectrum.resolution is None]:
        say(f"spectra that state no resolution are taken to have R = {default_resolution:.0f}: {_listed(unstated)}")
    resolution = np.array([spectrum.resolution or default_resolution for spectrum in spectra])
    return Sightlines(np.stack(fluxes), np.stack(noises), resolution, [spectrum.name for spectrum in spectra])


def require_mean_flux(survey: Survey, sightlines: Sightlines, prior: np.ndarray) -> None:
    """Refuse spectra whose mean flux no value in the prior, [low, high], would give by chance."""
    usable = sightlines.noise > 0
    measured = sightlines.flux[usable].mean()
    independent_paths = min(len(usable), survey.path_length(sightlines.noise) / SCATTER_PATH)
    spread = MAX_DEPTH_SCATTER / np.sqrt(independent_paths)
    noise_on_mean = np.linalg.norm(sightlines.noise) / usable.sum()
    errors = 4 * np.hypot(noise_on_mean, measured * survey.continuum_error / np.sqrt(len(usable)))
    if not prior[0] ** (1 + spread) - errors <= measured <= prior[1] ** (1 - spread) + errors:
        raise BadInput(
            f"the spectra's mean flux at z = {survey.redshift:g} is {measured:.3g}, well outside prior.mean_flux = "
            f"[{prior[0]:g}, {prior[1]:g}]; check their continua and redshifts, or train with a prior that holds it"
        )


def _listed(names: list[str]) -> str:
    """Join names for a message, cutting a long list short."""
    more = f" and {len(names) - MAX_NAMES} more" if len(names) > MAX_NAMES else ""
    return ", ".join(names[:MAX_NAMES]) + more


def _in_window(survey: Survey, spectrum: Spectrum) -> np.ndarray:
    """Return which pixels of a spectrum lie in the survey's window."""
    position = _pixel_position(survey, spectrum)
    return (position >= 0) & (position < survey.pixels)


def _pixel_position(survey: Survey, spectrum: Spectrum) -> np.ndarray:
    """Return where each pixel lies, in survey pixels from the start of the window."""
    return LIGHT_KMS * np.log(spectrum.wavelength / survey.window[0]) / survey.pixel_kms


def _in_forest(survey: Survey, spectrum: Spectrum) -> np.ndarray:
    """Return which pixels lie in the Lyman-α forest, between the Lyman-β forest and the quasar's proximity zone."""
    rest = spectrum.wavelength / (1 + spectrum.redshift)
    return (rest > survey.rest_range[0]) & (rest < survey.rest_range[1])


def _describe_forest(survey: Survey, spectrum: Spectrum) -> str:
    """Say why a spectrum has no usable forest in the window."""
    forest = _in_forest(survey, spectrum)
    if pixels := (forest & _in_window(survey, spectrum)).sum():
        return f"all its {pixels} pixels there are masked or invalid"
    z = spectrum.wavelength[forest & spectrum.usable] / LYMAN_ALPHA - 1
    span = spectrum.wavelength[[0, -1]]
    return f"its forest is at {z[0]:.3f}-{z[-1]:.3f}" if len(z) else f"no forest in {span[0]:.6g}-{span[1]:.6g} Å"


def _report_lost_pixels(survey: Survey, spectra: list[Spectrum]) -> None:
    """Report how many pixels in the window are left out, by file and by cause. Each counts under its first cause."""
    by_cause: collections.Counter[str] = collections.Counter()
    by_spectrum: collections.Counter[str] = collections.Counter()
    total = 0
    for spectrum in spectra:
        remaining = _in_window(survey, spectrum)
        total += remaining.sum()
        causes = {"outside survey.rest_range": ~_in_forest(survey, spectrum)} | spectrum.left_out
        for cause, pixels in causes.items():
            by_cause[cause] += (remaining & pixels).sum()
            by_spectrum[spectrum.name] += (remaining & pixels).sum()
            remaining &= ~pixels
    if by_cause.total():
        reasons = "; ".join(f"{count} {cause}" for cause, count in (+by_cause).most_common())
        names = _listed([f"{name} ({count})" for name, count in (+by_spectrum).most_common()])
        say(f"left out {by_cause.total()} of {total} pixels in the window ({reasons}), in {names}")
    if without_wavelength := [
        f"{spectrum.name} ({spectrum.without_wavelength})" for spectrum in spectra if spectrum.without_wavelength
    ]:
        say(f"left out masked pixels that have no wavelength, in {_listed(without_wavelength)}")


def _rebinned(survey: Survey, spectrum: Spectrum) -> tuple[np.ndarray, np.ndarray]:
    """Return a spectrum's flux and noise on the survey's pixels.

    Each pixel goes whole to the survey pixel that holds its centre, so that the noise stays uncorrelated.
    """
    position, in_window = _pixel_position(survey, spectrum), _in_window(survey, spectrum)
    if in_window.sum() > 1 and (step := np.median(np.diff(position[in_window]))) > COARSEST_PIXEL:
        raise BadInput(
            f"{spectrum.name} has pixels of {step * survey.pixel_kms:.3g} km/s, but simulator.survey.pixel_kms "
            f"is {survey.pixel_kms:g}; train with pixels at least as wide as the spectra's"
        )
    used = in_window & _in_forest(survey, spectrum) & spectrum.usable
    pixel = position[used].astype(int)
    counts = np.bincount(pixel, minlength=survey.pixels).clip(min=1)
    flux, variance = (np.bincount(pixel, values[used], survey.pixels) for values in (spectrum.flux, spectrum.error**2))
    return flux / counts, np.sqrt(variance) / counts
