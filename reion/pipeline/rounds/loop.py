"""The loop: propose, simulate over all ranks, analyse, and stop when the posterior no longer moves."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hpc.files import DamagedFile, put_aside, remove_scratch
from hpc.progress import say
from hpc.ranks import world
from hpc.settings import fingerprint
from hpc.signals import stop_if_requested
from hpc.store import Store
from hpc.weights import is_whole, load_weights, save_weights
from reion.inference.rounds.settings import shift_of_draws
from reion.io.layout import DAMAGED
from reion.model.likelihood import terms_of
from reion.pipeline.folder import Run
from reion.pipeline.rounds.emulated import EmulatedRounds
from reion.pipeline.rounds.learned import LearnedRounds, read_observation
from reion.pipeline.rounds.method import Analysis, Method, Round
from reion.pipeline.rounds.output import read_metrics, write_posterior
from reion.pipeline.simulate import fill_store, provenance, require_disk_space


def method_of(run: Run) -> Method:
    return EmulatedRounds(run) if run.config.likelihoods else LearnedRounds(run)


def require_inputs(run: Run) -> None:
    """Refuse, before any work, data that cannot be used or a file in the way of the result."""
    if run.config.likelihoods:
        terms_of(run.config, run.builder)
    else:
        read_observation(run)
    read_metrics(run)


def current_metrics(run: Run) -> dict[str, Any] | None:
    """Return the metrics in the run's posterior.h5, or None if there is none for its present config and data."""
    metrics, method = read_metrics(run), method_of(run)
    return metrics if metrics and matches_inputs(metrics, method) and not is_outdated(metrics, method) else None


def matches_inputs(metrics: dict[str, Any], method: Method) -> bool:
    """Return whether a result is for the run's present config and data."""
    return metrics["inputs"] == _all_inputs(method)


def is_outdated(metrics: dict[str, Any], method: Method) -> bool:
    """Return whether a result comes from an earlier version of the method's analysis."""
    return metrics.get("analysis_version", 1) < method.analysis_version


def has_posterior(run: Run) -> bool:
    return current_metrics(run) is not None


def _all_inputs(method: Method) -> str:
    return fingerprint(method.folder.name, method.inputs, method.run.config.identity(exclude={"device"}))


def run_rounds(run: Run) -> None:
    """Do the rounds that are missing, and write posterior.h5. Collective."""
    if world().on_root(lambda: has_posterior(run)):
        return
    method, rounds = method_of(run), list[Round]()
    world().on_root(lambda: remove_scratch(method.folder, "*"))
    while True:
        path = method.folder / f"round-{len(rounds) + 1}.h5"
        if not world().on_root(functools.partial(_is_laid_out, run, path)):
            method.prepare(rounds)
            if not world().on_root(functools.partial(_lay_out_another, method, rounds, path)):
                break
        stop_if_requested()
        with run.builder.while_simulating():
            fill_store(run, path.stem, store := Store(path), store.rows)
        rounds.append(Round.of(len(rounds) + 1, store))
    world().on_root(lambda: _finish(method, rounds))


def stored_rounds(method: Method) -> list[Round]:
    """Return the rounds of a finished run."""
    numbers = range(1, 1 + len(list(method.folder.glob("round-*.h5"))))
    return [Round.of(number, Store(method.folder / f"round-{number}.h5")) for number in numbers]


def _is_laid_out(run: Run, path: Path) -> bool:
    """Say whether a round has its file. A damaged one is mended or put aside."""
    try:
        return path.exists() and bool(Store(path))
    except DamagedFile as error:
        if Store.restore_length(path):
            return True
        say(f"{error}; it is now {put_aside(path, run.folder / DAMAGED)}, and has to be made again")
        return False


def analysis_of(method: Method, rounds: list[Round]) -> Analysis:
    """Return the posterior after these rounds, which is computed once."""
    inputs: list[Any] = [method.folder.name, method.inputs, [each.digest() for each in rounds]]
    inputs += [method.analysis_version] if method.analysis_version > 1 else []
    path = method.run.stage_path(f"round-{len(rounds)}", "safetensors", *inputs)
    if not is_whole(path):
        unit, sampler, state = method.analyse(rounds)
        save_weights(path, {name: torch.tensor(values) for name, values in (state | {"draws": unit}).items()}, sampler)
    tensors, sampler = load_weights(path)
    state = {name: values.numpy() for name, values in tensors.items()}
    return Analysis(state.pop("draws"), sampler, state)


def _shift(method: Method, rounds: list[Round]) -> float | None:
    """Return how far the last round has moved the posterior; None if it was chosen for other data."""
    chosen_by = rounds[-1].store.attributes["chosen_by"]
    if chosen_by["inputs"] != fingerprint(method.inputs):
        return None
    return shift_of_draws(np.array(chosen_by["quantiles"]), analysis_of(method, rounds).unit)


def _has_settled(method: Method, rounds: list[Round]) -> bool:
    """The first round has nothing simulated to be tested against, so it settles nothing."""
    if not method.needs_simulations:
        return True
    shift = _shift(method, rounds) if len(rounds) > 1 else None
    return shift is not None and shift <= method.settings.tolerance


def _lay_out_another(method: Method, rounds: list[Round], path: Path) -> bool:
    """Analyse the rounds so far, and create the next one's file if it is needed."""
    run, analysis, inputs = method.run, analysis_of(method, rounds), fingerprint(method.inputs)
    if rounds and (shift := _shift(method, rounds)) is not None:
        say(f"round {len(rounds)} has moved the posterior by {shift:.2f}σ")
    for_these_data = sum(each.store.attributes["chosen_by"]["inputs"] == inputs for each in rounds)
    if _has_settled(method, rounds) or for_these_data >= method.settings.max_rounds:
        return False
    rows = np.arange(method.settings.simulations)
    require_disk_space(run, len(rows) * sum(column.nbytes for column in method.columns.values()))
    theta, given, attributes = method.propose(rounds, analysis)
    given |= {"theta": theta, "group": rows - rows % run.config.design.share.estimator}
    attributes |= provenance(run) | {"identity": run.builder.identity("round")}
    attributes["chosen_by"] = {"inputs": inputs, "quantiles": analysis.quantiles.tolist()}
    Store.create(path, given, method.columns, attributes, run.builder.axes)
    return True


def _finish(method: Method, rounds: list[Round]) -> None:
    analysis = analysis_of(method, rounds)
    kept = method.rng("kept").permutation(analysis.unit)[: method.run.config.posterior.draws]
    result, described = method.result(rounds, analysis._replace(unit=kept)), []
    for finished in rounds:
        counts = {"simulations": finished.store.rows, "failed": finished.store.rows - len(finished.rows)}
        described.append(counts | {"shift": _shift(method, rounds[: finished.number])} | method.describe(finished))
    problems = result.problems
    if not _has_settled(method, rounds):
        advice = "resolve the flag first" if result.posteriors.flagged[0] else "raise rounds.max_rounds and run again"
        problems.append(f"the posterior still moves after {len(rounds)} rounds; {advice}")
    if not analysis.sampler["converged"]:
        problems.append("the sampler has not converged")
    result.posteriors.converged[0] = not problems
    metrics = {"inputs": _all_inputs(method), "rounds": described, "problems": problems} | result.metrics
    write_posterior(method.run, result, metrics | {"analysis_version": method.analysis_version})
