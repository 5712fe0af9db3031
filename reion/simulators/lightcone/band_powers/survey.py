"""The [survey] table, and how it turns a simulation's band powers P into measured ones.

    x = P exp(a + b ln(k / k₀) + e) + N + ε,    ⟨ε²⟩ = σ² + [2 P N + P² max(0, 1 − A / A_box)] / M.

N is the mean power of the noise, and σ its scatter. M counts the independent modes in the survey's area A. The last
term adds the sample variance that the box lacks. The model's errors are a and b, which each band has, and e, which
each bin has. k₀ is the geometric mean of the bins' k.
"""

import functools
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field
from torch import Tensor

from hpc.errors import BadInput
from hpc.settings import Added, Settings, fingerprint
from hpc.store import Rows
from hpc.streams import Key, stream
from hpc.weights import under_prefix
from reion.io.measurements import TableSource
from reion.simulators.lightcone.band_powers.estimator import BandPowers
from reion.simulators.lightcone.band_powers.tables import BandPowerTable
from reion.simulators.observing import ObservationModel, fresh_keys


class Survey(Settings):
    """How band powers were measured.

    Attributes:
        table: the bins that were measured, perhaps with the `noise` and the `sigma` of each.
        map, drop: the columns and units of `table` to rename, and to leave out.
        noise: N in mK² Mpc³, where no table gives it.
        sigma: σ in mK² Mpc³, where no table gives it. By default it is N / √M.
        noise_subtracted: whether N has been taken out of the data, as it is from a cross-spectrum.
        area_deg2: A. By default it is the box's.
        amplitude_error, tilt_error, model_error: the rms of a, of b and of e.
        band_correlation: that of a, and that of b, between any two bands.
    """

    table: TableSource | None = None
    map: Annotated[dict[str, str], Added(edition=2, before={})] = {}
    drop: Annotated[list[str], Added(edition=2, before=[])] = []
    noise: float | None = Field(None, ge=0)
    sigma: float | None = Field(None, ge=0)
    noise_subtracted: bool = True
    area_deg2: float | None = Field(None, gt=0, le=41_253)
    amplitude_error: float = Field(0.1, ge=0, le=2)
    tilt_error: float = Field(0.05, ge=0, le=2)
    model_error: float = Field(0.1, ge=0, le=2)
    band_correlation: float = Field(0.5, ge=0, le=1)


class SurveyNoise(NamedTuple):
    """Arrays (bands, ...), with 0 in the bins that are not measured."""

    is_measured: np.ndarray
    mean: np.ndarray
    sigma: np.ndarray

    @classmethod
    def from_axes(cls, axes: Rows) -> SurveyNoise:
        """Take them from the axes of a model."""
        return cls(*(axes[f"survey_{name}"] for name in cls._fields))


class SurveyObservation(ObservationModel):
    """Noise and errors are given to simulations, and bins that are not measured are 0 in all data."""

    def __init__(self, survey: Survey, estimator: BandPowers) -> None:
        self.survey, self.estimator = survey, estimator
        per_band = (survey.area_deg2 or estimator.area_deg2) / estimator.area_deg2
        self.area_ratio = np.expand_dims(per_band, tuple(range(1, estimator.modes.ndim)))
        self.modes = self.area_ratio * np.where(estimator.modes > 0, estimator.independent_modes, np.inf)
        log_k = np.log(estimator.bin_wavenumbers)
        self.log_k = log_k - log_k.mean()

    @functools.cached_property
    def noise(self) -> SurveyNoise:
        survey, has_modes = self.survey, self.estimator.modes > 0
        table = None
        if survey.table:
            table = BandPowerTable(survey.table, "survey.table", self.estimator, survey.map, survey.drop)
        elif survey.map or survey.drop:
            raise BadInput("survey.map and survey.drop need survey.table")
        is_measured = table.is_measured if table else np.ones_like(has_modes)
        if len(empty := np.argwhere(is_measured & ~has_modes)):
            band, *place = empty[0]
            where = (
                f"{name} = {edges[n]:.3g}-{edges[n + 1]:.3g}/Mpc"
                for (name, edges), n in zip(self.estimator.edges.items(), place)
            )
            raise BadInput(
                f"the box has no mode at {', '.join(where)} in band {band + 1}; use a larger box or wider bins, or "
                "leave that bin out of survey.table"
            )
        given = {"noise": survey.noise, "sigma": survey.sigma}
        values = {name: np.full(is_measured.shape, value) for name, value in given.items() if value is not None}
        for name in given:
            if table and name in table:
                if name in values:
                    raise BadInput(f"survey.{name} is also a column of survey.table; remove one")
                values[name] = table.in_bins(name)
        mean = values.get("noise", np.zeros(is_measured.shape))
        sigma = values.get("sigma", mean / np.sqrt(self.modes))
        return SurveyNoise(is_measured, mean * is_measured, sigma * is_measured)

    @property
    def instrument(self) -> Survey:  # type: ignore[override]
        """The settings, with what the table holds in place of its path."""
        content_hash = fingerprint([values.tolist() for values in self.noise])
        return self.survey.model_copy(update={"table": content_hash, "map": {}, "drop": []})

    def measured(self, x: Tensor, keys: list[Key] | None = None) -> Tensor:
        if keys:
            x = x.new_tensor(np.array([self._observed(power, key) for power, key in zip(x.cpu().numpy(), keys)]))
        return x * x.new_tensor(self.noise.is_measured)

    def simulated(self, x: Tensor, keys: list[Key] | None = None, fresh_noise: bool = False) -> Tensor:
        if fresh_noise:
            keys = fresh_keys(len(x))
        return self.measured(x, keys)

    def _observed(self, power: np.ndarray, key: Key) -> np.ndarray:
        survey, noise, rng = self.survey, self.noise, stream(*key)
        shared, own = (rng.standard_normal((2, bands, *self.area_ratio.shape[1:])) for bands in (1, len(power)))
        amplitude, tilt = survey.band_correlation**0.5 * shared + (1 - survey.band_correlation) ** 0.5 * own
        log_error = survey.amplitude_error * amplitude + survey.tilt_error * tilt * self.log_k
        power = power * np.exp(log_error + survey.model_error * rng.standard_normal(power.shape))
        of_signal = 2 * power.clip(min=0) * noise.mean + power**2 * (1 - self.area_ratio).clip(min=0)
        scatter = np.sqrt(noise.sigma**2 + of_signal / self.modes) * rng.standard_normal(power.shape)
        return power + scatter + (0 if survey.noise_subtracted else noise.mean)

    def assumptions(self) -> list[str]:
        survey, ratio = self.survey, float(self.area_ratio.mean())
        sentences = [
            f"The data are {self.noise.is_measured.sum()} band powers, with errors of the model of "
            f"{survey.amplitude_error:.0%} in each band's amplitude, {survey.tilt_error:g} in its slope, and "
            f"{survey.model_error:.0%} in each bin."
        ]
        if not self.noise.sigma.any():
            sentences.append("No thermal noise is assumed.")
        if ratio > 1:
            sentences.append(
                f"The survey's area is {ratio:.3g} times the box's, which overstates the sample variance as much."
            )
        return sentences

    def axes(self) -> Rows:
        return {f"survey_{name}": values for name, values in self.noise._asdict().items()}

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        self.noise = SurveyNoise.from_axes(
            {name: values.numpy() for name, values in under_prefix("axes", tensors).items()}
        )
