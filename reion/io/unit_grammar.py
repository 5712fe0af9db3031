"""The grammar of unit expressions. It adds to astropy's what papers use: LaTeX, powers of brackets, scale factors."""

import functools
import operator
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺", "0123456789-+")
# Regular expressions and their replacements, applied in this order.
TYPOGRAPHY = (
    (r"[−–]", "-"),
    (r"\$|\\(math(rm|it|sf)|text(rm)?|rm|left|right)(?![a-z])", ""),
    (r"\\[,;:! ]|~|\\cdot|\\times|[·×]|(?<![^\d\s])x\s*(?=10)", " "),
    (r"\\frac\s*(\{(?:[^{}]|\{[^{}]*\})*\})\s*(\{(?:[^{}]|\{[^{}]*\})*\})", r"(\1/\2)"),
    (r"\{\s*([A-Za-z]+)\s*\}", r" \1 "),
    (r"M\s*_?\s*(\{\s*\\odot\s*\}|\\odot|[☉⊙]|sun\b)", "solMass"),
    (r"\\mu\s*|[µμ]", "u"),
    (r"\\AA|\\mathring\s*A", "Angstrom"),
    (r"[{\[]", "("),
    (r"[}\]]", ")"),
    (r"\bper\b", "/"),
)
NUMBER = r"\d+(?:\.\d*)?(?:[eE][-+]?\d+)?|\.\d+"
WORD = r"[^\W\d]+|[%°]"
RATIONAL = r"[-+]?\d+(?:[./]\d+)?"
# As in m^2, m**-0.5, m^(1/2), m2, m-3 and m(1/2).
EXPONENT = rf"\s*(?:\^|\*\*)\s*(?:[-+]?\d+(?:\.\d+)?|\(\s*{RATIONAL}\s*\))|[-+]?\d+|\({RATIONAL}\)"
MAX_UNIT_EXPONENT = 12  # larger digits are part of a name


def normalise_typography(text: str) -> str:
    """Rewrite LaTeX and Unicode as plain text with round brackets."""
    text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺]+", lambda match: f"^{match[0].translate(SUPERSCRIPTS)}", text)
    for pattern, replacement in TYPOGRAPHY:
        text = re.sub(pattern, replacement, text)
    return text.strip()


def evaluate_expression(text: str, resolve_word: Callable[[str], Any]) -> Any:
    """Return the astropy unit of `text`, or raise ValueError. As in astropy, `a / b c` is `a / (b c)`.

    Args:
        resolve_word: returns the astropy unit of one word, or raises ValueError.
    """
    parser = _Parser(text, resolve_word)
    unit = parser.parse_quotient()
    if parser.remainder.strip():
        raise ValueError(f"unexpected {parser.remainder!r} in the unit {text!r}")
    return unit


class _Parser:
    """A recursive-descent parser that consumes `remainder` from the left."""

    def __init__(self, text: str, resolve_word: Callable[[str], Any]) -> None:
        self.remainder, self.resolve_word = text, resolve_word

    def consume(self, pattern: str) -> str:
        """Remove and return the prefix that matches `pattern`, or return ""."""
        if not (match := re.match(pattern, self.remainder)):
            return ""
        self.remainder = self.remainder[match.end() :]
        return match[0].strip()

    def parse_quotient(self) -> Any:
        unit = self.parse_product() ** -1 if self.consume(r"\s*/") else self.parse_product()
        while self.consume(r"\s*/"):
            unit = unit / self.parse_product()
        return unit

    def parse_product(self) -> Any:
        """Parse scale factors and then units. A number after a unit, as in `mK 2`, is a syntax error."""
        from astropy import units

        factors = []
        while number := self.consume(rf"\s*(?:{NUMBER})"):
            factors.append(units.Unit(float(number) ** float(self.parse_exponent())))
            self.consume(r"\s*\*")
        while (base := self.parse_base()) is not None:
            exponent = self.parse_exponent()
            if abs(exponent) > MAX_UNIT_EXPONENT:
                raise ValueError(f"the exponent {exponent} is above {MAX_UNIT_EXPONENT}")
            factors.append(base if exponent == 1 else base**exponent)
            self.consume(r"\s*[*.]")
        if not factors:
            raise ValueError(f"expected a unit at {self.remainder!r}")
        return functools.reduce(operator.mul, factors)

    def parse_base(self) -> Any:
        """Parse a word or a bracketed expression. Return None if neither follows."""
        if word := self.consume(rf"\s*(?:{WORD})"):
            return self.resolve_word(word)
        if not self.consume(r"\s*\("):
            return None
        unit = self.parse_quotient()
        if not self.consume(r"\s*\)"):
            raise ValueError(f"expected a closing bracket at {self.remainder!r}")
        return unit

    def parse_exponent(self) -> Fraction:
        return Fraction(self.consume(EXPONENT).strip("^*() ") or 1)
