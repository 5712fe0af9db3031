"""The results of inference, which print as a table and convert to the forms that other libraries take."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from hpc.store import Rows
from reion.inference.calibration.scores import QUANTILES
from reion.inference.prior import Prior
from reion.reporting.text import TextTable, interval
from reion.simulators import is_own_attribute
from reion.simulators.quantities import OwnQuantities
from reion.verdict import UNCHECKED, describe

if TYPE_CHECKING:
    import pandas
    import xarray
    from getdist import MCSamples
    from matplotlib.figure import Figure

MAX_OBSERVATIONS_SHOWN = 20
MAX_DERIVED_SHOWN = 6
MISFIT_PREFIX = "in prior_likelihoods"  # starts a reason that concerns the measurements, not the observation


@dataclass(frozen=True, kw_only=True, repr=False)
class _Results:
    """What is known of N posteriors, apart from their draws. The simulator's own arrays are attributes too."""

    converged: np.ndarray
    p_value: np.ndarray  # small where the observation does not look like the simulations
    flagged: np.ndarray
    reason: Sequence[str]  # why each observation was flagged; empty for one that was not
    verdict: str = UNCHECKED  # the model's
    checked_on: int = 0  # the number of simulations behind the verdict
    quantities: OwnQuantities | None = None
    own: Rows = field(default_factory=dict)  # what `quantities` has given

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("own", ()) and not is_own_attribute(name):
            raise AttributeError(f"these results have no {name!r}")
        return self.own.get(name)

    def __len__(self) -> int:
        return len(self.flagged)


@dataclass(frozen=True, kw_only=True, repr=False)
class Summary(_Results):
    """N posteriors without their draws. It prints as a table, and has the checks that `Posteriors` has.

    Attributes:
        parameters: the names of the d parameters.
        sources: the name of each observation.
        quantiles: (N, 5, d), at 2.5, 16, 50, 84 and 97.5%.
        derived_quantiles: (N, 5, ...) for each derived quantity.
    """

    parameters: list[str]
    sources: list[str]
    quantiles: np.ndarray
    derived_quantiles: Rows = field(default_factory=dict)

    def __repr__(self) -> str:
        """Medians and 68% intervals. Of many observations, those in trouble come first."""
        trouble = self.flagged | ~self.converged
        shown = sorted((~trouble).argsort(kind="stable")[:MAX_OBSERVATIONS_SHOWN])
        rows = [self._row(index) for index in shown]
        lines = [str(TextTable(["observation", *self._columns(0), "p-value", ""], rows))]
        trusted = {index: self.sources[index] for index in shown if not self.flagged[index]}
        if self.quantities and trusted:
            lines += ["", str(self.quantities.table(self.own, trusted))]
        if len(shown) < len(self) or trouble.any():
            lines.append(
                f"{len(self)} observation(s): {self.flagged.sum()} flagged (1% are by chance), "
                f"{(~self.converged).sum()} not converged"
            )
        return "\n".join([*lines, describe(self.verdict, self.checked_on)])

    def _columns(self, index: int) -> dict[str, str]:
        derived = list(as_columns(self.derived_quantiles, index).items())[:MAX_DERIVED_SHOWN]
        quantiles = dict(zip(self.parameters, self.quantiles[index].T)) | dict(derived)
        columns = {name: interval(*values[1:4]) for name, values in quantiles.items()}
        return columns | (self.quantities.columns(self.own, index) if self.quantities else {})

    def _row(self, index: int) -> list[str]:
        values, remark = list(self._columns(index).values()), "" if self.converged[index] else "NOT CONVERGED"
        if self.flagged[index]:
            reason = self.reason[index]
            heading = "FLAGGED" if reason.startswith(MISFIT_PREFIX) else "FLAGGED as unlike the simulations"
            values, remark = ["?"] * len(values), f"{heading}: {reason}"
        return [self.sources[index], *values, f"{self.p_value[index]:.2g}", remark]


@dataclass(frozen=True, kw_only=True, repr=False)
class Posteriors(_Results):
    """The posteriors of N observations, and whether to believe them.

    Attributes:
        samples: (N, draws, d), in the prior's units and in the order of `parameters`.
        derived: (N, draws, ...) for each derived quantity. Each draw belongs to the same draw of `samples`.
        converged, r_hat, effective_size: (N,), of the sampler.
        p_value, flagged, reason: (N,), of the check that an observation looks like the simulations.
        verdict: whether the model's error bars were right on its test set.

    Example::

        posteriors = model.infer(x)
        print(posteriors)
        posteriors.plot(truth=[0.3, 1.0]).savefig("contours.pdf")
    """

    prior: Prior
    samples: np.ndarray
    r_hat: np.ndarray
    effective_size: np.ndarray
    derived: Rows = field(default_factory=dict)

    @property
    def parameters(self) -> list[str]:
        return self.prior.names

    def summary(self) -> Summary:
        """The quantiles, without the draws."""

        def quantiles(draws: np.ndarray) -> np.ndarray:
            return np.quantile(draws, QUANTILES, axis=1).swapaxes(0, 1)

        shared: dict[str, Any] = {name: getattr(self, name) for name in _Results.__dataclass_fields__}
        shared["own"] = self.quantities.summarise(self.own) if self.quantities else {}
        return Summary(
            **shared,
            parameters=self.parameters,
            sources=[str(index) for index in range(len(self))],
            quantiles=quantiles(self.samples),
            derived_quantiles={name: quantiles(draws) for name, draws in self.derived.items()},
        )

    def __repr__(self) -> str:
        return repr(self.summary())

    def to_pandas(self) -> pandas.DataFrame:
        """All draws, indexed by observation and draw, with a column for each parameter and each derived value."""
        import pandas

        tables = (
            pandas.DataFrame(dict(zip(self.parameters, draws.T)) | as_columns(self.derived, index))
            for index, draws in enumerate(self.samples)
        )
        return pandas.concat(tables, keys=range(len(self)), names=["observation", "draw"])

    def to_arviz(self, observation: int = 0) -> xarray.DataTree:
        """The draws of the observation with this index, as the tree with a group `posterior` that ArviZ takes."""
        import xarray

        from reion.reporting.chains import as_dataset

        return xarray.DataTree.from_dict({"posterior": as_dataset(*self._draws(observation))})

    def to_getdist(self, observation: int = 0) -> MCSamples:
        """The draws of the observation with this index, with their labels and the prior's edges."""
        from reion.reporting.chains import as_getdist

        return as_getdist(*self._draws(observation))

    def plot(self, observation: int = 0, truth: Sequence[float] | None = None) -> Figure:
        """The 68% and 95% contours of the observation with this index. The parameters `truth` (d,) are dashed."""
        from reion.reporting.figures import contours

        return contours(
            {"posterior": self.samples[observation]}, None if truth is None else np.array(truth), self.prior
        )

    def _draws(self, observation: int) -> tuple[np.ndarray, Prior, Rows]:
        return self.samples[observation], self.prior, as_columns(self.derived, observation)


def as_columns(quantities: Rows, observation: int) -> Rows:
    """One observation's quantities (N, n, ...) as columns (n,). Those of an array are named like `history_3`."""
    return {
        "_".join([name, *map(str, place)]): column
        for name, values in quantities.items()
        for place, column in zip(np.ndindex(values.shape[2:]), values[observation].reshape(values.shape[1], -1).T)
    }
