"""The unit parser of all readers, and conversions between units. astropy is imported on first use."""

import functools
import re
import warnings
from typing import Any

import numpy as np

from reion.io.unit_grammar import evaluate_expression, normalise_typography

NAME_AND_UNIT = re.compile(
    r"(?P<name>.*?\S)(?P<gap>\s*)(?:\[(?P<square>(?:[^\[\]]|\[[^\[\]]*\])+)\]|\((?P<round>.+)\))"
)
NUMBER_AND_UNIT = re.compile(r"(?P<number>[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*(?P<unit>.*)", re.IGNORECASE)
DIMENSIONLESS = re.compile(r"|-+|none|unitless|dimensionless(_unit)?|normali[sz]ed", re.IGNORECASE)
LOGARITHM = re.compile(r"(?:dex(?=\()|log(?:10|_\(?10\)?)?(?=[\s(]))(?P<argument>.+)", re.IGNORECASE)
ASTROPY_FUNCTION = re.compile(r"(mag|dB|sqrt)\(")
AB_MAGNITUDE = re.compile(r"\b(AB ?mag|mag ?\(AB\)|mag[ _]?AB\b|AB\b)")
COSMOLOGICAL_UNIT = re.compile(r"pc|parsec|sol|sun", re.IGNORECASE)  # beside these, h is not the hour
# Regular expressions that ignore case, and their replacements, applied in this order.
COSMOLOGICAL_SPELLINGS = (
    (r"\blittle[ _]?h(?![a-z])", "littleh"),
    (r"\bh_?\(100\)|\bh_?100", "littleh"),
    (r"\bh_?\(70\)|\bh_?70", "(littleh / 0.7)"),
    (r"\bh(?=c?[kmg]pc)", "h "),
    (r"(?<=pc)_?(little)?h$", "/h"),
    (r"(?<=pc)h\b", " h"),
    (r"(?<![a-z])(c|comoving[ _])(?=[kmg]pc)", ""),
    (r"(?<![a-z])h(?![a-z_])", "littleh"),
)
# In this field, these have one meaning in any case: MK is not megakelvin, and mpc is not milliparsec.
USUAL_UNITS = (
    *("K", "mK", "uK", "Hz", "kHz", "MHz", "GHz", "pc", "kpc", "Mpc", "Gpc", "rad", "deg", "arcmin", "arcsec", "sr"),
    *("Angstrom", "nm", "um", "cm", "m", "km", "s", "erg", "Jy", "beam", "pixel", "mag", "dex", "count", "solMass"),
)
OTHER_SPELLINGS = {
    "Angstrom": "a ang angs angstroem ångström",
    "um": "micron micrometre",
    "nm": "nanometre",
    "m": "metre",
    "s": "sec",
    "erg": "ergs",
    "count": "adu adus electron",
}
PREFIXED_JANSKY = re.compile(r"(?!MJY)(?P<prefix>[numkM])(?i:jy)")  # MJY may be mJy or MJy
MAX_UNIT_LENGTH = 200


class UnitConversionError(ValueError):
    """A unit cannot be converted. The message completes a sentence such as "`k` is in 'Jy', which ..."."""


@functools.cache
def parse_unit(text: str, little_h: float | None = None, strict: bool = False) -> Any:
    """Return the astropy unit of `text`. An unknown one gives an `UnrecognizedUnit`, which equals only itself.

    Lengths are comoving. `h` is H₀ / (100 km/s/Mpc) beside parsecs or solar masses, and otherwise the hour.

    Args:
        little_h: the value to substitute for h. With None, h stays in the unit as the base `littleh`.
        strict: a word that astropy knows keeps that meaning, so `MK` is megakelvin and `A` is ampere. This is for
            users' own simulators, whose data may be from any field.

    >>> parse_unit("K^2 (Mpc/h)^3", little_h=0.5).to("K2 Mpc3"), parse_unit("KM/S") == "km/s"
    (8.0, True)
    """
    from astropy import units

    text = text.strip()
    if DIMENSIONLESS.fullmatch(text):
        return units.dimensionless_unscaled
    # CDS tables write log₁₀ of a unit as [unit], and other files the unit itself.
    if len(text) > MAX_UNIT_LENGTH or re.fullmatch(r"\[[^\]]*\]", text):
        return units.UnrecognizedUnit(text)
    plain_text = normalise_typography(text)
    if not strict:
        plain_text = AB_MAGNITUDE.sub("mag", plain_text)
    if COSMOLOGICAL_UNIT.search(plain_text):
        for pattern, replacement in COSMOLOGICAL_SPELLINGS:
            plain_text = re.sub(pattern, replacement, plain_text, flags=re.IGNORECASE)
    resolve_word = functools.partial(_resolve_word, little_h=little_h, strict=strict)
    with warnings.catch_warnings(action="ignore"):  # astropy warns of deprecated units and of repeated slashes
        try:
            if logarithm := LOGARITHM.fullmatch(plain_text):
                return units.dex(evaluate_expression(logarithm["argument"], resolve_word))
            if ASTROPY_FUNCTION.search(plain_text):
                return units.Unit(plain_text)
            return evaluate_expression(plain_text, resolve_word)
        except ValueError, TypeError, ArithmeticError:
            return units.UnrecognizedUnit(text)


def _resolve_word(word: str, little_h: float | None, strict: bool) -> Any:
    """Return the astropy unit of one word, or raise ValueError."""
    from astropy import units

    if word == "littleh":
        return _define_little_h() if little_h is None else units.Unit(little_h)
    if strict and (len(word) == 1 or word in units.get_current_unit_registry().registry):
        return units.Unit(word)
    if jansky := PREFIXED_JANSKY.fullmatch(word):
        return units.Unit(f"{jansky['prefix']}Jy")
    return units.Unit(_build_spellings().get(word.casefold(), word))


@functools.cache
def _define_little_h() -> Any:
    """Return the base unit for h. astropy's own would import all of `astropy.cosmology`."""
    from astropy import units

    return units.def_unit("littleh")


@functools.cache
def _build_spellings() -> dict[str, str]:
    """Return the usual units by each of their names, in lower case and also in the plural."""
    from astropy import units

    spellings = {name.casefold(): unit for unit in USUAL_UNITS for name in units.Unit(unit).names}
    spellings |= {name: unit for unit, names in OTHER_SPELLINGS.items() for name in names.split()}
    return spellings | {f"{name}s": unit for name, unit in spellings.items() if len(name) > 3}


def is_unit(text: str, strict: bool = False) -> bool:
    """Return whether `parse_unit` recognises `text`."""
    from astropy.units import UnrecognizedUnit

    return not isinstance(parse_unit(text, strict=strict), UnrecognizedUnit)


def is_logarithmic(text: str) -> bool:
    """Return whether `text` is the unit of a base-10 logarithm, such as `dex`, `dex(Mpc-3)` or `log10(K)`."""
    from astropy import units

    unit = parse_unit(text)
    return isinstance(unit, units.DexUnit) or unit == units.dex


def compute_conversion_factor(
    text: str, target: str, little_h: float | None = None, ignore_magnitudes: bool = False
) -> float:
    """Return the factor that converts values in the unit `text` to `target`, or raise UnitConversionError.

    With `ignore_magnitudes`, mag is a pure number, so that Mpc⁻³ equals Mpc⁻³ mag⁻¹.
    """
    if is_logarithmic(text):
        raise UnitConversionError(f"is logarithmic; give linear values in {target or 'no unit'}")
    return _compute_factor(parse_unit(text, little_h), target, little_h, ignore_magnitudes)


def convert_values(
    values: Any, text: str, target: str, little_h: float | None = None, ignore_magnitudes: bool = False
) -> np.ndarray:
    """Convert `values` as `compute_conversion_factor` does. Logarithms, as in `dex(Mpc-3)`, are made linear."""
    from astropy import units

    unit, linear_values = parse_unit(text, little_h), np.asarray(values, float)
    if is_logarithmic(text):
        unit, linear_values = getattr(unit, "physical_unit", units.dimensionless_unscaled), 10**linear_values
    return linear_values * _compute_factor(unit, target, little_h, ignore_magnitudes)


def _compute_factor(unit: Any, target: str, little_h: float | None, ignore_magnitudes: bool) -> float:
    from astropy import units

    incompatible = f"cannot be converted to {target or 'a pure number'}"
    if isinstance(unit, units.UnrecognizedUnit):
        raise UnitConversionError(f"is not a known unit, so it {incompatible}")
    try:
        ratio = unit / parse_unit(target, little_h)
        exponents = dict(zip(ratio.bases, ratio.powers))
        if ignore_magnitudes:
            ratio /= units.mag ** exponents.get(units.mag, 0)
        h_exponent = exponents.get(_define_little_h(), 0)
        factor = (ratio / _define_little_h() ** h_exponent).to(units.dimensionless_unscaled)
    except ValueError, TypeError, AttributeError:
        raise UnitConversionError(incompatible) from None
    if h_exponent:
        raise UnitConversionError(f"{incompatible}, since this simulator states no value of h")
    return float(factor)


def split_quantity(text: str) -> tuple[float, str] | None:
    """Split a text into its number and its unit. Return None if it does not start with a number.

    >>> split_quantity("64 Mpc/h"), split_quantity("1e3"), split_quantity("large")
    ((64.0, 'Mpc/h'), (1000.0, ''), None)
    """
    match = NUMBER_AND_UNIT.fullmatch(text.strip())
    return (float(match["number"]), match["unit"]) if match else None


def split_unit(label: str) -> tuple[str, str | None]:
    """Split a label into its name and the unit in brackets. An index or a function's argument stays in the name.

    >>> split_unit("wave [nm]"), split_unit("x[0]"), split_unit("P(k)")
    (('wave', 'nm'), ('x[0]', None), ('P(k)', None))
    """
    if match := NAME_AND_UNIT.fullmatch(label.strip()):
        unit = (match["square"] or match["round"]).strip()
        is_index = "=" in unit or not re.search(r"[^\d\s.,+-]|^-$", unit)
        is_symbol = match["round"] and (len(unit) == 1 or unit.startswith("log"))
        is_argument = not match["gap"] and (is_symbol or not is_unit(unit, strict=True))
        if not is_index and not is_argument:
            return match["name"], unit
    return label.strip(), None
