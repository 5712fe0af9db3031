"""The sets of each summary of the forest, with the sightlines that observe the pools."""

from pathlib import Path
from typing import Any

import numpy as np

from hpc.errors import BadInput
from hpc.ranks import world
from hpc.settings import FIRST_EDITION, fingerprint
from hpc.store import Column
from reion.io.name_mapping import NameMapping
from reion.simulators.builder import Setup
from reion.simulators.forest.catalogue import read_catalogue
from reion.simulators.forest.formats import open_file
from reion.simulators.forest.instrument import FINE_SAMPLING_KMS, Spectrograph
from reion.simulators.forest.mocks import MockSurvey
from reion.simulators.forest.pools import ForestBuilder
from reion.simulators.forest.settings import ForestSettings
from reion.simulators.forest.sightlines import rebin_to_survey, require_mean_flux
from reion.simulators.forest.skewers import kms_per_mpc
from reion.simulators.forest.spectra import RESOLUTION_TOLERANCE
from reion.simulators.forest.stretches import STATISTICS, MockStretches, Stretches
from reion.simulators.forest.transmission import Pool


class AutocorrelationBuilder(ForestBuilder):
    """ξ of a survey of spectra."""

    def __init__(self, settings: ForestSettings, setup: Setup, folder: Path) -> None:
        super().__init__(settings, setup, folder)
        survey = settings.survey
        self.noise, self.resolution = world().on_root(lambda: self._sightlines(self.mapping))
        survey.autocorrelation(self.noise)  # refuses bins that these sightlines cannot fill
        self.spectrograph = Spectrograph(self.resolution, survey.pixel_kms, survey.pixels)
        self._set_up(len(self.noise), self.spectrograph.fine_kms, self.spectrograph.fine_pixels)
        self.axes = {"bin_edges_kms": survey.edges, "noise": self.noise}
        self.axes |= {"resolution": self.resolution, "mean_flux_prior": np.array(self.prior.ranges["mean_flux"])}
        self.columns = {"x": Column((len(survey.edges) - 1,), "float64")}

    def _sightlines(self, mapping: NameMapping) -> tuple[np.ndarray, np.ndarray]:
        """The noise (sightlines, pixels) and the resolution (sightlines,), from the catalogue if there is one."""
        settings, survey = self.settings, self.settings.survey
        if not settings.quasars:
            return survey.uniform_noise(), np.full(survey.sightlines, survey.resolution)
        spectra = read_catalogue(open_file(Path(settings.quasars), mapping), mapping, survey.window, {})
        lines = rebin_to_survey(survey, spectra, survey.resolution)
        if self.setup.edition > FIRST_EDITION:  # a run that is already made has to stay open
            require_mean_flux(survey, lines, np.array(self.prior.ranges["mean_flux"]))
        if settings.own_resolutions:
            return lines.noise, lines.resolution
        farthest = np.abs(lines.resolution - survey.resolution).argmax()
        if abs(lines.resolution[farthest] / survey.resolution - 1) > RESOLUTION_TOLERANCE:
            raise BadInput(
                f"{lines.names[farthest]} has resolution R = {lines.resolution[farthest]:g}, but "
                f"simulator.survey.resolution is {survey.resolution:g}; set simulator.own_resolutions = true"
            )
        return lines.noise, np.full(len(lines.noise), survey.resolution)

    def identity(self, name: str) -> dict[str, Any]:
        sightlines = fingerprint(self.noise.astype(np.float32).tolist()) if self.settings.quasars else None
        identity = super().identity(name) | {"quasars' masks and noise": sightlines}
        if self.settings.quasars and self.settings.own_resolutions:
            identity["quasars' resolutions"] = fingerprint(self.resolution.astype(np.float32).tolist())
        return identity

    def _mock_survey(self, pool: Pool) -> MockSurvey:
        return MockSurvey(self.settings.survey, self.noise, self.spectrograph, pool)


class StretchBuilder(ForestBuilder):
    """The distribution of τ_eff in a sample of stretches."""

    def __init__(self, settings: ForestSettings, setup: Setup, folder: Path) -> None:
        super().__init__(settings, setup, folder)
        survey, cosmology = settings.survey, settings.cosmology
        self.sample = world().on_root(lambda: Stretches.read(settings.stretches, survey))
        length_kms = settings.stretch_mpc_over_h / cosmology.h * kms_per_mpc(cosmology, survey.redshift)
        self._set_up(len(self.sample.z), FINE_SAMPLING_KMS, round(length_kms / FINE_SAMPLING_KMS))
        self.axes, self.columns = self.sample.axes(), {"x": Column((len(STATISTICS),), "float64")}

    def identity(self, name: str) -> dict[str, Any]:
        sample = fingerprint([values.astype(np.float32).tolist() for values in self.axes.values()])
        return super().identity(name) | {"stretches' redshifts and errors": sample}

    def _mock_survey(self, pool: Pool) -> MockStretches:
        return MockStretches(self.settings.survey, self.sample, self.pixels, pool)
