"""The calibrate stage. Corrections and the choice of estimator come from the calibration set and, if that is small,
from cross-validation. Only then is the test set measured, which can only withdraw a correction that fails on it."""

import collections
from typing import Any

import numpy as np

from hpc.files import DamagedFile, read_json, write_json
from hpc.progress import say
from hpc.ranks import world
from hpc.settings import fingerprint
from hpc.store import Rows
from hpc.weights import load_weights
from reion.config.parts import is_plugin
from reion.inference.calibration.checks import covers_too_little, diagnose, is_safe, preference
from reion.inference.calibration.correction import Correction
from reion.inference.calibration.mocks import describe_mock
from reion.inference.calibration.recovery import recovery
from reion.inference.design import SETS, TEST_SETS
from reion.io.layout import METRICS, MODEL, REPORT
from reion.pipeline.compress import summarised_set
from reion.pipeline.correct import best_correction, diagnose_pooled, widen_until_covering
from reion.pipeline.cross_validation import cross_validate
from reion.pipeline.fit import assemble_model, uneven_parameters
from reion.pipeline.folder import Run, Variant
from reion.pipeline.posteriors import HeldOut, cross_checks
from reion.pipeline.quantities import check_quantities
from reion.reporting.text import flat_settings
from reion.simulators import comparisons
from reion.verdict import delivered, qualify_metrics, summarise_verdict, verdicts_of

CORRECTION_SETS = ("calibration", "cross_validation")

Metrics = dict[str, Any]


def inputs_of(run: Run) -> str:
    """Return the fingerprint that a current metrics.json carries."""
    members = [path.name for variant in run.variants for path in run.member_paths(variant)]
    if is_plugin(run.config.posterior):
        members.append(fingerprint(run.config.posterior))  # with its code
    return fingerprint(run.config, members, [run.digest(name) for name in SETS if run.size(name)])


def current_metrics(run: Run) -> Metrics | None:
    """Read the run's metrics, or return None if there are none for its present config and simulations."""
    path = run.results / METRICS
    try:
        metrics = read_json(path)
    except FileNotFoundError, DamagedFile:
        return None
    return qualify_metrics(metrics) if metrics.get("inputs") == inputs_of(run) else None


def is_calibrated(run: Run) -> bool:
    return current_metrics(run) is not None


def calibrate_estimators(run: Run) -> Metrics:
    """Correct, choose and test the estimators unless that is done, and return the metrics. Collective."""
    if metrics := world().on_root(lambda: current_metrics(run)):
        return metrics
    sets = {name: summarised_set(run, name) for name in SETS[1:] if run.size(name) or name in run.training_sets}
    entries = [_describe(run, variant, label) for variant, label in zip(run.variants, _labels(run.variants))]
    notes = [run.config.simulator.caveat] if run.config.simulator.caveat else []
    notes += run.observing.assumptions()
    uneven = {
        name
        for held in ("calibration", "test")
        if held in sets
        for name in uneven_parameters(run, sets[held], grid_is_even=False)
    }
    if uneven:
        notes.append(
            f"The held-out simulations are not draws from the prior in {', '.join(sorted(uneven))}. "
            "Even exact posteriors need not cover on such simulations, so the verdicts are a guide only, "
            "and no correction is fitted."
        )

    chosen = 0
    if "calibration" in sets:
        may_correct = run.config.calibration.correct and not uneven
        for variant, entry in zip(run.variants, entries):
            held_out = HeldOut(run, variant, "calibration", sets["calibration"])
            correction, entry["calibration"] = best_correction(held_out, entry["label"], may_correct)
            entry["correction"] = correction._asdict()
        chosen = max(range(len(entries)), key=lambda index: preference(delivered(entries[index]["calibration"])))
    if not uneven:
        notes += _correct_by_cross_validation(run, run.variants[chosen], sets, entries[chosen])
    for name in filter(sets.__contains__, TEST_SETS):
        for variant, entry in zip(run.variants, entries):
            entry[name] = _test(HeldOut(run, variant, name, sets[name]), entry)
            if name == "test" and _is_less_safe(entry):
                notes.append(_withdraw_correction(entry))
    for variant, entry in zip(run.variants, entries) if "mocks" in sets else ():
        entry["mocks"] = _at_mocks(HeldOut(run, variant, "mocks", sets["mocks"]), entry)
    others = dict.fromkeys(comparisons()) | (run.builder.compare_at_mocks(run) if "mocks" in sets else {})
    if "test" in sets:
        for index, result in cross_checks(run, sets["test"]):
            entries[index]["cross_checks"].append(result)
    return world().on_root(lambda: _publish(run, sets, entries, chosen, {"notes": notes} | others))


def _correct_by_cross_validation(run: Run, variant: Variant, sets: dict[str, Rows], entry: Metrics) -> list[str]:
    """If the sets are small, widen the correction in `entry` until it covers. Return the notes for the report."""
    folds = cross_validate(run, variant, sets)
    if not folds:
        return []
    calibration = [HeldOut(run, variant, "calibration", sets["calibration"])] if "calibration" in sets else []
    correction, results = widen_until_covering(folds + calibration, Correction(**entry["correction"]), entry["label"])
    entry["correction"], entry["cross_validation"] = correction._asdict(), results
    if calibration and correction.changes:
        entry["calibration"]["corrected"] = diagnose_pooled(calibration, correction)
    outcome = "were widened until they covered" if correction.changes else "covered"
    return [
        f"The sets are small, so {entry['label']} was cross-validated: its posteriors {outcome} on "
        f"{results['raw']['rows']} simulations of the training and calibration sets, each under a fit that omitted it."
    ]


def _test(held_out: HeldOut, entry: Metrics) -> Metrics:
    prior, correction = held_out.run.prior, Correction(**entry["correction"])
    forms = {"raw": Correction()} | ({"corrected": correction} if correction.changes else {})
    for power in dict.fromkeys(form.power for form in forms.values()):
        held_out.sample(power, entry["label"] if power == 1 else f"{entry['label']}, tempered")

    def measure(form: Correction) -> Metrics:
        scores = held_out.scores(form)
        medians, truth = prior.from_unit(scores.median), prior.from_unit(scores.truth)
        return diagnose(scores, prior) | recovery(medians, truth, prior.names, prior)

    return world().on_root(lambda: {name: measure(form) for name, form in forms.items()})


def _is_less_safe(entry: Metrics) -> bool:
    """Whether the correction of a posterior that covered on every set has failed on the test set."""
    if "corrected" not in entry["test"] or is_safe(entry["test"]["corrected"]):
        return False
    raw_diagnoses = [entry[name]["raw"] for name in CORRECTION_SETS if name in entry]
    return is_safe(entry["test"]["raw"]) and not any(map(covers_too_little, raw_diagnoses))


def _withdraw_correction(entry: Metrics) -> str:
    """Go back to the raw posterior, and return a note that says so."""
    verdict = entry["test"].pop("corrected")["verdict"]
    for name in entry.keys() & CORRECTION_SETS:
        del entry[name]["corrected"]
    entry["correction"] = Correction()._asdict()
    return f"A correction of {entry['label']} was {verdict} on the test set, so the raw posterior is delivered."


def _at_mocks(held_out: HeldOut, entry: Metrics) -> Metrics:
    run, correction = held_out.run, Correction(**entry["correction"])
    truths = {name: run.inferred(np.array(point)).tolist() for name, point in run.config.design.mocks.items()}
    held_out.sample(correction.power, entry["label"])
    return world().on_root(
        lambda: {
            name: describe_mock(held_out.samples(correction, rows), truths[name], run.prior.names)
            for name, rows in run.mock_places().items()
        }
    )


def _labels(variants: list[Variant]) -> list[str]:
    """Name each variant by its label or kind, and by the settings in which those of that name differ."""

    tables = [
        flat_settings(estimator.model_dump() | {"label": estimator.label or estimator.kind, "seed": seed})
        for estimator, seed in variants
    ]
    seen = collections.defaultdict(set)
    for table in tables:
        for key, text in table.items():
            seen[table["label"], key].add(text)
    return [
        " ".join([table["label"], *(f"{k}={text}" for k, text in table.items() if len(seen[table["label"], k]) > 1)])
        for table in tables
    ]


def _losses(history: Metrics) -> Metrics:
    return {"training": history["training"], "validation": history["validation"]}


def _describe(run: Run, variant: Variant, label: str) -> Metrics:
    paths = filter(lambda path: path.exists(), run.member_paths(variant))
    return {
        "label": label,
        "estimator": variant.estimator.model_dump(mode="json"),
        "seed": variant.seed,
        "losses": [_losses(load_weights(path)[1]["history"]) for path in paths],
        "correction": Correction()._asdict(),
        "cross_checks": [],
    }


def _publish(run: Run, sets: dict[str, Rows], entries: list[Metrics], chosen: int, others: Metrics) -> Metrics:
    """Write the model, then the metrics, whose presence says that this stage is done."""
    best = entries[chosen]
    model = assemble_model(run, run.variants[chosen], sets, Correction(**best["correction"]))
    sizes = {name: run.size(name) for name in SETS if run.size(name)}
    metrics: Metrics = {
        "inputs": inputs_of(run),
        "parameters": run.prior.names,
        "sets": {name: {"rows": size, "failed": size - len(run.finished_set(name)[1])} for name, size in sizes.items()},
        **others,
        "recommended": chosen,
        "test": delivered(best["test"]) if "test" in sets else None,
        "estimators": entries,
    }
    metrics |= check_quantities(run, sets, model, run.variants[chosen])
    model.verdicts = verdicts_of(metrics)
    metrics |= summarise_verdict(model.verdicts.delivered, model.verdicts.simulations)
    if "test" in sets:
        p_values = model.novelty.p_values(sets["test"]["statistics"])
        metrics["test_rows_flagged"] = float(model.novelty.flags(p_values).mean())
    if run.narrowed_prior:
        metrics["fit"] = model.fit_results
    if run.narrowed_prior and "test" in sets:
        gain = run.narrowed_prior.information_gain(sets["test"]["theta"], run.config.seed)
        metrics["prior_likelihoods"] = {"information_gain": gain, "added": metrics["test"]["information_gain"] - gain}
        metrics["notes"].append(
            f"Every posterior includes the {' and '.join(run.narrowed_prior.titles)}, which alone gain {gain:.1f} nats "
            f"on the test set. The simulated data add {metrics['prior_likelihoods']['added']:.1f} nats."
        )
    if run.config.compressor.trains:
        metrics["compressor"] = {
            "weights": sum(weights.numel() for weights in model.compression.network.parameters()),
            "losses": _losses(load_weights(run.compressor_path)[1]["history"]),
        }
        if "test" in sets:
            estimates = run.prior.from_flattened(sets["test"]["summaries"])
            metrics["compressor"] |= recovery(estimates, sets["test"]["theta"], run.prior.names, run.prior)
    if (run.results / METRICS).exists() or (run.results / REPORT).exists():
        run.put_results_aside("before-a-new-calibration")
    model.save(run.results / MODEL)
    write_json(run.results / METRICS, metrics)
    say(f"calibrate: wrote {run.results / METRICS} and {run.results / MODEL}")
    return metrics
