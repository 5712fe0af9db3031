"""The report stage. Matplotlib is loaded only where a page is drawn, so asking whether one exists is quick."""

from typing import TYPE_CHECKING, Any

from hpc.errors import BadInput
from hpc.files import replacing
from hpc.progress import say
from hpc.ranks import world
from reion.io.layout import FIGURES, REPORT
from reion.pipeline.calibrate import current_metrics
from reion.pipeline.compress import summarised_set
from reion.pipeline.folder import PDF_CREATOR, Run
from reion.pipeline.repair import damaged_results

if TYPE_CHECKING:
    from reion.reporting.page import Content


def has_report(run: Run) -> bool:
    return (run.results / REPORT).exists() and not damaged_results(run.results)


def write_missing_report(run: Run) -> None:
    if not world().on_root((run.results / REPORT).exists):
        write_report(run)


def write_report(run: Run, pdf: bool = False) -> None:
    """Write the page and, with `pdf`, a file for each figure. Collective."""
    content = gather(run)

    def write() -> None:
        from reion.reporting.page import render

        assert content is not None
        with replacing(run.results / REPORT) as scratch:
            scratch.write_text(render(content), encoding="utf-8", errors="backslashreplace")
        if pdf:
            for name, figure in content.named_figures().items():
                with replacing(run.results / FIGURES / f"{name}.pdf") as scratch:
                    figure.savefig(scratch, format="pdf", bbox_inches="tight", metadata={"Creator": PDF_CREATOR})

    world().on_root(write)
    say(f"report: wrote {run.results / REPORT}" + (f" and {run.results / FIGURES}" if pdf else ""))


def gather(run: Run) -> Content | None:
    """Return all that the report shows on rank 0, and None on the other ranks. Collective."""
    if not run.config.rounds:
        metrics: Any = world().on_root(lambda: current_metrics(run))
        if metrics is None:
            raise BadInput(f"{run.folder} has no metrics for this config; run `reion calibrate` first")
        sets = {name: summarised_set(run, name) for name in ("test", "mocks") if run.size(name)}
    content = None

    def draw() -> None:
        from reion.pipeline.report_content import draw_content
        from reion.pipeline.rounds.report import draw_rounds

        nonlocal content  # a result would be sent to every rank
        content = draw_rounds(run) if run.config.rounds else draw_content(run, metrics, sets)

    world().on_root(draw)
    return content
