"""The spherical shells around a cell from which light reaches it, and the stellar Lyα that each one sends."""

import numpy as np
import torch
from torch import Tensor

from reion.cosmology.background import top_hat
from reion.cosmology.constants import LIGHT_SPEED, LYMAN_ALPHA_HZ, MPC, NUCLEI_PER_SOLAR_MASS
from reion.cosmology.grids import SPHERE_PER_CUBE, linear_weights
from reion.simulators.lightcone.evolving.inputs import Processes
from reion.simulators.lightcone.evolving.lookup import look_up, shipped_table
from reion.simulators.lightcone.evolving.realisation import Box
from reion.simulators.lightcone.evolving.sources import PHOTONS_PER_STELLAR_BARYON

SHELLS = 40
HORIZON_MPC = 500.0
# With nodes 2% apart, light from before the last two has come too far to show finer structure than this, in 1/Mpc.
FAR_WAVENUMBER = 0.25


class Shells:
    """Shells with radii that grow geometrically from the cell's own.

    Attributes:
        redshifts: (nodes, shells) when the light left each shell.
        seconds: (nodes, shells) the time that light takes to cross it; 0 before the first light.
        windows: (shells, K) the Fourier transform of its volume, against the squared integer frequency.
        far_modes: the places, among the box's flattened coefficients, of those below FAR_WAVENUMBER.
        lyman_alpha: (nodes, shells) the flux J_α in 1/cm²/s/Hz/sr, for a star formation density of 1 M☉/s/Mpc³.
    """

    def __init__(self, box: Box, processes: Processes) -> None:
        timeline = box.timeline
        self.node_redshifts = z = timeline.redshifts
        innermost = SPHERE_PER_CUBE * box.geometry.cell_mpc
        radii = innermost * (HORIZON_MPC / innermost) ** (np.arange(SHELLS) / SHELLS)
        edges = np.column_stack([z, timeline.redshift_at(timeline.distances[:, None] + radii)])
        self.redshifts = (edges[:, 1:] + edges[:, :-1]) / 2
        is_lit = self.redshifts < processes.z_first_light
        self.seconds = np.diff(edges) * box.cosmology.seconds_per_z(self.redshifts) * is_lit
        self.lyman_alpha = _lyman_alpha_flux(z, self.redshifts) * self.seconds

        squares = box.filters.frequency**2
        squared_frequency = (squares[:, None, None] + squares[:, None] + squares).ravel()
        k = 2 * np.pi / box.geometry.box_mpc * np.sqrt(np.arange(squared_frequency.max() + 1))
        spheres = radii[:, None] ** 3 * top_hat(k * radii[:, None])
        self.windows = box.tensor(np.vstack([np.ones_like(k), np.diff(spheres, axis=0) / np.diff(radii**3)[:, None]]))
        # Most lines of coefficients repeat another's frequencies, and copying a line is quicker than looking it up.
        in_plane, line_kinds = np.unique((squares[:, None] + squares).ravel(), return_inverse=True)
        self._lines = torch.tensor((in_plane[:, None] + squares).ravel(), dtype=torch.int32, device=box.device)
        self._line_kinds, self._cells = torch.tensor(line_kinds, device=box.device), box.cells
        is_far = k[squared_frequency] <= FAR_WAVENUMBER * max(1, 0.02 / (processes.step - 1))
        self.far_modes = torch.tensor(np.flatnonzero(is_far), device=box.device)
        self.far_windows = self.windows[:, squared_frequency[is_far]]

    def on_coefficients(self, window: Tensor) -> Tensor:
        """Return a function (K,) of the squared frequency at each of the box's coefficients (n³,)."""
        return look_up(look_up(window, self._lines).view(-1, self._cells), self._line_kinds).view(-1)

    def past_nodes(self, node: int) -> np.ndarray:
        """Return the weights (shells, lags) with which nodes `node`, `node` − 1, ... give each shell's sources."""
        weights = linear_weights(self.redshifts[node], self.node_redshifts[node::-1])
        return weights[:, : np.flatnonzero(weights.any(0))[-1] + 1]


def _lyman_alpha_flux(z: np.ndarray, emitted: np.ndarray) -> np.ndarray:
    """Return J_α (nodes, shells) for each M☉/Mpc³ of stars that formed at the redshifts `emitted`.

    Photons redshift into the next Lyman line below them, and a fraction of them then cascades into Lyα.
    """
    line, photons, slope, recycled = shipped_table("stellar_lines")
    frequency = 4 / 3 * (1 - line**-2.0)  # in units of Lyα's
    own, following, power = frequency[:-1], frequency[1:], slope[:-1] + 1
    amplitude = PHOTONS_PER_STELLAR_BARYON * photons[:-1] * power / (following**power - own**power) / LYMAN_ALPHA_HZ
    stretch = (1 + emitted) / (1 + z[:, None])
    at_emission = own * stretch[..., None]
    spectrum = (recycled[:-1] * amplitude * at_emission ** slope[:-1] * (at_emission < following)).sum(-1)

    # The first shell beyond the horizon of Lyβ is partly inside it.
    horizon = frequency[1] / frequency[0]
    for node, shell in zip(*np.nonzero((stretch[:, :-1] < horizon) & (stretch[:, 1:] >= horizon))):
        inner, outer = stretch[node, shell : shell + 2]
        spectrum[node, shell + 1] = spectrum[node, shell] * (horizon - inner) / (outer - inner)
    baryons_per_cm3 = NUCLEI_PER_SOLAR_MASS / MPC**3
    return LIGHT_SPEED / (4 * np.pi) * baryons_per_cm3 * (1 + z[:, None]) ** 2 * (1 + emitted) * spectrum
