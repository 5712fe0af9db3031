"""A run's posterior.h5. It is laid out as the output of `infer`, with the rounds' metrics and the report's arrays."""

import json
from typing import Any

import h5py

from hpc.errors import BadInput
from hpc.hdf5 import open_hdf5
from hpc.progress import say
from reion.io.layout import POSTERIOR, ROUNDS_ATTRIBUTE, chains_folder
from reion.model.posteriors import as_columns
from reion.pipeline.folder import Run
from reion.pipeline.posterior_file import datasets_of, posterior_file, write_rows
from reion.pipeline.rounds.method import Result
from reion.reporting.goodness_of_fit import build_fit_attributes
from reion.verdict import summarise_verdict


def read_metrics(run: Run) -> dict[str, Any] | None:
    """Return the metrics in the run's posterior.h5, or None if there is none. Any other file there is refused."""
    path = run.results / POSTERIOR
    if not path.exists():
        return None
    try:
        with open_hdf5(path) as file:
            metrics = json.loads(file.attrs[ROUNDS_ATTRIBUTE])
    except OSError, KeyError:
        raise BadInput(f"{path} is not a whole result of rounds, and would be overwritten; move it away") from None
    return metrics | summarise_verdict(metrics["verdict"], metrics["checked_on"])


def write_posterior(run: Run, result: Result, metrics: dict[str, Any]) -> None:
    """Write the file and its chains, after putting any earlier result aside."""
    from reion.reporting.chains import write_chains

    posteriors, path = result.posteriors, run.results / POSTERIOR
    if path.exists():
        run.put_results_aside("other-data", keep_model=True)
    summary = posteriors.summary()
    scalars = {name: draws for name, draws in posteriors.derived.items() if draws.ndim == 2}
    quantiles = dict(zip(summary.parameters, summary.quantiles[0].T.tolist()))
    quantiles |= {name: summary.derived_quantiles[name][0].tolist() for name in scalars}
    metrics |= {"quantiles": quantiles} | summarise_verdict(summary.verdict, summary.checked_on)
    metrics["flagged"] = posteriors.reason[0]
    stem = chains_folder(path) / "observation-0"
    write_chains(stem, posteriors.samples[0], run.prior, as_columns(scalars, 0), result.log_posterior)
    source = run.config.rounds.observation if run.config.rounds else None
    attributes: dict[str, Any] = {
        "checked_on": summary.checked_on,
        "verdict": summary.verdict,
        ROUNDS_ATTRIBUTE: json.dumps(metrics),
    }
    attributes |= build_fit_attributes(metrics.get("fit", []))
    file: h5py.File
    with posterior_file(path, run.prior.names, [source or "likelihoods"], corrected=False, **attributes) as file:
        write_rows(file, datasets_of(posteriors, summary), 0)
        file.update(result.arrays | (run.builder.derived_axes if posteriors.derived else {}))
    say(f"rounds: wrote {path}")
