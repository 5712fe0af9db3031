"""Whether a stored set holds the random fields that its keys give today.

Release 0.1.0 drew other fields on a GPU than on a CPU, and did not record which it had used.
"""

import numpy as np

from hpc.errors import JobError
from hpc.hdf5 import open_hdf5
from hpc.ranks import world
from hpc.row_status import DONE
from hpc.settings import FIRST_EDITION
from hpc.store import Store
from reion.simulators.builder import SetBuilder

CANDIDATES = 100
# In units of the change in x_HI from one slice to the next. Rounding gives far less, and another field more than 1.
MAX_DIFFERENCE = 0.2


def has_other_fields(builder: SetBuilder, name: str, store: Store) -> bool:
    """Simulate one finished lightcone of an older set again, and compare its slices' neutral fractions. Collective."""
    return world().on_root(lambda: _differs(builder, name, store))


def _differs(builder: SetBuilder, name: str, store: Store) -> bool:
    is_older = store.attributes["config"].get("defaults", FIRST_EDITION) == FIRST_EDITION
    rows = np.flatnonzero(store.status() == DONE)[:CANDIDATES]
    if not (is_older and builder.settings.uses_gpu and len(rows)):
        return False
    with open_hdf5(store.path) as file:
        roughness = np.abs(np.diff(file["x_hi"][rows])).mean(1)
    for place in np.argsort(-roughness):
        try:
            stored = store.read(rows[[place]])
        except JobError:
            continue  # a damaged simulation says nothing
        first_of_group = np.flatnonzero(store.given["group"] == stored["group"][0])[:1]
        (again,) = builder.simulate(name, first_of_group, stored["theta"])
        if not isinstance(again, str):
            return bool(np.abs(again["x_hi"] - stored["x_hi"][0]).mean() > MAX_DIFFERENCE * roughness[place])
    return False
