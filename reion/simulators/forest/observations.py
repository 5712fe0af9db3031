"""Reading the files given to a forest model: measured autocorrelations, or spectra from which to measure one."""

from pathlib import Path

import numpy as np

from hpc.errors import BadInput
from reion.io.dataset import Dataset
from reion.io.name_mapping import NameMapping
from reion.io.observations import Observations, ReadOptions
from reion.simulators.forest.catalogue import FILE, read_catalogue, require_distinct
from reion.simulators.forest.contents import MetadataValue, has_column
from reion.simulators.forest.formats import open_file
from reion.simulators.forest.measured_xi import XI, read_xi
from reion.simulators.forest.settings import ForestSettings
from reion.simulators.forest.sightlines import rebin_to_survey, require_mean_flux
from reion.simulators.forest.spectra import Spectrum, read_spectrum
from reion.simulators.forest.spectrum_names import ANY_FLUX, ANY_WAVELENGTH
from reion.simulators.forest.trained import TrainedSurvey


def read_observations(
    paths: list[Path], read_options: ReadOptions, mapping: NameMapping, settings: ForestSettings, trained: TrainedSurvey
) -> list[Observations]:
    """Read each ξ and each catalogue as one observation, and all spectra that are named singly as one more."""
    given: dict[str, list[MetadataValue]] = {}
    if read_options.resolution is not None:
        given["resolution"] = [MetadataValue("", "--resolution", read_options.resolution)]
    if read_options.normalised:
        given["normalised"] = [MetadataValue("", "--normalised", True)]
    stacks: dict[str, np.ndarray] = {}
    single_spectra: list[Dataset] = []
    window = trained.survey.window
    for path in paths:
        table = open_file(path, mapping)
        if has_column(table.variables, mapping, FILE) and not has_column(table.variables, mapping, ANY_WAVELENGTH):
            stacks[str(path)] = _measure_xi(read_catalogue(table, mapping, window, given), trained, str(path))
        elif has_column(table.variables, mapping, f"{ANY_WAVELENGTH}|{ANY_FLUX}") and not has_column(
            table.variables, mapping, XI
        ):
            single_spectra.append(table)
        else:
            stacks[str(path)] = read_xi(table, mapping, settings, trained)
            if read_options.resolution is not None:
                trained.require_resolution(read_options.resolution, f"by --resolution, {path}")
    if single_spectra:
        if read_options.redshifts and len(read_options.redshifts) != len(single_spectra):
            raise BadInput(
                f"there are {len(single_spectra)} spectra and {len(read_options.redshifts)} --redshift; "
                "give one for each"
            )
        require_distinct([Path(table.source_name) for table in single_spectra])
        spectra = []
        for index, table in enumerate(single_spectra):
            if read_options.redshifts:
                given["redshift"] = [MetadataValue("", "--redshift", read_options.redshifts[index])]
            spectra.append(read_spectrum(table, mapping, window, given))
        stacks[f"{len(single_spectra)} spectra"] = _measure_xi(spectra, trained, "this survey")
    elif read_options.redshifts:
        raise BadInput("--redshift is the redshift of a quasar, but no spectrum is named")
    mapping.validate_all_matched()
    return [Observations(label, stack.view) for label, stack in stacks.items()]


def _measure_xi(spectra: list[Spectrum], trained: TrainedSurvey, origin: str) -> np.ndarray:
    """Measure ξ (1, bins) from spectra, after checking that they are like the survey that the model was trained for."""
    # If only some spectra give a resolution, the others get the survey's default, as they did in training.
    none_stated = all(spectrum.resolution is None for spectrum in spectra)
    sightlines = rebin_to_survey(
        trained.survey, spectra, trained.resolution if none_stated else trained.survey.resolution
    )
    trained.require_sightlines(sightlines.noise, sightlines.resolution, sightlines.names, origin)
    if trained.mean_flux_prior is not None:
        require_mean_flux(trained.survey, sightlines, trained.mean_flux_prior)
    return trained.survey.autocorrelation(sightlines.noise)(sightlines.flux)[None]
