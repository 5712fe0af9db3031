"""The [simulator.bins] table: the bands of frequency and the bins of k in which power is measured."""

from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from hpc.settings import Settings
from reion.simulators.lightcone.geometry import LINE_HZ

MAX_BANDS, MAX_EDGES, MAX_BINS = 100, 101, 2048

Band = Annotated[list[Annotated[float, Field(gt=0)]], Field(min_length=2, max_length=2)]
Edges = Annotated[list[Annotated[float, Field(ge=0)]], Field(max_length=MAX_EDGES)]


class Bins(Settings):
    """Spherical bins have the edges `k`, and cylindrical ones `k_par` and `k_perp`.

    Attributes:
        bands_mhz, bands_z: the two ends of each band, in either form.
        k_unit: that of the edges.
        taper: the window over each band.
    """

    bands_mhz: list[Band] = Field([], max_length=MAX_BANDS)
    bands_z: list[Band] = Field([], max_length=MAX_BANDS)
    k: Edges = []
    k_par: Edges = []
    k_perp: Edges = []
    k_unit: Literal["1/Mpc", "h/Mpc"]
    taper: Literal["none", "hann", "blackmanharris"] = "none"

    @model_validator(mode="after")
    def _is_one_grid(self) -> Self:
        if bool(self.bands_mhz) == bool(self.bands_z):
            raise ValueError("bands_mhz or bands_z is required, and not both")
        if not bool(self.k_par) == bool(self.k_perp) != bool(self.k):
            raise ValueError("k is required for spherical bins, or else both k_par and k_perp")
        for name, edges in self.edges(little_h=1).items():
            if len(edges) < 2 or (np.diff(edges) <= 0).any():
                raise ValueError(f"{name} = {getattr(self, name)} must be two or more rising edges")
        if (count := np.prod(self.shape)) > MAX_BINS:
            raise ValueError(f"k and the bands make {count:,} bins; allowed: up to {MAX_BINS:,}")
        return self

    @property
    def band_redshifts(self) -> np.ndarray:
        """The lower and the upper redshift (bands, 2) of each band."""
        return np.sort(self.bands_z or LINE_HZ / (1e6 * np.array(self.bands_mhz)) - 1)

    def edges(self, little_h: float) -> dict[str, np.ndarray]:
        """Return the edges in 1/Mpc for each axis of wavenumber, in the order of those axes."""
        scale = little_h if self.k_unit == "h/Mpc" else 1
        return {name: scale * np.array(edges) for name in ("k", "k_par", "k_perp") if (edges := getattr(self, name))}

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.band_redshifts), *(len(edges) - 1 for edges in self.edges(little_h=1).values())
