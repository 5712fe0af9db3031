"""The fit stage: every member of every estimator is one task of the pool."""

import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import stats

from hpc.errors import BadInput
from hpc.pool import spread
from hpc.progress import progress, say
from hpc.ranks import world
from hpc.store import Rows
from hpc.streams import stream
from hpc.training import discard_checkpoints
from hpc.weights import is_whole, load_weights, save_weights
from reion.inference.calibration.correction import Correction
from reion.inference.calibration.novelty import Novelty
from reion.inference.derived import DerivedPosterior
from reion.inference.estimators.ensemble import Ensemble, fit_prepared
from reion.inference.estimators.preparation import Preparation, prepare
from reion.io.layout import MODEL
from reion.model.trained import TrainedModel
from reion.pipeline.compress import load_compression, summarised_set
from reion.pipeline.folder import Run, Variant
from reion.pipeline.train import describe
from reion.simulators.builder import DERIVED

MAX_UNEVENNESS = 0.03  # Kolmogorov-Smirnov distance from the prior, beyond that of a grid or of chance


class FitTask(NamedTuple):
    """An estimator to fit to `simulations`, and the weights file of each of its members."""

    variant: Variant
    simulations: Rows
    member_paths: list[Path]


def is_fitted(run: Run) -> bool:
    members = [path for variant in run.variants for path in run.member_paths(variant)]
    return all(map(is_whole, [*members, run.results / MODEL]))


def fit_estimators(run: Run) -> None:
    """Fit the networks that are missing, and write a model that is not yet corrected or tested. Collective."""
    if world().on_root(lambda: is_fitted(run)):
        return
    sets = {name: summarised_set(run, name) for name in run.training_sets}
    for name in run.training_sets:
        _require_nuisances_from_prior(run, name)
    for estimator in run.config.estimators:
        if estimator.learns_the_prior and (
            uneven := uneven_parameters(run, sets[estimator.training_set], grid_is_even=True)
        ):
            raise BadInput(
                f'estimator.kind = "{estimator.kind}" would take the spread of its simulations for the prior, and '
                f"{', '.join(uneven)} is not uniform over its range, or otherwise as its prior says; "
                "allowed here: delfi, bnre, gaussian"
            )
    tasks = [
        FitTask(variant, sets[variant.estimator.training_set], run.member_paths(variant)) for variant in run.variants
    ]
    fit_members(run, tasks, "fit networks")

    def save_first_model() -> None:
        run.put_results_aside("before-a-new-fit")
        assemble_model(run, run.variants[0], sets, Correction()).save(run.results / MODEL)

    world().on_root(save_first_model)


def fit_members(run: Run, tasks: list[FitTask], label: str) -> None:
    """Fit and save every member of `tasks` that has no valid weights file. Collective."""
    members = [(number, index) for number, task in enumerate(tasks) for index in range(len(task.member_paths))]
    pending = world().on_root(
        lambda: [(number, index) for number, index in members if not is_whole(tasks[number].member_paths[index])]
    )

    @functools.lru_cache(1)  # the members of a task are consecutive
    def prepare_task(number: int) -> Preparation:
        (estimator, seed), rows, _ = tasks[number]
        columns = run.prior.to_unit(rows["theta"]), rows["summaries"].astype(float), rows["group"]
        return prepare(
            estimator, seed, *columns, run.device, run.config.compressor.values_to_reduce(run.shape), run.prior
        )

    def fit_member(member: tuple[int, int]) -> None:
        number, index = member
        path = tasks[number].member_paths[index]
        checkpoint = path.with_suffix(".checkpoint")
        weights, history = fit_prepared(prepare_task(number), index, checkpoint)
        save_weights(path, weights, describe(tasks[number].variant.estimator, history))
        discard_checkpoints(checkpoint)

    if pending:
        with progress(label, len(members), len(members) - len(pending)) as advance:
            # The last member of a stack is its slowest, so it goes first.
            spread(fit_member, pending[::-1], lambda _: advance(1))


def _require_nuisances_from_prior(run: Run, name: str) -> None:
    """Any estimator marginalises a nuisance parameter over the values that its simulations happen to have."""
    prior = run.builder.prior
    if len(prior) == len(run.prior):
        return
    store, rows = run.finished_set(name)
    for parameter, unit in zip(prior.names, prior.to_unit(store.given["theta"][rows]).T):
        if parameter not in run.prior.names and _is_uneven(unit, grid_is_even=True):
            raise BadInput(
                f"{parameter} cannot be marginalised, because its values in the {name} set do not follow its prior; "
                "add it to `targets`, or state the prior that they were drawn from"
            )


def uneven_parameters(run: Run, rows: Rows, grid_is_even: bool) -> list[str]:
    """The parameters in which simulations do not follow the prior, as those of a user's table may not."""
    if run.narrowed_prior:
        return []  # the run itself has drawn them from it
    return [
        name
        for name, values in zip(run.prior.names, run.prior.to_unit(rows["theta"]).T)
        if _is_uneven(values, grid_is_even)
    ]


def _is_uneven(unit: np.ndarray, grid_is_even: bool) -> bool:
    spacing = 1 / len(np.unique(unit))
    if not grid_is_even and spacing > max(MAX_UNEVENNESS, 2 / len(unit)):
        return True
    return stats.ks_1samp(unit, stats.uniform.cdf).statistic > MAX_UNEVENNESS + spacing + 2 / len(unit) ** 0.5


def load_ensemble(run: Run, variant: Variant, paths: list[Path]) -> Ensemble:
    if not all(path.exists() for path in paths):
        raise BadInput(f"{run.folder} has no fitted estimator for this config; run `reion fit` first")
    return Ensemble(variant.estimator, len(run.prior), [load_weights(path)[0] for path in paths], run.device)


def derived_values(run: Run, simulations: Rows) -> Rows:
    """The stored values of the derived quantities that get a posterior."""
    return {name: simulations[DERIVED + name] for name in run.config.derived}


def _fit_derived(run: Run, simulations: Rows) -> None:
    if not run.config.derived or is_whole(run.derived_path):
        return
    say(f"fit: derived quantities {', '.join(run.config.derived)}")
    fitted = DerivedPosterior.fit(
        run.prior.to_unit(simulations["theta"]),
        simulations["summaries"],
        derived_values(run, simulations),
        simulations["group"],
        run.config.seed,
        run.config.compressor.values_to_reduce(run.shape),
        prior=run.prior,
    )
    save_weights(run.derived_path, *fitted.state())


def assemble_model(run: Run, variant: Variant, sets: dict[str, Rows], correction: Correction) -> TrainedModel:
    """Put the stored networks of one variant together into a model. Rank 0 only."""
    rows, axes = sets[variant.estimator.training_set], run.axes
    unit = run.prior.to_unit(rows["theta"])
    independent = sets["calibration"]["statistics"] if "calibration" in sets else None
    _fit_derived(run, sets[run.training_sets[0]])
    compression, rng = load_compression(run), stream(run.config.seed, "novelty")
    has_known_statistics = len(compression.check.names()) == rows["statistics"].shape[1]  # a plug-in may have others
    gain_exponents = compression.check.get_gain_exponents() if has_known_statistics else None
    return TrainedModel(
        config=run.config,
        axes=axes,
        compression=compression,
        ensemble=load_ensemble(run, variant, run.member_paths(variant)),
        novelty=Novelty.fit(rows["statistics"], unit, rows["group"], rng, independent, gain_exponents),
        correction=correction,
        quantities=run.config.simulator.fit_quantities(unit, rows, axes),
        derived=DerivedPosterior.from_state(*load_weights(run.derived_path)) if run.config.derived else None,
        fit_results=run.narrowed_prior.fit_results if run.narrowed_prior else [],
    )
