"""The stages as Python calls. Each takes a config, a dict, a file or a preset, and runs alone or on every rank."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hpc.devices import explaining_memory_errors, require_memory, threads
from hpc.errors import BadInput
from hpc.files import locked, require_reachable
from hpc.progress import publishing
from hpc.ranks import all_or_nothing, world
from hpc.signals import stop_if_requested, stop_on_signal
from reion.config import ConfigSource, load_config
from reion.inference.design import SETS, TEST_SETS
from reion.io.layout import PROGRESS
from reion.pipeline.calibrate import Metrics, current_metrics
from reion.pipeline.compare import varied_runs
from reion.pipeline.compress import new_compression
from reion.pipeline.folder import Run
from reion.pipeline.repair import edition_of, repair
from reion.pipeline.rounds import loop
from reion.pipeline.simulate import check_sets
from reion.reporting.goodness_of_fit import FitResults

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MIN_REALISATIONS = 10


def checked_run(config: ConfigSource, out: str | Path, overrides: Iterable[str]) -> Run:
    """The run of a config that has passed every check that needs no folder."""
    folder = Path(out).absolute()
    require_reachable(folder)
    run = Run(load_config(config, overrides, world().on_root(lambda: edition_of(folder))), folder)
    new_compression(run)  # refuses a shape that the compressor cannot take
    if run.config.rounds:
        world().on_root(lambda: loop.require_inputs(run))
    for other in varied_runs(run).values():
        new_compression(other)
        require_enough_simulations(other, ["compressor"])
    return run


@contextmanager
def _opened(
    config: ConfigSource, out: str | Path, overrides: Iterable[str], replace: bool = False, needs_all_sets: bool = True
) -> Iterator[Run]:
    """The run, locked, once its config has been found to suit what the folder holds."""
    with all_or_nothing(), explaining_memory_errors(), stop_on_signal(), threads(1):
        run = checked_run(config, out, overrides)
        run.may_replace_sets = replace
        if needs_all_sets:
            require_enough_simulations(run)
            world().on_root(lambda: _require_memory_for_summaries(run))
        with locked(run.folder), publishing(run.folder / PROGRESS):
            world().on_root(lambda: repair(run, replace))
            world().on_root(lambda: check_sets(run, run.sets(with_x=True), replace))
            world().on_root(run.adopt_config)
            yield run


def require_enough_simulations(run: Run, names: Iterable[str] = SETS) -> None:
    """Refuse sets too small to train or to test on. Those that nothing trains on may be empty."""
    if run.config.likelihoods:
        return
    needed = [*run.training_sets, "compressor"] if run.config.compressor.trains else run.training_sets
    for name in names:
        size, minimum = run.size(name), MIN_REALISATIONS * getattr(run.config.design.share, name, 1)
        if size < minimum and (name in needed or (size and name in ("calibration", *TEST_SETS))):
            raise BadInput(
                f"sets.{name} = {size} is too few; allowed: {minimum} or more, which is {MIN_REALISATIONS} realisations"
            )


def _require_memory_for_summaries(run: Run) -> None:
    """Without a trained compressor, summaries are as long as the simulations, up to a limit, and are held twice."""
    if not run.config.compressor.trains:
        name = max(SETS, key=run.size)
        require_memory(
            2 * run.size(name) * new_compression(run).columns["summaries"].nbytes, f"sets.{name} = {run.size(name):,}"
        )


def _do(run: Run, commands: Collection[str]) -> None:
    """Do the stages that belong to these commands."""
    if not any(stage.command in commands for stage in run.stages):
        others = ", ".join(dict.fromkeys(stage.command for stage in run.stages))
        raise BadInput(f"this config has no stage `{min(commands)}`; its stages are: {others}")
    for stage in run.stages:
        if stage.command in commands:
            stop_if_requested()
            stage.call(stage.work, run)


def _metrics(run: Run, of_rounds: bool = False) -> Metrics:
    metrics: Any = world().on_root(lambda: loop.current_metrics(run) if of_rounds else current_metrics(run))
    return metrics


def run_stages(
    config: ConfigSource,
    out: str | Path,
    overrides: Iterable[str] = (),
    replace: bool = False,
    skip: Iterable[str] = (),
) -> Metrics:
    """As `run`, without the commands in `skip`."""
    with _opened(config, out, overrides, replace) as opened:
        _do(opened, {stage.command for stage in opened.stages} - set(skip))
        return _metrics(opened, of_rounds=bool(opened.config.rounds))


def run(config: ConfigSource, out: str | Path, overrides: Iterable[str] = (), replace: bool = False) -> Metrics:
    """Do every stage that is still to do: simulate, train, fit, calibrate, any rounds, and report.

    Args:
        config: a config, a dict of its tables, a TOML file or a preset.
        out: the run's folder. Finished work in it is kept, so the same call resumes a run that has stopped.
        overrides: changes of the form "sets.test=200".
        replace: discard sets that were simulated with other settings, where they would otherwise be refused.

    Returns:
        What it writes to metrics.json. Look at its "verdict". With rounds, it is what `rounds` returns.

    Example::

        metrics = reion.run("demo", "runs/demo", ["compressor.kind=power"])
    """
    return run_stages(config, out, overrides, replace)


def simulate(config: ConfigSource, out: str | Path, overrides: Iterable[str] = (), replace: bool = False) -> FitResults:
    """Make the simulations that are missing. The arguments are those of `run`.

    Returns:
        The goodness of fit of each of the config's `prior_likelihoods`.

    Example::

        reion.simulate("demo", "runs/demo", ["sets.test=400"])
    """
    with _opened(config, out, overrides, replace, needs_all_sets=False) as run:
        _do(run, ["simulate"])
        return world().on_root(lambda: run.narrowed_prior.fit_results if run.narrowed_prior else [])


def train(config: ConfigSource, out: str | Path, overrides: Iterable[str] = ()) -> None:
    """Train the compressor on its set. The arguments are those of `run`.

    Example::

        reion.train("demo", "runs/demo")
    """
    with _opened(config, out, overrides, needs_all_sets=False) as run:
        require_enough_simulations(run, ["compressor"])
        _do(run, ["train"])


def fit(config: ConfigSource, out: str | Path, overrides: Iterable[str] = ()) -> None:
    """Fit the estimators, and write a model that is not yet corrected or tested. The arguments are those of `run`.

    Example::

        reion.fit("demo", "runs/demo", ["estimator.kind=npe"])
    """
    with _opened(config, out, overrides) as run:
        _do(run, ["fit"])


def calibrate(config: ConfigSource, out: str | Path, overrides: Iterable[str] = ()) -> Metrics:
    """Correct, choose and test the estimators, and compare any variations. The arguments are those of `run`.

    Returns:
        What it writes to metrics.json.

    Example::

        print(reion.calibrate("demo", "runs/demo")["verdict"])
    """
    with _opened(config, out, overrides) as run:
        _do(run, ["calibrate"])
        return _metrics(run)


def rounds(config: ConfigSource, out: str | Path, overrides: Iterable[str] = ()) -> Metrics:
    """Simulate in rounds until the posterior stops moving, and write posterior.h5. The arguments are those of `run`.

    Returns:
        The posterior's "quantiles", the metrics of its "rounds", and any "problems" with its convergence.

    Example::

        print(reion.rounds("galaxies", "runs/galaxies")["quantiles"]["tau"])
    """
    with _opened(config, out, overrides) as run:
        _do(run, ["rounds"])
        return _metrics(run, of_rounds=True)


def report(config: ConfigSource, out: str | Path, overrides: Iterable[str] = (), pdf: bool = False) -> None:
    """Write report.html anew. With `pdf`, each figure is also saved under figures/. The others are as for `run`.

    Example::

        reion.report("demo", "runs/demo", pdf=True)
    """
    from reion.pipeline.report import write_report

    with _opened(config, out, overrides) as run:
        write_report(run, pdf)


def figures(config: ConfigSource, out: str | Path, overrides: Iterable[str] = ()) -> dict[str, Figure]:
    """The report's figures of a calibrated run, by name, as matplotlib figures. The arguments are those of `run`.

    Example::

        reion.figures("demo", "runs/demo")["recovery"].savefig("recovery.pdf")
    """
    from reion.pipeline.report import gather

    with _opened(config, out, overrides) as run:
        content = gather(run)
        return content.named_figures() if content else {}
