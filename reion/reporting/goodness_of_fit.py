"""The goodness of fit of explicit likelihoods, for the screen, the report and HDF5 files. It loads nothing heavy."""

import math
from typing import Any

from reion.reporting.text import TextTable

# One entry for each likelihood, as `assess_fit` returns them and as the metrics have them under "fit".
FitResults = list[dict[str, Any]]


def build_fit_table(results: FitResults) -> TextTable:
    """Return each likelihood's tests."""
    rows = [
        [
            result["name"],
            _format_chi_squared(result),
            *(_format_p_value(result[key]) for key in ("alone_p_value", "conflict_p_value", "p_value")),
            result["excluded_rows"],
            "MISFIT" if result["flagged"] else "",
        ]
        for result in results
    ]
    header = ["likelihood", "best χ² / dof", "p alone", "p against the others", "p-value", "rows cut", ""]
    note = (
        "χ² is that of the best fit to one likelihood alone, with the simulator's scatter; a limit counts where it is "
        "violated. The p-value combines that test with the one for a conflict with the other likelihoods."
    )
    return TextTable(header, rows, "Goodness of fit", note)


def describe_misfits(results: FitResults) -> str:
    """Return a sentence, without its full stop, that names the flagged likelihoods; "" if there are none."""
    descriptions = []
    for result in (result for result in results if result["flagged"]):
        alone, conflict = (
            math.inf if result[key] is None else result[key] for key in ("alone_p_value", "conflict_p_value")
        )
        label = f"`{result['name']}` ({result['title']}; p = {_format_p_value(result['p_value'])})"
        if alone <= conflict:
            descriptions.append(f"no point of the prior fits {label}, so check its values, errors and units")
        else:
            descriptions.append(f"{label} conflicts with the other data under this model")
    return "; ".join(descriptions)


def build_fit_attributes(results: FitResults) -> dict[str, float]:
    """Return the HDF5 attributes: each likelihood's p-value and the smallest. One that is not available is NaN."""
    if not results:
        return {}
    p_values = {result["name"]: math.nan if result["p_value"] is None else result["p_value"] for result in results}
    smallest = min((p_value for p_value in p_values.values() if not math.isnan(p_value)), default=math.nan)
    return {"fit_p_value": smallest} | {f"fit_p_value_{name}": p_value for name, p_value in p_values.items()}


def _format_chi_squared(result: dict[str, Any]) -> str:
    if result["chi_squared"] is None:
        return "n/a"
    return f"{result['chi_squared']:.1f} / {result['degrees_of_freedom']:.1f}"


def _format_p_value(p_value: float | None) -> str:
    return "n/a" if p_value is None else f"{p_value:.2g}"
