import itertools

import numpy as np
import pytest
import torch
from scipy.integrate import quad

from hpc.devices import CPU
from reion.config import load_config
from reion.cosmology.background import Cosmology
from reion.cosmology.density import InitialConditions, evolved_density
from reion.cosmology.fields import GaussianField, on_modes
from reion.cosmology.filters import SHARP_K, SharpKFilters
from reion.cosmology.haloes import sheth_tormen_fraction


def test_sigma_8_comes_back_from_the_power_spectrum():
    cosmology, radius = Cosmology(sigma_8=0.9, h=0.7), 8 / 0.7
    k = np.geomspace(1e-5, 50, 200_000)
    window = 3 * (np.sin(k * radius) - k * radius * np.cos(k * radius)) / (k * radius) ** 3
    variance = np.trapezoid(k**2 * cosmology.power(k) * window**2, k) / (2 * np.pi**2)
    assert variance**0.5 == pytest.approx(0.9, rel=1e-4)


def test_the_papers_lightcone_ends_where_the_distance_integral_says():
    geometry = load_config("zhao2022").simulator.geometry
    far = geometry.snapshot_redshifts[-1, -1]
    distance = quad(lambda z: 2997.92458 / 0.678 / np.sqrt(0.308 * (1 + z) ** 3 + 0.692), 7.51, far)[0]
    assert distance == pytest.approx(1000, abs=0.01)
    assert len(geometry.radii) == 30


@pytest.mark.parametrize("sigma", [0.3, 0.8, 2.0])
def test_the_collapsed_fraction_is_the_integral_of_sheth_and_tormen(sigma):
    def multiplicity(nu):
        return 0.353 * np.sqrt(2 / np.pi) * (1 + nu**-0.35) * np.exp(-(nu**2) / 2)

    expected = quad(multiplicity, 0.73**0.5 * 1.686 / sigma, 30, epsabs=0)[0]
    assert sheth_tormen_fraction(np.array(sigma)) == pytest.approx(expected, rel=1e-8)


@pytest.mark.parametrize("cells", [24, 25])
def test_a_gaussian_field_has_its_power_spectrum_on_every_plane(cells):
    field = GaussianField(lambda k: 50 / k, cells, 80.0, CPU)
    power = torch.stack([torch.fft.rfftn(field.draw((i,)), norm="forward").abs() ** 2 for i in range(30)]).mean(0)
    ratio = (power * 80.0**3 / on_modes(lambda k: 50 / k, cells, 80.0))[1:10, 1:10]
    assert ratio[..., 0].mean() == pytest.approx(1, abs=0.08)
    assert ratio[..., 1:10].mean() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("cells", [12, 15])
def test_matrix_filters_equal_filters_by_fft(cells):
    field, radii = torch.randn(2, cells, cells, cells), np.array([1.0, 2.7, 6.0, 30.0])
    for radius, smoothed in zip(radii, SharpKFilters(cells, 20.0, radii, CPU)(field), strict=True):
        kept = on_modes(lambda k: k, cells, 20.0) * radius * SHARP_K <= 1
        expected = torch.fft.irfftn(torch.fft.rfftn(field, dim=(1, 2, 3)) * kept, s=field.shape[1:])
        torch.testing.assert_close(smoothed, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("seed", range(3))
def test_the_deposit_is_cloud_in_cell_of_every_fine_cell(seed):
    torch.manual_seed(seed)
    n, growth, early = 5, 0.7, 0.1
    initial = InitialConditions(torch.randn(1, 15, 15, 15), 4 * torch.randn(3, 1, n, n, n), torch.randn(3, 1, n, n, n))
    shift = (growth - early) * initial.first_order + 3 / 7 * (growth**2 - early**2) * initial.second_order
    fine = np.indices((15, 15, 15)).reshape(3, -1)
    position = fine / 3 + shift[:, 0].numpy()[:, *(np.rint(fine / 3).astype(int) % n)]
    expected = np.zeros((n, n, n))
    for corner in itertools.product((0, 1), repeat=3):
        cell = np.floor(position).astype(int) + np.array(corner)[:, None]
        weight = (1 - np.abs(position - cell)).prod(0)
        np.add.at(expected, tuple(cell % n), weight * (1 + early * initial.density.numpy().ravel()) / 27)
    np.testing.assert_allclose(evolved_density(initial, torch.tensor([[growth]]), early)[0, 0], expected - 1, atol=2e-5)
