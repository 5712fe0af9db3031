"""The draws of `infer` for other programs: GetDist's text chains, ArviZ's netCDF, and contour plots."""

import itertools
import re
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from hpc.files import replacing
from hpc.store import Rows
from reion.inference.prior import Prior
from reion.reporting.figures import contours

if TYPE_CHECKING:
    import xarray
    from getdist import MCSamples

OWN_FILE = re.compile(r"observation-\d+\.(txt|paramnames|ranges|nc|png)")
DIMENSIONS = ("chain", "draw")  # ArviZ's
# GetDist reads "!" in a .paramnames file as a backslash and "#" as the start of a comment, and has no escape for them.
# The negative thin space is dropped, and the two symbols become the nearest ones that it can read.
LABEL_REPLACEMENTS = {r"\!": " ", "!": "\N{LATIN LETTER RETROFLEX CLICK}", r"\#": r"{\sharp}", "#": r"{\sharp}"}


def remove_chains(folder: Path) -> None:
    """Those of an earlier output would pass for the new one's."""
    for path in folder.glob("observation-*"):
        if OWN_FILE.fullmatch(path.name):
            path.unlink()


def chain_names(parameters: list[str]) -> list[str]:
    """Distinct names that both GetDist and netCDF take. A parameter whose own name will do keeps it.

    >>> chain_names(["m 1", "m_1", "draw"])
    ['m_1_2', 'm_1', 'draw_2']
    """
    # GetDist splits its lines at spaces and takes a star for a derived parameter; netCDF takes a slash for a group.
    cleaned = [re.sub(r"[\s*?#!/\x00-\x1f]|^\.?$", "_", name) for name in parameters]
    kept = {name for name, clean in zip(parameters, cleaned) if name == clean and name not in DIMENSIONS}
    names: list[str] = []
    for name, clean in zip(parameters, cleaned):
        numbered = (f"{clean}_{number}" if number > 1 else clean for number in itertools.count(1))
        names.append(name if name in kept else next(n for n in numbered if n not in {*kept, *names, *DIMENSIONS}))
    return names


def _labels(prior: Prior, own_names: list[str], names: list[str]) -> list[str]:
    """LaTeX for GetDist, which reads a line at a time."""
    return [
        " ".join(prior.labels.get(own, "").split()) or "\\mathrm{" + re.sub(r"([_$%&{}^\\])", r"\\_", name) + "}"
        for own, name in zip(own_names, names)
    ]


def as_dataset(samples: np.ndarray, prior: Prior, derived: Rows) -> xarray.Dataset:
    """One observation's draws (n, d) and derived values (n,), as one chain in ArviZ's layout."""
    import xarray

    own_names, columns = [*prior.names, *derived], [*samples.T, *derived.values()]
    draws = {
        name: (DIMENSIONS, values[None], {"long_name": own})
        for name, own, values in zip(chain_names(own_names), own_names, columns)
    }
    return xarray.Dataset(draws, {"chain": [0], "draw": np.arange(len(samples))})


def as_getdist(samples: np.ndarray, prior: Prior, derived: Rows) -> MCSamples:
    """The same draws for GetDist, with the prior's edges."""
    from getdist import MCSamples

    own_names = [*prior.names, *derived]
    names = chain_names(own_names)
    return MCSamples(
        samples=np.column_stack([samples, *derived.values()]),
        names=_starred(names, len(prior)),
        labels=_labels(prior, own_names, names),
        ranges=dict(zip(names, zip(prior.low, prior.high))),
        sampler="uncorrelated",
    )


def _starred(names: list[str], parameters: int) -> list[str]:
    """GetDist marks derived quantities with a star."""
    return [*names[:parameters], *(f"{name}*" for name in names[parameters:])]


def _escape_label(label: str) -> str:
    """Return `label` without the characters that GetDist would misread in a .paramnames file."""
    return re.sub(r"\\.|[!#]", lambda match: LABEL_REPLACEMENTS.get(match[0], match[0]), label)


def write_chains(stem: Path, samples: np.ndarray, prior: Prior, derived: Rows, log_posterior: np.ndarray) -> None:
    """Write one observation's draws (n, d) and derived values (n,) in each of the forms.

    `log_posterior` (n,) is the log density of each draw in the parameters' own units, up to a constant. GetDist takes
    its best fit and its joint confidence regions from it.
    """
    own_names = [*prior.names, *derived]
    names = chain_names(own_names)
    labels = map(_escape_label, _labels(prior, own_names, names))
    texts = {
        ".paramnames": map("\t".join, zip(_starred(names, len(prior)), labels)),
        ".ranges": [f"{name} {low} {high}" for name, low, high in zip(names, prior.low, prior.high)],
    }
    for suffix, lines in texts.items():
        with replacing(stem.with_suffix(suffix)) as scratch:
            scratch.write_text("\n".join(lines) + "\n", encoding="utf-8")
    with replacing(stem.with_suffix(".txt")) as scratch:
        weights = np.ones(len(samples))
        np.savetxt(scratch, np.column_stack([weights, -log_posterior, samples, *derived.values()]), "%.17g")
    with replacing(stem.with_suffix(".nc")) as scratch:
        as_dataset(samples, prior, derived).to_netcdf(scratch, group="posterior", engine="h5netcdf")
    with replacing(stem.with_suffix(".png")) as scratch:
        contours({"posterior": samples}, None, prior).savefig(scratch, format="png", dpi=130, bbox_inches="tight")
