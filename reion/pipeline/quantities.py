"""Calibrating and testing what a model infers beside its parameters."""

from typing import Any

import numpy as np

from hpc.store import Rows
from hpc.streams import stream
from reion.inference.derived import diagnose_derived
from reion.model.trained import TrainedModel
from reion.pipeline.fit import derived_values
from reion.pipeline.folder import Run, Variant
from reion.pipeline.posteriors import HeldOut
from reion.simulators.quantities import HeldOutDraws

MAX_SIMULATIONS, DRAWS = 2000, 199  # with 199, the ends of the 68% and 95% intervals are draws


def check_quantities(run: Run, sets: dict[str, Rows], model: TrainedModel, variant: Variant) -> dict[str, Any]:
    """Widen the model's quantities if the calibration set asks for that, and return their metrics on the test set."""
    rng, metrics = stream(run.config.seed, "histories"), dict[str, Any]()
    if not (model.quantities or model.derived):
        return metrics

    def draws_for(name: str) -> HeldOutDraws:
        rows = np.arange(min(len(sets[name]["theta"]), MAX_SIMULATIONS))
        held_out = HeldOut(run, variant, name, sets[name])
        samples = [held_out.samples(model.correction, part)[:, :DRAWS] for part in held_out.blocks(rows)]
        simulations = {column: values[rows] for column, values in sets[name].items()}
        return HeldOutDraws(simulations, run.prior.to_unit(np.concatenate(samples)))

    calibration = draws_for("calibration") if "calibration" in sets and run.config.calibration.correct else None
    test = draws_for("test") if "test" in sets else None
    if model.quantities:
        if calibration:
            model.quantities = model.quantities.calibrated(calibration, model.axes, rng)
        metrics[model.quantities.name] = model.quantities.diagnose(test, model.axes, rng) if test else None
    if model.derived and calibration:
        simulations, unit = calibration
        model.derived = model.derived.calibrated(unit, simulations["summaries"], derived_values(run, simulations), rng)
    if model.derived and test:
        draws = model.derived.draw(test.unit, test.simulations["summaries"], rng)
        metrics["derived"] = diagnose_derived(draws, derived_values(run, test.simulations), rng)
    return metrics
