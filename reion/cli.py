"""The command line. Heavy libraries are imported by the command that needs them."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import reion
from hpc.errors import BadInput, JobError
from hpc.files import free_space
from hpc.ranks import leave_mpi_unstarted, prints_output, world
from reion import terminal
from reion.io.layout import CHAINS, chains_folder
from reion.presets import preset_path
from reion.presets import presets as known_presets
from reion.reporting.goodness_of_fit import describe_misfits
from reion.verdict import UNSAFE

FLAGGED = 3  # the exit status of a result that is flagged or has not converged, or of a model that miscovers

app = typer.Typer(
    help="Simulation-based inference of reionization. Any command runs alone or under mpirun or srun.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

ConfigArgument = Annotated[str, typer.Argument(metavar="CONFIG", help="A TOML file or a preset.")]
Out = Annotated[Path, typer.Option(metavar="RUN", help="The run's folder.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a setting; repeatable.")
]
Replace = Annotated[
    bool, typer.Option("--replace-simulations", help="Discard sets that were made with other settings.")
]


def _show_version(wanted: bool) -> None:
    if wanted:
        if prints_output():
            print(f"reion {reion.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Options that come before any command."""


def _finish(metrics: dict[str, Any]) -> None:
    if "rounds" in metrics:
        show, has_problems = terminal.show_rounds, metrics["problems"] or metrics["flagged"]
    else:
        show, has_problems = terminal.show_metrics, metrics["test"] and metrics["test"]["unconverged"]
    if prints_output():
        show(metrics)
    if metrics["verdict"] in UNSAFE or has_problems or describe_misfits(metrics.get("fit", [])):
        raise typer.Exit(FLAGGED)


def _name_and_meaning(option: str) -> tuple[str, str]:
    name, _, meaning = (part.strip() for part in option.rpartition("="))
    if not name or not meaning:
        raise BadInput(f"--map {option!r} must have the form NAME=MEANING, such as zs=redshifts")
    return name, meaning


@app.command()
def run(config: ConfigArgument, out: Out, overrides: Overrides = None, replace: Replace = False) -> None:
    """Do every stage that is still to do."""
    _finish(reion.run(config, out, overrides or (), replace))


@app.command()
def simulate(config: ConfigArgument, out: Out, overrides: Overrides = None, replace: Replace = False) -> None:
    """Make the simulations that are missing."""
    fit_results = reion.simulate(config, out, overrides or (), replace)
    if prints_output():
        terminal.show_fit(fit_results)
    if describe_misfits(fit_results):
        raise typer.Exit(FLAGGED)


@app.command()
def train(config: ConfigArgument, out: Out, overrides: Overrides = None) -> None:
    """Train the compressor."""
    reion.train(config, out, overrides or ())


@app.command()
def fit(config: ConfigArgument, out: Out, overrides: Overrides = None) -> None:
    """Fit the estimators to the summaries."""
    reion.fit(config, out, overrides or ())


@app.command()
def calibrate(config: ConfigArgument, out: Out, overrides: Overrides = None) -> None:
    """Correct, choose and test the estimators."""
    _finish(reion.calibrate(config, out, overrides or ()))


@app.command()
def rounds(config: ConfigArgument, out: Out, overrides: Overrides = None) -> None:
    """Simulate where the posterior is, until it stops moving."""
    _finish(reion.rounds(config, out, overrides or ()))


@app.command()
def report(
    config: ConfigArgument,
    out: Out,
    overrides: Overrides = None,
    pdf: Annotated[bool, typer.Option("--pdf", help="Also save each figure under RUN/figures/.")] = False,
) -> None:
    """Write report.html."""
    reion.report(config, out, overrides or (), pdf)


@app.command()
def infer(
    model: Annotated[
        Path, typer.Argument(metavar="RUN_OR_MODEL", help="A run's folder, a model file, or a shipped model.")
    ],
    observations: Annotated[
        list[Path], typer.Argument(metavar="OBSERVATION...", help="Files, each with one x or a stack.")
    ],
    out: Annotated[Path, typer.Option(metavar="FILE.h5", help="Where the draws go.")],
    draws: Annotated[int | None, typer.Option(help="Draws for each observation.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Leave out the calibration's correction.")] = False,
    redshift: Annotated[list[float] | None, typer.Option(help="Of each quasar spectrum, in order.")] = None,
    resolution: Annotated[float | None, typer.Option(help="The spectra's resolving power R.")] = None,
    normalised: Annotated[
        bool, typer.Option("--normalised", help="The spectra are divided by their continuum.")
    ] = False,
    add_noise: Annotated[
        bool, typer.Option("--add-noise", help="Observe clean simulations with the model's telescope.")
    ] = False,
    chains: Annotated[int, typer.Option(min=0, help="Observations that get chains and a contour plot.")] = CHAINS,
    mapped: Annotated[
        list[str] | None,
        typer.Option("--map", metavar="NAME=MEANING", help="What a name or a unit in the files stands for."),
    ] = None,
    drop: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="An array, a column or a unit to leave out.")
    ] = None,
    likelihood: Annotated[
        str | None, typer.Option(metavar="FILE.py:NAME", help="A log likelihood that multiplies each posterior.")
    ] = None,
    joint: Annotated[
        bool, typer.Option("--joint", help="The observations are independent ones of the same universe.")
    ] = False,
    plugins: Annotated[
        list[str] | None, typer.Option("--plugin", metavar="FILE.py", help="A file or a module that the model needs.")
    ] = None,
) -> None:
    """Draw from the posterior of each observation."""
    meanings = dict(map(_name_and_meaning, mapped or ()))
    summary = reion.infer(
        model,
        observations,
        out,
        draws=draws,
        raw=raw,
        redshifts=redshift or (),
        resolution=resolution,
        normalised=normalised,
        add_noise=add_noise,
        chains=chains,
        map=meanings,
        drop=drop or (),
        likelihood=likelihood,
        joint=joint,
        plugins=plugins or (),
    )
    if prints_output():
        print(summary)
        if chains and (summary.converged & ~summary.flagged).any():
            print(f"wrote {out}, and chains and contour plots in {chains_folder(out)}")
    if summary.verdict in UNSAFE or summary.flagged.any() or not summary.converged.all():
        raise typer.Exit(FLAGGED)


@app.command()
def plan(
    config: ConfigArgument,
    overrides: Overrides = None,
    ranks: Annotated[int, typer.Option(min=1, help="Cores, or GPUs, that will share the work.")] = 1,
    out: Annotated[Path, typer.Option(metavar="RUN", help="Where the run will be, for its free space.")] = Path(),
) -> None:
    """Predict disk, memory and time from a short measurement."""
    costs = reion.plan(config, overrides or ())
    if prints_output():
        terminal.show_plan(costs, ranks, free_space(out))


@app.command()
def status(folder: Annotated[Path, typer.Argument(metavar="RUN", help="The run's folder.")]) -> None:
    """Show progress, failures and time left."""
    if prints_output():
        terminal.show_status(reion.status(folder))


@app.command()
def submit(
    config: ConfigArgument,
    out: Out,
    overrides: Overrides = None,
    site: Annotated[Path | None, typer.Option(metavar="FILE", help="Your copy of jobs/site.sh.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print the scripts.")] = False,
) -> None:
    """Queue the stages that are still to do as a chain of Slurm jobs."""
    reion.submit(config, out, overrides or (), site, dry_run)


@app.command()
def doctor() -> None:
    """Check MPI, parallel HDF5, Horovod, 21cmFAST, the GPU and Slurm."""
    if world().is_root:
        findings = list(reion.doctor())
        terminal.show_table(["part", "state", ""], findings)
        raise typer.Exit(any(finding.state == "broken" for finding in findings))


@app.command()
def presets(
    name: Annotated[str | None, typer.Argument(help="Print this one, to start a config from.")] = None,
) -> None:
    """List the ready configs."""
    if not prints_output():
        return
    if name is not None:
        print(preset_path(name).read_text(encoding="utf-8"), end="")
        return
    for preset, path in known_presets().items():
        print(f"{preset:18}{path.read_text(encoding='utf-8').splitlines()[0].removeprefix('# ')}")


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # a file's name need not be UTF-8
    leave_mpi_unstarted()
    try:
        app()
    except JobError as error:
        if prints_output():
            print(f"reion: {error}", file=sys.stderr, flush=True)
        sys.exit(error.exit_status)
