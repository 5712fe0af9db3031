"""The top-level tables that lightcones add to the config: [telescope], [errors], [survey] and [power_mcmc]."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from hpc.settings import Added, Settings
from reion.simulators.lightcone.band_powers.survey import Survey
from reion.simulators.lightcone.errors import NO_ERRORS, Errors
from reion.simulators.lightcone.power_mcmc import PowerMcmc
from reion.simulators.lightcone.settings import gives_lightcones
from reion.simulators.lightcone.telescope import Telescope
from reion.simulators.lightcone.template_files import expand_template, has_external_template


class LightconeSections(Settings):
    """A base of the config's class. With any other simulator, these tables have to be switched off."""

    telescope: Telescope | None = None
    errors: Annotated[Errors, Added(edition=2, before={})] = Field({}, validate_default=True)  # type: ignore[assignment]
    survey: Annotated[Survey | None, Added(edition=2, before=None)] = None
    power_mcmc: PowerMcmc | None = None

    @model_validator(mode="before")
    @classmethod
    def _expand_template(cls, tables: Any) -> Any:
        if not isinstance(tables, dict) or not has_external_template(tables.get("simulator")):
            return tables
        return tables | {"simulator": expand_template(tables["simulator"], tables.get("prior"))}

    @model_validator(mode="before")
    @classmethod
    def _no_errors_by_default_for_others(cls, tables: Any) -> Any:
        if not isinstance(tables, dict) or gives_lightcones(tables.get("simulator")):
            return tables
        errors = tables.get("errors", {})
        return tables | {"errors": NO_ERRORS | errors} if isinstance(errors, dict) else tables

    @model_validator(mode="after")
    def _only_for_lightcones(self) -> Self:
        config: Any = self
        simulator = config.simulator
        if config.compressor.keep_slice_means and (self.telescope or not gives_lightcones(simulator)):
            raise ValueError("compressor.keep_slice_means = true is only for lightcones without a telescope")
        if self.survey and not getattr(simulator, "bins", None):
            raise ValueError('survey is only for lightcones with simulator.observable = "band_powers"')
        if gives_lightcones(simulator):
            return self
        stated = [f"errors.{key} = {value!r}" for key, value in self.errors if value != NO_ERRORS[key]]
        stated += [name for name in ("telescope", "power_mcmc") if getattr(self, name)]
        if stated:
            other = f"gives {simulator.observable}" if simulator.kind == "lightcone" else f"is {simulator.kind}"
            raise ValueError(f"{stated[0]} is only for lightcones, and the simulator {other}")
        return self
