"""The Lyman-α forest's flux autocorrelation, after González-Hernández et al. (2025)."""

from reion.simulators import Package

PACKAGE = Package(parts={"simulator": {"forest": f"{__name__}.simulator:Forest"}})
