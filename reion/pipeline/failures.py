"""Simulations that failed: how many are too many, and where they lie."""

import collections

import numpy as np

from hpc.errors import JobError
from hpc.row_status import FAILED
from hpc.store import Store
from reion.inference.prior import Prior

MAX_FAILED = 0.01
FAILURE_MAP_BINS = 5


def too_many_failures(store: Store, size: int) -> bool:
    return bool((store.status()[:size] == FAILED).sum() > MAX_FAILED * size)


def require_few_failures(store: Store, size: int, prior: Prior) -> None:
    """Leaving failed simulations out biases a likelihood, so more than a few stop the run."""
    if not too_many_failures(store, size):
        return
    failed = store.status()[:size] == FAILED
    lines = [
        f"{failed.sum()} of {size} simulations of the {store.path.stem} set failed ({failed.mean():.1%}). "
        f"Leaving out more than {MAX_FAILED:.0%} would bias the posterior; "
        "mend the simulator or narrow the prior. Failures by range:"
    ]
    all_edges = prior.from_unit(np.tile(np.linspace(0, 1, FAILURE_MAP_BINS + 1)[:, None], len(prior)))
    for index, (parameter, values) in enumerate(zip(prior.names, store.given["theta"][:size].T)):
        edges = all_edges[:, index]
        rates = np.histogram(values[failed], edges)[0] / np.histogram(values, edges)[0].clip(min=1)
        texts = [prior.text(parameter, edge) for edge in edges]
        ranges = ", ".join(f"[{a}, {b}] {rate:.0%}" for a, b, rate in zip(texts, texts[1:], rates))
        lines.append(f"  {parameter}: {ranges}")
    log = store.path.with_suffix(".failures.log")
    if log.exists():
        reasons = dict(
            line.split(": ", 1) for line in log.read_text("utf-8", errors="replace").splitlines() if ": " in line
        )
        lines += [f"  {count} × {reason}" for reason, count in collections.Counter(reasons.values()).most_common(3)]
        lines.append(f"Every reason is in {log}")
    raise JobError("\n".join(lines))
