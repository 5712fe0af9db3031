"""Smoothing by matrix products, with and without oneDNN."""

import numpy as np
import pytest
import torch

from reion.cosmology import filters


@pytest.mark.parametrize("uses_onednn", [False, True])
def test_both_matrix_products_match_a_fourier_transform(monkeypatch, uses_onednn):
    if uses_onednn and not torch.backends.mkldnn.is_available():
        pytest.skip("this build of torch has no oneDNN")
    monkeypatch.setattr(filters, "USES_ONEDNN", uses_onednn)
    if not uses_onednn:
        monkeypatch.setattr(torch.ops, "mkldnn", None, raising=False)
    cells, box_mpc, radius = filters.MIN_CELLS_FOR_ONEDNN, 96.0, 5.0
    cube = np.random.default_rng(0).standard_normal((cells,) * 3, np.float32)
    wavenumbers = 2 * np.pi * np.fft.fftfreq(cells, box_mpc / cells)
    k = np.sqrt(sum(axis**2 for axis in np.ix_(*[wavenumbers] * 3)))
    expected = np.fft.ifftn(np.fft.fftn(cube) * (filters.SHARP_K * k * radius <= 1)).real
    (smoothed,) = filters.SharpKFilters(cells, box_mpc, np.array([radius]), torch.device("cpu"))(torch.tensor(cube))
    np.testing.assert_allclose(smoothed, expected, atol=1e-5)
