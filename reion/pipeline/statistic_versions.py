"""Telling apart versions of a plug-in statistic that have the same code, but read other data.

Their summaries of a fixed array differ. Those are compared with a tolerance, which no hash allows, so a run lists the
ones that it has seen, and the index in that list goes into the cache keys.
"""

from pathlib import Path

from hpc.files import read_json, write_json
from hpc.settings import fingerprint
from reion.inference.compressors.base import Compressor
from reion.inference.compressors.custom import Statistic
from reion.io.layout import STAGES
from reion.model.plugin_check import are_summaries_close, compute_probe_summaries


class StatisticVersion:
    """`number` is 0 for the first version that a run has seen, and for any compressor that is not a `Statistic`."""

    def __init__(self, compressor: Compressor, shape: tuple[int, ...], run_directory: Path) -> None:
        self.path = run_directory / STAGES / f"compressor-versions-{fingerprint(compressor, shape)}.json"
        self.number, self._unsaved_list = 0, []
        summaries = compute_probe_summaries(compressor.compute, shape) if isinstance(compressor, Statistic) else None
        if summaries is None:
            return
        known_summaries = read_json(self.path)["summaries"] if self.path.exists() else []
        matches = [are_summaries_close(known, summaries) for known in known_summaries]
        self.number = [*matches, True].index(True)
        if not any(matches):
            self._unsaved_list = [*known_summaries, summaries]

    def save(self) -> None:
        """Add this version to the run's list, if it is new. Rank 0 only, while the run is locked."""
        if self._unsaved_list:
            write_json(self.path, {"summaries": self._unsaved_list})
