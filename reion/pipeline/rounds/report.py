"""The report of a run with rounds, which is drawn from its posterior.h5."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hpc.errors import BadInput
from hpc.hdf5 import open_hdf5
from hpc.store import Rows
from reion.inference.rounds.settings import LEVELS
from reion.inference.rounds.terms import Term
from reion.io.layout import POSTERIOR
from reion.model.likelihood import terms_of
from reion.pipeline.folder import Run
from reion.pipeline.narrowed_prior import NarrowedPrior
from reion.pipeline.posterior_file import DERIVED_GROUP
from reion.pipeline.rounds.emulated import DRAWS_FOR_FIGURES
from reion.pipeline.rounds.loop import current_metrics, is_outdated, matches_inputs, method_of
from reion.pipeline.rounds.output import read_metrics
from reion.reporting.figures import contours
from reion.reporting.page import Content
from reion.reporting.tables import posterior_table, rounds_table
from reion.reporting.text import TextTable, interval
from reion.verdict import describe

OUTDATED_NOTE = (
    "An earlier release computed this posterior, without a test of the fit. `reion rounds` computes it again from the "
    "same simulations."
)


def draw_rounds(run: Run) -> Content:
    """Return all that the report shows. Rank 0 only."""
    stored = read_metrics(run)
    # An outdated result is still shown, but without the data unless they are those that it was fitted to.
    outdated = stored if stored and is_outdated(stored, method_of(run)) else None
    if (metrics := outdated or current_metrics(run)) is None:
        raise BadInput(f"{run.folder} has no posterior for this config; run `reion rounds` first")
    terms = terms_of(run.config, run.builder) if matches_inputs(metrics, method_of(run)) else {}
    with open_hdf5(run.results / POSTERIOR) as file:
        samples = file["samples"][0]
        derived = {name: draws[0] for name, draws in file.get(DERIVED_GROUP, {}).items()}
        predicted = {name: file["predicted"][name][:] for name in terms}
        partial = {name: file["up_to"][name][:] for name in list(terms)[:-1]}

    content = Content(run.config.shareable(), run.prior, metrics, template="rounds.html")
    content.tables = [posterior_table(metrics), rounds_table(metrics)]
    if outdated:
        content.notes = [OUTDATED_NOTE]
    if not run.config.likelihoods:
        content.notes = [run.config.simulator.caveat, describe(metrics["verdict"], metrics["checked_on"])]
    content.add("posterior", "contours", "The 68% and 95% contours.", contours({"posterior": samples}, None, run.prior))
    content.figures["derived"] = run.builder.derived_figures(derived)
    _add_data_figures(content, terms, predicted)
    if partial:
        _add_each_data_set(content, run, list(terms.values()), [*partial.values(), samples])
    return content


def add_prior_likelihood_figures(content: Content, narrowed_prior: NarrowedPrior) -> None:
    """Add the data of [prior_likelihoods], over the predictions of the posterior that they give alone."""
    posterior = narrowed_prior.posterior
    unit = posterior.prior.to_unit(narrowed_prior.draw(DRAWS_FOR_FIGURES, (0, "figures")))
    _add_data_figures(content, posterior.terms, {name: posterior.predict(name, unit) for name in posterior.terms})


def _add_data_figures(content: Content, terms: Mapping[str, Term], predicted: Rows) -> None:
    for name, term in terms.items():
        caption = f"The data on {term.title}, over the posterior's predictions. Bands hold 68% and 95%."
        if term.excluded_row_count:
            caption += f" Open points are the {term.excluded_row_count} row(s) that the cut leaves out of the fit."
        content.add("data", name, caption, term.figure(predicted[name]))


def _add_each_data_set(content: Content, run: Run, terms: list[Term], draws: list[np.ndarray]) -> None:
    steps: dict[str, Any] = {f"{'+ ' if n else ''}{term.title}": own for n, (term, own) in enumerate(zip(terms, draws))}
    rows = [
        [name, *(interval(*np.quantile(own[:, index], LEVELS)) for own in steps.values())]
        for index, name in enumerate(run.prior.names)
    ]
    note = (
        "Each column has one more data set. The simulations were placed for all the data together, so the earlier "
        "columns are less exact; run those data alone to quote them."
    )
    content.tables.insert(1, TextTable(["parameter", *steps], rows, "What each data set adds", note))
    caption = "The contours as the data sets are added, one after another."
    content.add("posterior", "data-sets", caption, contours(steps, None, run.prior))
