import numpy as np
import pytest
import torch

from reion.simulators.lightcone.scattering import Scattering

SCATTERING = Scattering(48)


def measured(x):
    return dict(zip(SCATTERING.names, SCATTERING(x).mean((0, 2)).tolist(), strict=True))


def white(seed):
    return torch.randn(2, 48, 48, 96, generator=torch.Generator().manual_seed(seed))


def test_a_gaussian_field_has_its_closed_forms():
    found = measured(white(0))
    assert found["the mean modulus after smoothing by 0.9 cells"] == pytest.approx((2 / np.pi) ** 0.5, abs=0.005)
    assert found["the kurtosis after smoothing by 0.9 cells"] == pytest.approx(3, abs=0.1)
    assert np.log(found["the skewness after smoothing by 0.9 cells"]) == pytest.approx(0, abs=0.03)
    assert np.log(found["the correlation of 3.6 cells with the modulus at 0.9 cells"]) == pytest.approx(0, abs=0.03)
    assert np.median([value for name, value in found.items() if "power" in name]) == pytest.approx(48**-3, rel=0.03)


@pytest.mark.parametrize("sign", [1, -1])
def test_it_tells_bubbles_in_emission_from_those_in_absorption(sign):
    wave = 2 * np.pi * 2 / 48 * torch.arange(96)
    neutral = (wave[:48, None, None].cos() + wave[:48, None].sin() + wave.cos() > 0).float()
    found = measured(sign * neutral * (1 + white(1)))
    assert sign * np.log(found["the correlation of 3.6 cells with the modulus at 0.9 cells"]) > 0.1


def test_turning_the_sky_changes_nothing_and_a_blank_lightcone_is_finite():
    x = white(2).exp()
    torch.testing.assert_close(SCATTERING(x.transpose(1, 2).roll(2, 1)), SCATTERING(x), rtol=1e-3, atol=1e-7)
    blank = SCATTERING(torch.zeros(1, 48, 48, 48))
    assert blank.isfinite().all() and (blank >= 0).all()
