"""Reading an autocorrelation ξ that is already measured, and checking its metadata against the model's survey."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from hpc.errors import BadInput
from hpc.settings import FIRST_EDITION, defaults_of, explain
from reion.io.dataset import Dataset
from reion.io.name_mapping import NameMapping
from reion.io.observations import as_stack
from reion.io.units import parse_unit
from reion.simulators.forest.contents import GOOD, MASK, RESOLUTION, UNUSED, Contents, MetadataValue
from reion.simulators.forest.settings import ForestSettings
from reion.simulators.forest.trained import (
    NOISE_TOLERANCE,
    PATH_TOLERANCE,
    SIGHTLINES_TOLERANCE,
    TrainedSurvey,
    require_close,
    rms_noise,
)

VELOCITY = "(velocity|vel|v|dv|delta_v|lags?)"
XI = "xi|x|ξ|autocorrelation"
VOCABULARY = {
    "xi": XI,
    "velocity": f"{VELOCITY}(_(kms|mid|cent(er|re)))?",
    "bin_edges_kms": "(bin_|velocity_|v_)?edges",
    "velocity_low": f"{VELOCITY}_?(lo|low|min)",
    "velocity_high": f"{VELOCITY}_?(hi|high|max)",
    "mask": MASK,
    "good": GOOD,
    "noise": "noise",  # (sightlines, pixels)
    "resolution": RESOLUTION,
    "redshift": "z",
    # Errors on ξ are not needed, because its scatter comes from the mocks.
    UNUSED: "(xi_)?(err|error|sigma|std|var|cov|covariance)|(err|sigma)_xi|n?_?pairs|bin|index"
    "|notes?|comments?|remarks?|theta|group|status|checksum|mean_flux_prior",
}
EDGE_TOLERANCE = 0.005
SETTING_TOLERANCE = 0.01
# These settings only decide how precise the mocks are, or are compared through the sightlines that they give.
UNCOMPARED_SETTINGS = (
    *("kind", "quasars", "skewers", "map", "drop", "own_resolutions"),
    *("background.realisations", "background.mfp_nodes", "background.interpolation"),
    *("survey.sightlines", "survey.signal_to_noise", "survey.resolution", "survey.bin_edges_kms", "survey.rest_range"),
)


def read_xi(table: Dataset, mapping: NameMapping, settings: ForestSettings, trained: TrainedSurvey) -> np.ndarray:
    """Return the measured ξ in a table as (observations, bins), in the order of the model's bins."""
    is_bare_array = len(table.variables) == 1 and not table.is_table
    contents = Contents(table, mapping, VOCABULARY, dict.fromkeys(table.variables, "xi") if is_bare_array else {})
    if not contents.find("xi"):
        raise BadInput(
            f"{table.source_name} has: {', '.join(table.variables)}. A spectrum needs `wavelength`, `flux` and "
            "`error`, a catalogue `file` and `redshift`, and a measured autocorrelation `velocity` and `xi`. Other "
            f"names are mapped with {mapping.hint.format_map('NAME', 'MEANING')}"
        )
    name, bins = contents.require_one("xi"), len(trained.survey.edges) - 1
    contents.require_understood([key for key, other in table.variables.items() if other.values.shape[-1:] == (bins,)])
    if contents.find_keywords("format_version"):  # a set of simulations that reion wrote
        for config in contents.find_keywords("config"):
            _require_same_settings(contents, config, settings)
    _require_same_survey(contents, trained)
    contents.validate_cosmology(settings.cosmology)
    contents.require_nothing_masked("the model needs ξ in every bin")
    for unit in contents.find_keywords("units?|bunit"):
        if parse_unit(mapping.map_unit(unit.text)) not in ("", "km/s"):
            raise BadInput(
                f"{unit.origin} is {unit.text!r}, but ξ has no unit, and velocities are in km/s unless their own "
                f"column states another; convert them, or ignore it with {mapping.hint.format_drop(unit.name)}"
            )
    order = _order_of_bins(contents, trained.survey.edges)
    if not table.is_table:
        xi, dimensions = np.asarray(table.get_real_values(name), float), table.variables[name].dimensions
        if xi.ndim == 2 and dimensions and dimensions[0].lower() in contents.find("velocity"):
            xi = xi.T
    elif order is None:
        raise BadInput(
            f"{table.source_name} has no column `velocity` beside `{name}`; give one in km/s, a value in each bin"
        )
    else:
        xi = table.read_floats(name)
    stack = as_stack(xi * contents.unit_factor(name, ""), (bins,), table.source_name)
    return stack if order is None else stack[:, order]


def _order_of_bins(contents: Contents, edges: np.ndarray) -> np.ndarray | None:
    """Return the permutation that sorts the file's bins, which must then be the model's; None if it gives no bins."""
    order = None
    expected = {"velocity": edges[1:], "velocity_low": edges[:-1], "velocity_high": edges[1:], "bin_edges_kms": edges}
    for meaning, wanted in expected.items():
        candidates = {
            name: contents.table.read_vector(name) * contents.unit_factor(name, "km/s")
            for name in contents.find(meaning)
        }
        candidates |= {
            keyword.name: _numbers(keyword) for keyword in contents.find_keywords(f"{meaning}|{VOCABULARY[meaning]}")
        }
        for name, given in candidates.items():
            rising = np.sort(given)
            if given.shape != wanted.shape:
                matches = False
            elif meaning == "velocity":
                matches = bool(((rising >= edges[:-1]) & (rising <= edges[1:])).all())
            else:
                matches = np.allclose(rising, wanted, rtol=EDGE_TOLERANCE)
            if not matches:
                raise BadInput(
                    f"{contents.path} has {name} {given.round(1).tolist()} km/s, but the model's bins have the edges "
                    f"{edges.round(1).tolist()}; rebin, or train with simulator.survey.bin_edges_kms"
                )
            if order is None:
                order = np.argsort((given[1:] + given[:-1]) if meaning == "bin_edges_kms" else given)
    return order


def _numbers(entry: MetadataValue) -> np.ndarray:
    """Parse a keyword that holds a list of numbers."""
    return np.array([entry._replace(value=word).number() for word in entry.text.replace(",", " ").split()])


def _require_same_survey(contents: Contents, trained: TrainedSurvey) -> None:
    """Compare whatever the file says about its survey (redshift, resolution, noise, path length) with the model's."""
    survey, path = trained.survey, contents.path

    def values_of(meaning: str) -> np.ndarray:
        """Return all the values with a meaning, from keywords and from columns."""
        keywords = map(_numbers, contents.find_keywords(f"{meaning}|{VOCABULARY[meaning]}"))
        return np.concatenate([[], *keywords, *map(contents.table.read_vector, contents.find_all(meaning))])

    for redshift in np.unique(values_of("redshift")):
        trained.require_redshift(redshift, path)
    resolutions = values_of("resolution")
    for name in contents.find("noise"):
        noise = contents.table.read_floats(name)
        if noise.ndim != 2 or noise.shape[1] != survey.pixels or not (noise > 0).any():
            raise BadInput(
                f"{path}: `{name}` has shape {noise.shape}, but the noise of the model's sightlines and pixels has "
                f"{trained.noise.shape}; if it is something else, use {contents.mapping.hint.format_drop(name)}"
            )
        if len(resolutions) == len(noise):
            trained.require_sightlines(noise, resolutions, [f"a sightline of {path}"] * len(noise), path)
        else:
            trained.require_sightlines(noise, np.full(len(noise), trained.resolution), [], path)
    if len(resolutions) and not (contents.find("noise") and len(resolutions) > 1):
        trained.require_resolution(np.mean(resolutions**-2.0) ** -0.5, path)
    signal_to_noise = np.sqrt(10 / survey.pixel_kms) / rms_noise(trained.noise)
    expected = {
        "path_length": (trained.path_length, PATH_TOLERANCE),
        "n?_?sightlines|n_?qsos?|n_?quasars": (len(trained.noise), SIGHTLINES_TOLERANCE),
        "signal_to_noise|snr": (signal_to_noise, NOISE_TOLERANCE),
        "pixel_kms": (survey.pixel_kms, SETTING_TOLERANCE),
        "redshift_width": (survey.redshift_width, PATH_TOLERANCE),
    }
    for names, (trained_value, tolerance) in expected.items():
        for entry in contents.find_keywords(names):
            require_close(entry.origin, entry.number(), trained_value, tolerance)


def _require_same_settings(contents: Contents, config: MetadataValue, settings: ForestSettings) -> None:
    """Compare the config that one of reion's own sets was simulated with against the model's settings."""
    tables, ours = json.loads(config.text), _flattened(settings.model_dump())
    if (kind := tables["simulator"]["kind"]) != ours["kind"]:
        raise BadInput(f"{contents.path} holds simulations of the kind {kind}, but the model's is {ours['kind']}")
    try:
        with defaults_of(tables.get("defaults", FIRST_EDITION)):
            theirs = _flattened(settings.model_validate(tables["simulator"]).model_dump())
    except ValidationError as error:
        raise BadInput(f"{contents.path} has simulator settings that cannot be read: {explain(error)}") from None
    has_own_skewers = bool(ours["skewer_file"])
    for values in (theirs, ours):
        values["skewer_file"] = Path(values["skewer_file"]).name
    uncompared = [*UNCOMPARED_SETTINGS, *(key for key in ours if key.startswith("gas.") and has_own_skewers)]
    if not contents.find("resolution"):  # as in the sets of the first edition
        uncompared.remove("survey.resolution")
    differences = [
        f"simulator.{key} is {theirs[key]!r} there and {value!r} in the model"
        for key, value in ours.items()
        if key not in uncompared and theirs[key] != value
    ]
    if differences:
        raise BadInput(
            f"{contents.path} was simulated with other settings: {'; '.join(differences)}. To try the model on it "
            f"all the same, use {contents.mapping.hint.format_drop('config')}"
        )


def _flattened(tables: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested settings into one dict with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in tables.items():
        is_section = isinstance(value, dict) and key != "map"
        flat |= _flattened(value, f"{prefix}{key}.") if is_section else {prefix + key: value}
    return flat
