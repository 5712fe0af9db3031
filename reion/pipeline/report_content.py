"""Drawing the figures and tables of a run's report from its stored results. This is for rank 0."""

import collections
import functools
from typing import Any

import numpy as np
import torch

from hpc.store import Rows
from hpc.weights import load_weights
from reion.inference.calibration.correction import Correction
from reion.io.layout import MODEL
from reion.pipeline.compare import forecast_of
from reion.pipeline.compress import load_compression, noise_keys
from reion.pipeline.folder import Run
from reion.pipeline.posteriors import HeldOut
from reion.pipeline.rounds.report import add_prior_likelihood_figures
from reion.reporting import calibration_figures, figures
from reion.reporting.page import Content
from reion.reporting.tables import campaign_table, derived_table
from reion.simulators import comparisons
from reion.verdict import describe

EXAMPLES = 3
EXAMPLES_IN_CAMPAIGN = 6
REALISATIONS = 5

CAPTIONS = {
    "simulations": "The first simulations of a set.",
    "losses": "Loss by epoch, with one colour for each network of an ensemble.",
    "recovery": "Posterior medians and 68% intervals against the truth.",
    "fractional-errors": "68% and 95% contours of the fractional errors, without the outermost 2% on each side.",
    "contours": "68% and 95% contours for the first test observations. The truth is dashed.",
    "coverage": "Coverage against credibility. Grey is ±2σ of chance; the TARP band holds 68% of bootstrap samples.",
    "ranks": "SBC rank histograms. Grey holds 99% of the bins of an exact posterior.",
    "regions": "Coverage in each third of each parameter's prior.",
    "sharpness": "Sharpness: the information gained on each observation, and the widths of the intervals.",
    "forecast": "The forecast errors, against the integration time and the redshift.",
    "mock-data": "The first realisation of each mock.",
    "mock-contours": "68% and 95% contours for the first realisation. The truth is dashed.",
    "mock-realisations": "The same for several realisations.",
    "mock-estimators": "The first realisation under each estimator.",
    "estimators-test": "SBC ranks and TARP of each raw posterior on the test set, which is drawn from the prior.",
    "estimators-nodes": "The same at the grid's nodes. They are not draws from the prior, so they decide no verdict.",
}


def draw_content(run: Run, metrics: dict[str, Any], sets: dict[str, Rows]) -> Content:
    """Draw all that the report shows. `sets` has the summarised test and mocks sets, where the run has them."""
    content = Content(run.config.shareable(), run.prior, metrics)
    content.compressor = run.config.compressor.description
    content.notes = [describe(metrics["verdict"], metrics["checked_on"])]
    _Gatherer(run, content, sets).add_all()
    if run.narrowed_prior:
        add_prior_likelihood_figures(content, run.narrowed_prior)
    return content


class _Gatherer:
    """Adds a run's figures and tables to the content, section by section."""

    def __init__(self, run: Run, content: Content, sets: dict[str, Rows]) -> None:
        self.run, self.content, self.sets, self.metrics = run, content, sets, content.metrics
        self.chosen: int = self.metrics["recommended"]
        self.entries = self.metrics["estimators"]

    def add(self, section: str, name: str, *drawn: Any) -> None:
        self.content.add(section, name, CAPTIONS[name], *drawn)

    def add_all(self) -> None:
        run, metrics = self.run, self.metrics
        self.add("training", "losses", figures.loss_curves(metrics.get("compressor"), self.entries[self.chosen]))
        self._simulations()
        if "mocks" in self.sets:
            self._mocks()
        if "test" in self.sets:
            self._test_set()
            self._tables()
        if len(run.variants) > 1 or run.size("nodes"):
            for name in filter(run.size, ("test", "nodes")):
                raw = {entry["label"]: entry[name]["raw"] for entry in self.entries}
                self.add("estimators", f"estimators-{name}", calibration_figures.ranks_and_tarp(raw))
        if "campaign" in metrics:
            self.content.campaign = campaign_table(metrics["campaign"], run.prior.names)
            if forecast := forecast_of(run, metrics["campaign"]):
                self.content.forecast = forecast.table
                self.add("forecast", "forecast", forecast.draw())

    def _picture(self, simulations: Rows) -> Any:
        return self.run.config.simulator.picture(simulations, self.run.builder.axes, self.run.builder.prior)

    def _simulations(self) -> None:
        run = self.run
        for name in filter(run.size, ("test", "compressor", "estimator")):
            store, rows = run.finished_set(name)
            if "x" not in store.columns:
                continue
            examples = store.read(rows[:EXAMPLES])
            self.add("simulations", "simulations", self._picture(examples))
            if run.config.compressor.trains:
                compression = load_compression(run)
                seen = compression.observed(torch.from_numpy(examples["x"]), noise_keys(run, name, rows[:EXAMPLES]))
                for group in run.builder.compressor_figures(compression.network, seen, run.prior):
                    self.content.add("training", group.name, group.caption, *group.figures)
            break
        for group in run.builder.simulation_figures():
            self.content.add("simulations", group.name, group.caption, *group.figures)

    def _samples(self, index: int, name: str, rows: np.ndarray) -> np.ndarray:
        correction = Correction(**self.entries[index]["correction"])
        return HeldOut(self.run, self.run.variants[index], name, self.sets[name]).samples(correction, rows)

    def _test_set(self) -> None:
        run, entry, test, prior = self.run, self.entries[self.chosen], self.sets["test"], self.run.prior
        scores = HeldOut(run, run.variants[self.chosen], "test", test).scores(Correction(**entry["correction"]))
        compressed = test if "compressor" in self.metrics else None
        self.add("recovery", "recovery", figures.recovery(scores, compressed, prior))
        self.add("recovery", "fractional-errors", figures.fractional_error_contours(scores, compressed, prior))
        self.add("recovery", "contours", *self._contours())
        self.add("calibration", "coverage", calibration_figures.coverage_curves(entry["test"]))
        self.add("calibration", "ranks", calibration_figures.rank_histograms(entry["test"]))
        self.add("calibration", "regions", calibration_figures.coverage_by_region(entry["test"], prior))
        self.add("calibration", "sharpness", calibration_figures.sharpness(scores, prior))

    def _contours(self) -> list[Any]:
        """The first test simulations under one estimator of each kind: the recommended one, or else the first."""
        kinds = [variant.estimator.kind for variant in self.run.variants]
        shown = {kind: kinds.index(kind) for kind in kinds} | {kinds[self.chosen]: self.chosen}
        rows = np.arange(EXAMPLES if len(shown) == 1 else EXAMPLES_IN_CAMPAIGN)
        draws = {self.entries[index]["label"]: self._samples(index, "test", rows) for index in shown.values()}
        truths, prior = self.sets["test"]["theta"], self.run.prior
        return [figures.contours({label: own[row] for label, own in draws.items()}, truths[row], prior) for row in rows]

    def _tables(self) -> None:
        quantities = self.run.config.simulator.load_quantities(load_weights(self.run.results / MODEL)[0])
        if quantities and self.metrics.get(quantities.name):
            self.content.tables.append(quantities.report(self.metrics[quantities.name]))
        if "derived" in self.metrics:
            self.content.tables.append(derived_table(self.metrics["derived"]))

    def _mocks(self) -> None:
        """Figures 11, 12 and 17 to 19 of Zhao et al. (2022)."""
        run, labels, places = self.run, [entry["label"] for entry in self.entries], self.run.mock_places()
        store, good = run.finished_set("mocks")
        firsts = good[[rows[0] for rows in places.values()][:EXAMPLES_IN_CAMPAIGN]]
        self.add("mocks", "mock-data", self._picture(store.read(firsts)))
        others = {key: method for key, method in comparisons().items() if self.metrics.get(key)}
        self.content.other_methods = {method: self.metrics[key] for key, method in others.items()}
        drawn, of_others = collections.defaultdict(list), []
        for name, rows in places.items():
            truth = self.sets["mocks"]["theta"][rows[0]]
            draw = functools.partial(figures.contours, truth=truth, prior=run.prior, title=name)
            own, compared = self._samples(self.chosen, "mocks", rows[:REALISATIONS]), {}
            for key, method in others.items():
                comparison = run.builder.comparison(run, key, name)
                compared[method] = run.inferred(comparison.samples)
                of_others += comparison.figures
                self.content.mock_notes.append((comparison.note, comparison.problems))
            drawn["mock-contours"].append(draw(compared | {labels[self.chosen]: own[0]}))
            if len(own) > 1:
                drawn["mock-realisations"].append(draw({str(n): one for n, one in enumerate(own, 1)}, filled=False))
            if len(labels) > 1:
                shown = enumerate(labels[:EXAMPLES_IN_CAMPAIGN])
                each = {label: self._samples(index, "mocks", rows[:1])[0] for index, label in shown}
                drawn["mock-estimators"].append(draw(each, filled=False))
        for name, group in drawn.items():
            self.add("mocks", name, *group)
        self.content.figures["mocks"] += of_others
