"""The ways in which a lightcone comes to look unlike the simulations."""

import functools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from reion.inference.calibration.reasons import OTHER_MODEL, DataCheck
from reion.simulators.lightcone.profile import BANDS, IS_BRIGHTNESS, STATISTIC_NAMES, profile_statistics, slice_profile
from reion.simulators.lightcone.quantiles import ALONG, ONLY_FOR_THE_CHECK, STEP, quantile_profile, statistic_names
from reion.simulators.lightcone.scattering import Scattering

HALVES = ("near", "far")
SPREADS_IN_KELVIN = (1.5e-3, 0.3)
CLEAR_DEVIATION = 3.0
TELLING_DEVIATION = 2.0  # enough to name a cause, in a lightcone that is already flagged
GAINS = (1.5, 2.3, 3.5)  # between them, they bring any gain of up to 4 near enough to 1 to pass
MIN_GRADIENT_MK = 0.3  # keeps the ratio of two gradients steady in a nearly blank lightcone
HARMLESS_STEP_MK = 0.25
ROOT_OFFSET_MK = 1.0  # a root is steep at 0, and would set lightcones without any noise apart

MORE_NOISE = "noise: there is more of it than in the simulations (for a clean lightcone, see --add-noise)"
OTHER_BAND = f"band: it spans other redshifts than the model's; else {OTHER_MODEL}"


class LightconeCheck(DataCheck):
    """The check for a model that takes lightcones to be exact. It measures from each slice's minimum."""

    def statistics(self, observed: Tensor) -> Tensor:
        return profile_statistics(slice_profile(observed))

    def names(self) -> list[str]:
        return [f"{name}, in the {half} half," for half in HALVES for name in STATISTIC_NAMES]

    def get_gain_exponents(self) -> np.ndarray | None:
        return np.tile(IS_BRIGHTNESS / 2, len(HALVES))  # the statistics are square roots

    def repairs(self, x: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        # Neutral gas varies by some mK, so the spread tells which way a unit is wrong.
        if x.std() < 1:
            yield "units: it is in K, not mK", x * 1e3
        elif x.std() > 100:
            yield "units: it is in μK, not mK", x / 1e3
        yield "direction: the line of sight is reversed, and the nearest slice has to come first", x[..., ::-1]
        for axis in (0, 1):
            if x.shape[axis] == x.shape[2]:
                yield f"direction: the line of sight is axis {axis}, and has to be the last", x.swapaxes(axis, 2)

    def disguises(self, x: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        # In K, any lightcone is as faint as a wholly ionized one with a little noise.
        if SPREADS_IN_KELVIN[0] < x[::2, ::2].std(dtype=float) < SPREADS_IN_KELVIN[1]:
            finding = "the brightness is too low, by a factor of 1,000, for its structure"
            yield f"{finding}; likely cause: units: it is in K, not mK", 1e3 * x.astype(float)

    def cause(self, x: np.ndarray, deviations: np.ndarray) -> str:
        by_name = dict(zip(STATISTIC_NAMES, deviations.reshape(len(HALVES), -1).mean(0)))
        finest = by_name[f"the brightness's power in band {BANDS} of {BANDS}"]
        # Ionized cells all lie at a slice's minimum, until noise scatters them.
        floor = by_name["the share of slices with ionized cells"]
        if floor < -CLEAR_DEVIATION or finest > CLEAR_DEVIATION + abs(by_name["the peak brightness"]):
            return MORE_NOISE
        if finest < -CLEAR_DEVIATION:
            return "noise or resolution: the lightcone is smoother than the simulations (see --add-noise)"
        return OTHER_BAND


class QuantileCheck(LightconeCheck):
    """The check for a model that was trained over the small errors. Its statistics change little under those."""

    def statistics(self, observed: Tensor) -> Tensor:
        return self.of_profile(quantile_profile(observed))

    def get_gain_exponents(self) -> None:
        """The model is marginalised over the gain."""

    @staticmethod
    def of_profile(profile: Tensor) -> Tensor:
        """Reduce a profile (B, statistics, groups) to (B, m). Roots even out the scatter of bright and faint ones."""
        shared = profile[:, : -len(ONLY_FOR_THE_CHECK)]
        halves = [(half.mean(-1) + ROOT_OFFSET_MK).sqrt() for half in shared.tensor_split(2, -1)]
        across, along, step = profile[:, -3:].unbind(1)
        anisotropy = ((along.mean(-1) + MIN_GRADIENT_MK) / (across.mean(-1) + MIN_GRADIENT_MK)).log()
        # A slice with few neutral cells has wide steps between its values by itself, so the roughest slices decide.
        gradient, roughest = across.max(-1, keepdim=True)
        rounding = gradient * (step.gather(-1, roughest) - HARMLESS_STEP_MK).clamp(min=0)
        return torch.cat([*halves, anisotropy[:, None], rounding], 1)

    def _names_of_a_half(self) -> list[str]:
        return statistic_names(self.shape[0] * self.shape[1])[: -len(ONLY_FOR_THE_CHECK)]

    def names(self) -> list[str]:
        halves = [f"{name}, in the {half} half," for half in HALVES for name in self._names_of_a_half()]
        return [*halves, f"{ALONG}, relative to that across the sky,", STEP]

    def repairs(self, x: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        yield from super().repairs(x)
        for gain in GAINS:
            yield f"gain: the brightness is roughly {gain:g} times too high", x / gain
            yield f"gain: the brightness is roughly {gain:g} times too low", x * gain

    def cause(self, x: np.ndarray, deviations: np.ndarray) -> str:
        *halves, anisotropy, rounding = deviations
        by_name = dict(zip(self._names_of_a_half(), np.reshape(halves, (len(HALVES), -1)).mean(0)))
        if rounding > CLEAR_DEVIATION:
            return "rounding: the values lie on a grid that is too coarse"
        if anisotropy < -TELLING_DEVIATION:
            return "interpolation: the lightcone is smoother along the line of sight than across it"
        power = [deviation for name, deviation in by_name.items() if name.startswith("the brightness's power")]
        finest, middle = power[-1], power[len(power) // 2]
        smoother_sky = anisotropy > TELLING_DEVIATION and finest < 0 and middle < TELLING_DEVIATION
        if smoother_sky or finest < -TELLING_DEVIATION - abs(middle):
            return "blur: the lightcone is smoother than the simulations"
        if max(by_name["the spread of the lowest cells"], finest - abs(middle), anisotropy) > TELLING_DEVIATION:
            return MORE_NOISE
        return OTHER_BAND


class ScatteringCheck(LightconeCheck):
    """The check for the compressor `scattering`, which reads its statistics in the near and the far half."""

    @functools.cached_property
    def _scattering(self) -> Scattering:
        return Scattering(self.shape[0])

    def statistics(self, observed: Tensor) -> Tensor:
        return self.of_inputs(self._scattering(observed))

    def get_gain_exponents(self) -> None:
        """These statistics are logarithms, which a gain shifts and does not scale."""

    @staticmethod
    def of_inputs(inputs: Tensor) -> Tensor:
        """Reduce statistics (B, statistics, groups) to (B, m). One group alone stands for both halves."""
        middle = inputs.shape[-1] // 2
        halves = inputs[..., : max(1, middle)], inputs[..., middle:]
        return torch.cat([(half.mean(-1) + 1e-20).log() for half in halves], 1)

    def names(self) -> list[str]:
        return [f"{name}, in the {half} half," for half in HALVES for name in self._scattering.names]

    def cause(self, x: np.ndarray, deviations: np.ndarray) -> str:
        k = self._scattering.spectra.k
        fine = np.median(deviations.reshape(len(HALVES), -1)[:, : len(k)][:, k > np.median(k)])
        if fine > TELLING_DEVIATION:
            return "noise or gain: small scales have more power than this telescope's noise gives them"
        if fine < -TELLING_DEVIATION:
            return "noise or resolution: the lightcone is smoother than the simulations (see --add-noise)"
        return OTHER_BAND
