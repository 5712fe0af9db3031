"""What a simulation of an evolving box gives beside its lightcone."""

import numpy as np

from hpc.store import Rows
from reion.cosmology.background import Cosmology
from reion.simulators.lightcone.evolving.engine import Result
from reion.simulators.lightcone.evolving.inputs import Astrophysics, Processes
from reion.simulators.lightcone.evolving.optical_depth import thomson_depth
from reion.simulators.lightcone.evolving.sources import Galaxies
from reion.simulators.lightcone.evolving.timeline import history_redshifts
from reion.simulators.lightcone.geometry import Geometry
from reion.simulators.lightcone.power import PowerSpectra

UVLF_REDSHIFTS = np.array([6.0, 7, 8, 9, 10, 12])
UVLF_MAGNITUDES = np.arange(-23, -9.9, 0.5)
UVLF_GRID = UVLF_REDSHIFTS[:, None], UVLF_MAGNITUDES
MIN_UVLF = 1e-30  # 1/Mpc³/mag


def log10_uvlf(cosmology: Cosmology, parameters: Astrophysics, z: np.ndarray, magnitudes: np.ndarray) -> np.ndarray:
    return np.log10(np.maximum(Galaxies(cosmology, parameters).luminosity_function(z, magnitudes), MIN_UVLF))


class DerivedQuantities:
    """The histories, τ_e, UV luminosity functions and power spectra that this physics has.

    Attributes:
        shapes: of each quantity.
        axes: the redshifts, magnitudes and wavenumbers that they are given at.
    """

    def __init__(self, geometry: Geometry, processes: Processes, power_bands: int) -> None:
        self.cosmology, self.redshifts = geometry.cosmology, history_redshifts(geometry, processes)
        self.axes: Rows = {"history_redshifts": self.redshifts}
        history = self.redshifts.shape
        self.shapes: dict[str, tuple[int, ...]] = {"tau": (), "neutral_fraction": history, "mean_brightness": history}
        if processes.spin_temperature:
            self.shapes["spin_temperature"] = history
        if processes.galaxies:
            self.axes |= {"uvlf_redshifts": UVLF_REDSHIFTS, "uvlf_magnitudes": UVLF_MAGNITUDES}
            self.shapes["log10_uvlf"] = len(UVLF_REDSHIFTS), len(UVLF_MAGNITUDES)
        if power_bands:
            self.spectra = PowerSpectra(geometry.cells, power_bands, box_mpc=geometry.box_mpc)
            self.axes |= {"power_redshifts": geometry.redshifts(np.array([0.5]))[:, 0], "power_k": self.spectra.k}
            self.shapes["power"] = geometry.boxes, len(self.spectra.k)

    def __call__(self, parameters: Astrophysics, result: Result) -> Rows:
        tau = thomson_depth(self.cosmology, result.redshifts, result.histories["neutral_fraction"])
        values = {"tau": np.array(tau)}
        for name, history in result.histories.items():  # with `random_nodes`, the nodes are not those of the axis
            values[name] = np.interp(-self.redshifts, -result.redshifts, history)
        if "log10_uvlf" in self.shapes:
            values["log10_uvlf"] = log10_uvlf(self.cosmology, parameters, *UVLF_GRID)
        if "power" in self.shapes:
            power = self.spectra(result.brightness.movedim(0, -1)[None])[0].cpu().numpy()
            values["power"] = power * self.spectra.k**3 / (2 * np.pi**2)
        return values
