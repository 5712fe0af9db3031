"""The X-ray and Lyα backgrounds in every cell.

Each is a sum over shells of the star formation that was there when the light left. The sum is linear, so it is one
convolution for each earlier node. How much each shell matters depends a little on the cell's own x_e, and differs
between the X-rays' heat, ionizations and Lyα. All these are combinations of a few patterns: the mean one, and as many
principal components as the box's range of x_e needs. The stars' Lyα is one more.

A cell forms stars at a rate s ∝ (1 + δ) f(δ), where f is its stellar fraction. With `Processes.global_emissivity`, ⟨s⟩
is the global rate. 21cmFAST 4.3 normalises ⟨f⟩ instead, so its ⟨s⟩ is higher by ⟨(1 + δ) f⟩ / ⟨f⟩, which depends on the
cell size.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from reion.cosmology.grids import linear_weights
from reion.simulators.lightcone.evolving.inputs import Processes
from reion.simulators.lightcone.evolving.lookup import look_up
from reion.simulators.lightcone.evolving.realisation import CELL_LEVELS, Realisation, Snapshot, at_levels
from reion.simulators.lightcone.evolving.shells import SHELLS, Shells
from reion.simulators.lightcone.evolving.sources import Galaxies
from reion.simulators.lightcone.evolving.xrays import Absorption, XRays

LOG_SOURCE_RANGE = 50.0  # below the brightest cell; fainter ones would bring denormal numbers
CLIPPING_INTERVAL = 0.08  # in ln(1 + z)
MIN_CLIPPED = 1e-4  # of all the light; larger shells ring less still
MIN_CLIPPED_SHELLS = 3
PATTERN_TOLERANCE = 0.02  # in the share of the light that comes from within each shell, summed in quadrature
SAMPLED_CELLS = 512
TINY = 1e-300


class Backgrounds(NamedTuple):
    """The light at one node."""

    x_ray_patterns: list[Tensor]  # each (n³,); the first has a mean near one, and the others of zero
    x_ray_rates: np.ndarray  # (3, patterns, X) heat in erg, ionizations and Lyα photons a second a baryon, against x_e
    lyman_alpha: Tensor  # from stars, with a mean near one
    lyman_alpha_flux: float  # in 1/cm²/s/Hz/sr


class Radiation:
    """Follows the light of one parameter set from node to node."""

    def __init__(
        self, realisation: Realisation, processes: Processes, shells: Shells, absorption: Absorption, galaxies: Galaxies
    ) -> None:
        self.realisation, self.box, self.shells = realisation, realisation.box, shells
        timeline = self.box.timeline
        z = timeline.redshifts
        self.x_rays = XRays(absorption, shells, galaxies.parameters, galaxies.mean_photons(timeline.growth, z))
        self.star_formation = galaxies.mean_star_formation(z)
        tables = galaxies.log_stellar_fraction(z, self.box.radii[:1], realisation.table_points[:, :1])[:, 0]
        self.log_sources = tables.sub_(tables.amax(1, keepdim=True)).clamp_(min=-LOG_SOURCE_RANGE)
        self.global_emissivity = processes.global_emissivity
        self.box_means = np.zeros(len(z))  # of the star formation
        self.modes: list[Tensor] = []  # of the sources at the latest two nodes, in units of their mean
        self.far_modes = torch.zeros(len(z), len(shells.far_modes), device=self.box.device)
        self.clipping_nodes = max(1, round(CLIPPING_INTERVAL / np.log(processes.step)))
        self.clipped: Tensor | None = None
        self.clipped_shells, self.clipped_until = slice(0), -1

    def _sources(self, snapshot: Snapshot) -> tuple[Tensor, float]:
        """Return the modes of the star formation in units of its mean, and that mean in M☉/s/Mpc³."""
        per_baryon = at_levels(self.log_sources[snapshot.node], CELL_LEVELS)
        per_baryon /= per_baryon @ snapshot.level_fractions
        sources = look_up(per_baryon, snapshot.level).mul_(snapshot.density)
        modes = self.box.filters.coefficients(sources.view(self.box.cube)).view(-1)
        mean = float(modes[0]) / self.box.cells**1.5
        excess_factor = 1.0 if self.global_emissivity else mean
        return modes.mul_(1 / mean), self.star_formation[snapshot.node] * excess_factor

    def record_sources(self, snapshot: Snapshot) -> None:
        """Take in the next node's star formation."""
        modes, self.box_means[snapshot.node] = self._sources(snapshot)
        self.modes = [modes, *self.modes[:1]]
        self.far_modes[snapshot.node] = modes[self.shells.far_modes]

    def backgrounds(self, node: int, electrons: Tensor) -> Backgrounds:
        """Return the light at the node that was recorded last. `electrons` is x_e (n³,) at the node before."""
        past = self.shells.past_nodes(node)
        sources = past * self.box_means[node - np.arange(past.shape[1])]  # (shells, lags)
        in_shells = sources.sum(1)
        rates = self.x_rays.rates(node, float(electrons.mean())) * in_shells[:, None, None]
        x_ray_shares, x_ray_rates = _patterns(rates, self._fractions_of_cells(electrons))
        from_stars = self.shells.lyman_alpha[node] * in_shells
        shares = np.vstack([from_stars / max(from_stars.sum(), TINY), x_ray_shares])  # (fields, shells)
        by_lag = self.box.tensor(shares[:, None] * sources.T / np.maximum(in_shells, TINY))
        lyman_alpha, *patterns = (self._convolved(node, each) for each in by_lag)
        if not self.global_emissivity:
            self._add_clipped_light([lyman_alpha, patterns[0]], node, shares[:2])
        return Backgrounds(patterns, x_ray_rates, lyman_alpha.clamp_(min=0), float(from_stars.sum()))

    def _fractions_of_cells(self, electrons: Tensor) -> np.ndarray:
        """Return roughly how the cells are shared between the tabulated values of x_e."""
        sample = electrons[:: 1 + 2 * (len(electrons) // (2 * SAMPLED_CELLS))].cpu().numpy()
        return linear_weights(sample, self.x_rays.absorption.electron_fractions).mean(0)

    def _convolved(self, node: int, shares: Tensor) -> Tensor:
        """Return the sum over shells and earlier nodes, with weights (lags, shells)."""
        shells, older = self.shells, len(shares) - 2
        latest, previous = map(shells.on_coefficients, shares[:2] @ shells.windows)
        modes = latest.mul_(self.modes[0]).addcmul_(self.modes[1], previous)
        if older:
            kernels = shares[2:].flip(0) @ shells.far_windows
            far = (kernels * self.far_modes[node - 1 - older : node - 1]).sum(0)
            modes.index_add_(0, shells.far_modes, far)
        return self._in_cells(modes)

    def _in_cells(self, modes: Tensor) -> Tensor:
        return self.box.filters.fields(modes.view(self.box.cube)).view(-1)

    def _add_clipped_light(self, fields: list[Tensor], node: int, shares: np.ndarray) -> None:
        """Add what 21cmFAST gains by setting each shell's negative values to zero, with weights (fields, shells).

        A thin shell rings around a bright cell, so with rare sources this is several per cent of the light. It changes
        slowly, and is computed once for several nodes, from the sources in their middle.
        """
        if node > self.clipped_until or self.clipped is None:
            self.clipped_until = node + self.clipping_nodes - 1
            middle = min(node + self.clipping_nodes // 2, len(self.box_means) - 1)
            modes, _ = self._sources(self.realisation.snapshot(middle))
            self.clipped = torch.zeros(len(fields), len(fields[0]), device=self.box.device)
            for shell in range(1, SHELLS):
                self.clipped_shells = slice(1, shell + 1)
                window = self.shells.on_coefficients(self.shells.windows[shell])
                negative = self._in_cells(window.mul_(modes)).clamp_(max=0)
                for total, share in zip(self.clipped, shares[:, shell]):
                    total.sub_(negative, alpha=share)
                if shell >= MIN_CLIPPED_SHELLS and -negative.mean() * shares[:, shell].max() < MIN_CLIPPED:
                    break
            self.clipped /= self.box.tensor(shares[:, self.clipped_shells].sum(1, keepdims=True).clip(min=1e-20))
        for field, clipped, share in zip(fields, self.clipped, shares[:, self.clipped_shells].sum(1)):
            field.add_(clipped, alpha=share)


def _patterns(rates: np.ndarray, fractions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Factor the rates from each shell (shells, 3, X) into shares (patterns, shells) and rates (3, patterns, X).

    `fractions` (X,) of the cells are at each x_e. The rates' sums over the shells stay exact at every x_e.
    """
    totals = rates.sum(0)
    within = rates.cumsum(0) / np.maximum(totals, TINY)
    mean = (within @ fractions).mean(1)
    deviations = within - mean[:, None, None]
    directions, sizes, _ = np.linalg.svd((deviations * np.sqrt(fractions)).reshape(len(rates), -1), full_matrices=False)
    needed = directions.T[sizes > PATTERN_TOLERANCE]
    amplitudes = np.concatenate([np.ones_like(totals)[None], np.tensordot(needed, deviations, 1)])
    return np.diff(np.vstack([mean, needed]), prepend=0), (amplitudes * totals).swapaxes(0, 1)
