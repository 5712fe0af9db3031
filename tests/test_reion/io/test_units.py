"""The unit parser agrees with astropy where that knows a unit, and reads the spellings of papers and pipelines."""

import numpy as np
import pytest
from astropy import units
from astropy.cosmology.units import littleh

from reion.io.units import (
    UnitConversionError,
    compute_conversion_factor,
    convert_values,
    is_unit,
    parse_unit,
    split_unit,
)

H = 0.678


@pytest.mark.parametrize(
    ("text", "target", "factor"),
    [
        ("(mK)^2 h^-3 Mpc^3", "mK2 Mpc3", H**-3),
        ("K^2 (Mpc/h)^3", "mK2 Mpc3", 1e6 * H**-3),
        ("K2 Mpc3 / h3", "mK2 Mpc3", 1e6 * H**-3),
        ("mK² [h⁻¹ cMpc]³", "mK2 Mpc3", H**-3),
        (r"$\mathrm{mK}^2\,h^{-3}\,{\rm Mpc}^3$", "mK2 Mpc3", H**-3),
        (str(units.mK**2 * (units.Mpc / littleh) ** 3), "mK2 Mpc3", H**-3),
        ("(Mpc/h)^-3 mag^-1", "1 / (Mpc3 mag)", H**3),
        ("10^{-5} Mpc^{-3} mag^{-1}", "1 / (Mpc3 mag)", 1e-5),
        ("10-3mag-1.Mpc-3", "1 / (Mpc3 mag)", 1e-3),
        (r"2.5\times10^{-4}\,\mathrm{Mpc^{-3}}", "Mpc-3", 2.5e-4),
        ("x10^-4 / Mpc3 / 0.5 mag", "1 / (Mpc3 mag)", 2e-4),
        *((text, "1/Mpc", H) for text in ("h/Mpc", "h / cMpc", "hMpc^-1", "H/MPC", "littleh / Mpc", "h per Mpc")),
        *((text, "Mpc", 1 / H) for text in ("mpc_h", "Mpch", "h^-1Mpc", "Mpch^-1", "h**-1 comoving Mpc")),
        ("Mpc/h70", "Mpc", 0.7 / H),
        (r"h^{-1} M_\odot", "solMass", 1 / H),
        (r"\mu{\rm K}^2", "mK2", 1e-6),
        ("MK2", "mK2", 1),
        ("Kelvin", "mK", 1000),
        ("degrees", "arcmin", 60),
        ("MHZ", "Hz", 1e6),
        ("KM/S", "m/s", 1000),
        ("km/h", "m/s", 1 / 3.6),
        ("JY/BEAM", "mJy/beam", 1000),
        ("MJy/sr", "Jy/sr", 1e6),
        ("1E-17 ergs/cm^2/sec/Ang", "erg / (cm2 s nm)", 1e-16),
        ("microns", "Angstrom", 1e4),
        ("mag(AB)", "mag", 1),
        ("%", "", 0.01),
        ("---", "", 1),
    ],
)
def test_spelling_gives_the_expected_factor(text, target, factor):
    assert compute_conversion_factor(text, target, H) == pytest.approx(factor, rel=1e-12)


@pytest.mark.parametrize("unit_format", ["generic", "fits", "cds", "unicode", "latex", "latex_inline"])
def test_random_units_written_by_astropy_are_parsed_back(unit_format):
    rng = np.random.default_rng(0)
    bases = [units.mK, units.Mpc, units.km, units.s, units.Jy, units.MHz, units.sr, units.AA, units.solMass]
    for _ in range(30):
        indices = rng.choice(len(bases), 3, replace=False)
        exponents = rng.choice([-3, -2, -1, 1, 2], 3).tolist()
        unit = units.CompositeUnit(10.0 ** rng.integers(-3, 3), [bases[index] for index in indices], exponents)
        assert parse_unit(unit.to_string(unit_format)).to(unit) == pytest.approx(1, rel=1e-12)


@pytest.mark.parametrize(
    "text", ["pMpc", "mK 2", "Mpc -3", "(mK", "K^", "MJY/BEAM", "[Mpc-3]", "Mpc/h50", "0 K", "10^999 K", "(" * 999]
)
def test_malformed_or_ambiguous_text_is_not_a_unit(text):
    assert not is_unit(text)


def test_strict_parsing_keeps_the_meanings_of_astropy():
    assert parse_unit("MK", strict=True).to("K") == 1e6
    assert parse_unit("A", strict=True) == units.ampere
    assert parse_unit("kelvin", strict=True) == units.K


@pytest.mark.parametrize("text", ["dex(h3 / (mag Mpc3))", "log10(h^3 Mpc^-3)", r"log_{10} (Mpc/h)^{-3}"])
def test_logarithms_are_made_linear_and_have_no_factor(text):
    np.testing.assert_allclose(convert_values([-3], text, "Mpc-3", H, ignore_magnitudes=True), [1e-3 * H**3])
    with pytest.raises(UnitConversionError, match="logarithmic"):
        compute_conversion_factor(text, "Mpc-3", H)


@pytest.mark.parametrize("unit", ["(mK)^2 h^-3 Mpc^3", "10^-5 [Mpc/h]^-3", "dex(1 / (mag Mpc3))"])
@pytest.mark.parametrize("template", ["phi [{}]", "phi ({})", "phi[{}]"])
def test_a_label_is_split_at_its_outer_brackets(template, unit):
    assert split_unit(template.format(unit)) == ("phi", unit)


@pytest.mark.parametrize("label", ["P(log k)", "N(M/Msun)", "x[M]", "xi(s,mu)"])
def test_a_functions_argument_is_not_a_unit(label):
    assert split_unit(label) == (label, None)


def test_conversion_needs_h_only_if_it_does_not_cancel():
    assert compute_conversion_factor("h/kpc", "h Mpc^-1") == pytest.approx(1000)
    with pytest.raises(UnitConversionError, match="no value of h"):
        compute_conversion_factor("h/Mpc", "1/Mpc")
    with pytest.raises(UnitConversionError, match=r"cannot be converted to mK2$"):
        compute_conversion_factor("Jy", "mK2")
