"""The settings of the simulator kind `lightcone`."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from hpc.settings import Added, Settings
from reion.cosmology.background import Cosmology
from reion.simulators.lightcone.band_powers.bins import Bins
from reion.simulators.lightcone.band_powers.estimator import BandPowers
from reion.simulators.lightcone.engines.py21cmfast_options import has_eulerian_sources
from reion.simulators.lightcone.evolving.inputs import all_options, check_options
from reion.simulators.lightcone.geometry import Geometry

HIGHEST_REDSHIFT = 35.0
NEED_A_TEMPLATE = ("options", "rsd", "velocity_gradient", "random_nodes", "power_bands", "observable")
STRICT_INPUTS_EDITION = 3  # from this edition, ignored inputs are rejected and template files are expanded
AS_21CMFAST = "21cmfast-4.3"
# The settings whose default departs from 21cmFAST 4.3, and the effect of the value AS_21CMFAST.
KNOWN_BIASES = {
    "emissivity_normalisation": "emits more X-rays and Lyα than the global mean, by a factor of about 2 in 2 Mpc cells",
    "photon_calibration": "ends reionization earlier than the photon count",
}

Normalisation = Literal["global", "21cmfast-4.3"]
PhotonCalibration = Literal["own-radius", "21cmfast-4.3"]
Switch = bool | Literal["random"]
Observable = Literal["lightcone", "band_powers", "power", "mean_brightness"]


class LightconeSettings(Settings):
    """The engine, the lightcone's geometry and its physics. The readers take a stored set's settings in this form."""

    kind: str
    engine: Literal["torch", "21cmfast"] = "torch"
    box_mpc: float = Field(100.0, ge=5, le=5000)
    cells: int = Field(66, ge=8, le=512)
    boxes: int = Field(10, ge=1, le=256)
    snapshots: int = Field(9, ge=2, le=65)
    z_min: float = Field(7.51, ge=4, le=30)
    r_max_mpc: float = Field(15.0, gt=0, le=100)
    precision: Literal["float32", "float16"] = "float32"
    cosmology: Cosmology = Cosmology()
    # With a template of 21cmFAST, one box evolves in time, and the prior names that template's parameters.
    template: str = ""
    options: dict[str, bool | int | float | str] = {}
    rsd: Switch = False
    velocity_gradient: Annotated[Switch, Added(edition=2, before=False)] = False
    random_nodes: Annotated[bool, Added(edition=2, before=False)] = False
    power_bands: Annotated[int, Added(edition=2, before=0), Field(ge=0, le=100)] = 0
    observable: Annotated[Observable, Added(edition=2, before="lightcone")] = "lightcone"
    bins: Annotated[Bins | None, Added(edition=2, before=None)] = None
    emissivity_normalisation: Annotated[Normalisation, Added(edition=3, before=AS_21CMFAST)] = "global"
    photon_calibration: Annotated[PhotonCalibration, Added(edition=3, before=AS_21CMFAST)] = "own-radius"

    @property
    def effective_normalisation(self) -> Normalisation | None:
        """`emissivity_normalisation`, or None if the model has no radiation field that depends on it."""
        options = all_options(self.template, self.options)
        return self.emissivity_normalisation if options["USE_TS_FLUCT"] and has_eulerian_sources(options) else None

    @property
    def effective_photon_calibration(self) -> PhotonCalibration | None:
        """`photon_calibration`, or None without photon conservation."""
        options = all_options(self.template, self.options)
        return self.photon_calibration if options["PHOTON_CONS_TYPE"] != "no-photoncons" else None

    @property
    def effective_conventions(self) -> dict[str, str]:
        """The settings of `KNOWN_BIASES` that change this model's simulations, with their values."""
        values = self.effective_normalisation, self.effective_photon_calibration
        return {setting: value for setting, value in zip(KNOWN_BIASES, values) if value}

    @property
    def geometry(self) -> Geometry:
        return Geometry(**{name: getattr(self, name) for name in Geometry.__dataclass_fields__})

    def band_powers(self) -> BandPowers | None:
        """Return the estimator of band powers, if those are the data."""
        return BandPowers(self.bins, self.geometry) if self.bins else None

    @model_validator(mode="before")
    @classmethod
    def _apply_engine_defaults(cls, table: Any) -> Any:
        if isinstance(table, dict) and table.get("engine") == "21cmfast":
            return dict.fromkeys(KNOWN_BIASES, AS_21CMFAST) | table
        return table

    @model_validator(mode="after")
    def _can_be_simulated(self) -> Self:
        smallest = self.geometry.smallest_radius
        if self.r_max_mpc < smallest and not self.template:
            raise ValueError(f"r_max_mpc = {self.r_max_mpc:g} must be at least a cell's radius, {smallest:.3g}")
        if not self.geometry.snapshot_redshifts.max() <= HIGHEST_REDSHIFT:
            raise ValueError(
                f"boxes = {self.boxes} of {self.box_mpc:g} Mpc from z_min = {self.z_min:g} would end "
                f"beyond z = {HIGHEST_REDSHIFT:g}, the highest allowed"
            )
        return self

    @model_validator(mode="after")
    def _has_the_bins(self) -> Self:
        if bool(self.bins) != (self.observable == "band_powers"):
            raise ValueError('bins and observable = "band_powers" each need the other')
        try:
            self.band_powers()
        except ValueError as error:
            raise ValueError(f"bins.{error}") from None
        return self

    @model_validator(mode="after")
    def _has_the_physics(self) -> Self:
        changed = [name for name, field in type(self).model_fields.items() if getattr(self, name) != field.default]
        if self.bins:
            changed.remove("observable")  # any engine's lightcones have band powers
        for name in changed:
            setting = f"{name} = {getattr(self, name)!r}"
            if name in ("power_bands", "observable") and self.engine != "torch":
                raise ValueError(f'{setting} needs engine = "torch"')
            if name in NEED_A_TEMPLATE and not self.template:
                raise ValueError(f'{setting} needs a template, such as "simple" or "Park19"')
            if name in ("snapshots", "r_max_mpc") and self.template:
                raise ValueError(
                    f"{setting} has no effect with a template, which has the options ZPRIME_STEP_FACTOR and "
                    f"R_BUBBLE_MAX; leave it at {type(self).model_fields[name].default}"
                )
        if self.observable == "power" and not self.power_bands:
            raise ValueError('observable = "power" needs power_bands, the number of bands in k')
        if self.template and self.engine == "torch":
            check_options(self.template, self.options)
        for setting, value in self.effective_conventions.items():
            if self.engine == "21cmfast" and value != AS_21CMFAST:
                raise ValueError(f'{setting} = "{value}" needs engine = "torch"; 21cmFAST has only "{AS_21CMFAST}"')
        return self


def gives_lightcones(simulator: Any) -> bool:
    """Say whether the data of a [simulator] table, which may not have been checked yet, are whole lightcones."""
    table = simulator if isinstance(simulator, dict) else vars(simulator) if isinstance(simulator, Settings) else {}
    return table.get("kind", "lightcone") == "lightcone" and table.get("observable", "lightcone") == "lightcone"
