"""The stages of a run, in order. `run`, `submit`, `plan` and `status` all read this table. It loads nothing heavy."""

import pkgutil
from typing import Any, NamedTuple

from reion.io.layout import METRICS, MODEL, POSTERIOR, REPORT


class Stage(NamedTuple):
    """Its functions take the run, and are named as "module:function" within this package."""

    command: str  # the one that does this stage alone
    job: str  # the Slurm script that does it
    work: str  # does whatever is still to do; collective
    is_done: str
    result: str  # a file whose presence shows, without loading anything, that the stage is done
    costs: str = ""  # predicts its time, disk and memory

    def call(self, function: str, run: Any) -> Any:
        return pkgutil.resolve_name(f"{__package__}.{function}")(run)


LEARNING = (
    Stage("simulate", "simulate", "simulate:simulate_whole", "simulate:has_whole", MODEL, "plan:simulation_costs"),
    Stage("train", "train", "train:train_compressor", "train:is_trained", MODEL, "plan:training_costs"),
    # Sets that are kept only as summaries need the trained compressor.
    Stage("simulate", "simulate", "simulate:simulate_summaries", "simulate:has_summaries", MODEL),
    Stage("fit", "calibrate", "fit:fit_estimators", "fit:is_fitted", MODEL, "plan:estimation_costs"),
    Stage("calibrate", "calibrate", "calibrate:calibrate_estimators", "calibrate:is_calibrated", METRICS),
    Stage("calibrate", "calibrate", "compare:compare_variations", "compare:is_compared", METRICS),
)
ROUNDS = Stage("rounds", "rounds", "rounds.loop:run_rounds", "rounds.loop:has_posterior", POSTERIOR, "plan:round_costs")
REPORTING = Stage("report", "calibrate", "report:write_missing_report", "report:has_report", REPORT)


def stages_of(has_likelihoods: bool, has_rounds: bool) -> tuple[Stage, ...]:
    """Return the stages of a run. With explicit likelihoods nothing is learned beforehand."""
    if not has_rounds:
        return (*LEARNING, REPORTING)
    # The last job does all that is left, so it has to be one that suits simulations.
    stages = (*(() if has_likelihoods else LEARNING), ROUNDS, REPORTING)
    return tuple(stage._replace(job=ROUNDS.job) if stage.job == REPORTING.job else stage for stage in stages)
