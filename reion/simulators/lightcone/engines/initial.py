"""Initial conditions: the fine density and its first- and second-order Lagrangian displacements."""

import numpy as np
import torch
from torch import Tensor, fft

from hpc.streams import Key
from reion.cosmology.background import top_hat
from reion.cosmology.density import InitialConditions
from reion.cosmology.fields import GaussianField, frequencies, on_modes, slabs
from reion.cosmology.grids import REFINEMENT, SPHERE_PER_CUBE
from reion.simulators.lightcone.geometry import Geometry


def fine_field(geometry: Geometry, device: torch.device) -> GaussianField:
    """The initial density that both engines start from."""
    return GaussianField(geometry.cosmology.power, REFINEMENT * geometry.cells, geometry.box_mpc, device)


class LagrangianTheory:
    """Draws initial conditions, with displacements from second-order Lagrangian perturbation theory.

    With ∇²φ = δ, they are ψ₁ = −∇φ and ψ₂ = −∇∇⁻² Σ_{i<j} (φ_ii φ_jj − φ_ij²).

    Both are smoothed over one coarse cell and sampled at every third fine cell.
    """

    def __init__(self, geometry: Geometry, device: torch.device) -> None:
        self.field, self.device = fine_field(geometry, device), device
        self.cells, self.fine = geometry.cells, self.field.cells
        box, cell = geometry.box_mpc, geometry.cell_mpc
        k = frequencies(self.fine) * 2 * np.pi / box
        k[2 * np.abs(frequencies(self.fine)) == self.fine] = 0
        self.k = torch.tensor(k, dtype=torch.complex64, device=device)
        self.inverse_k2 = on_modes(lambda k: k**-2, self.fine, box).to(device)
        smoothed = on_modes(lambda k: top_hat(k * SPHERE_PER_CUBE * cell) / (k**2 * cell), self.fine, box)
        self.smoothed_inverse_k2 = smoothed.to(device)

    def __call__(self, keys: list[Key]) -> InitialConditions:
        modes = [self.field.modes(key) for key in keys]
        density_modes = torch.stack(modes) if len(keys) > 1 else modes[0][None]
        del modes
        first_order = self._displacement(density_modes)
        density, source_modes = self._density_and_source(density_modes)
        return InitialConditions(density, first_order, self._displacement(source_modes))

    def _slabs(self, modes: Tensor) -> list[slice]:
        return slabs(self.fine, len(modes) * self.fine**2, self.device)

    def _density_and_source(self, modes: Tensor) -> tuple[Tensor, Tensor]:
        """The fine density and the modes of ψ₂'s source; the latter overwrite `modes`.

        The six φ_ij differ along x only by k_x⁰, k_x¹ or k_x², so three transforms along x serve them
        all, and the other two axes are transformed a slab at a time.
        """
        kx, ky, kz = self.k[:, None, None], self.k[:, None], self.k[: modes.shape[-1]]
        along_x = modes, torch.empty_like(modes), torch.empty_like(modes)
        for part in self._slabs(modes):
            potential = modes[:, :, part] * self.inverse_k2[:, part]
            for target in along_x:
                target[:, :, part] = fft.ifft(potential, dim=1, norm="forward")
                potential *= kx

        density = modes.real.new_empty(len(modes), self.fine, self.fine, self.fine)
        plane = (self.fine, self.fine)
        yy_factor, zz_factor, yz_factor = ky * ky, kz * kz, ky * kz
        for part in self._slabs(modes):
            plain, once, twice = (field[:, part] for field in along_x)
            spectra = twice, plain * yy_factor, plain * zz_factor, once * ky, once * kz, plain * yz_factor
            xx, yy, zz, *mixed = (fft.irfft2(spectrum, s=plane, norm="forward") for spectrum in spectra)
            source = xx * yy
            source.addcmul_(xx.add_(yy), zz)
            for shear in mixed:
                source.addcmul_(shear, shear, value=-1)
            density[:, part] = xx.add_(zz)
            modes[:, part] = fft.rfft2(source, norm="forward")
        for part in self._slabs(modes):
            modes[:, :, part] = fft.fft(modes[:, :, part], dim=1, norm="forward")
        return density, modes

    def _displacement(self, modes: Tensor) -> Tensor:
        """i k W(k) f_k / k² on the coarse grid.

        Sampling every third cell aliases modes n apart, so they are summed before the transform.
        """
        n, half = self.cells, modes.shape[-1]

        def fold(spectrum: Tensor, axis: int, length: int) -> Tensor:
            first, *others = spectrum.split(length, axis)
            return sum(others, first)

        thirds, window = modes.unflatten(1, (-1, n)), self.smoothed_inverse_k2.unflatten(0, (-1, n))
        folded, kx = modes.new_empty(3, len(modes), n, n, half), self.k.view(-1, n, 1, 1)
        for part in slabs(n, len(modes) * self.fine**2, self.device):
            smoothed = thirds[:, :, part] * window[:, part]
            plain = fold(smoothed, 1, 1)[:, 0]
            folded[0, :, part] = fold(fold(smoothed.mul_(kx[:, part]), 1, 1)[:, 0], 2, n)
            folded[1, :, part] = fold(plain * self.k[:, None], 2, n)
            folded[2, :, part] = fold(plain, 2, n) * self.k[:half]
        lines = fft.ifft2(folded.mul_(1j), dim=(2, 3), norm="forward")
        return fft.irfft(lines, n=self.fine, norm="forward")[..., ::REFINEMENT].contiguous()
