"""What the columns of a spectrum are called, by people and by the programs that write spectra."""

from collections.abc import Collection, Mapping
from typing import Any

from reion.simulators.forest.contents import GOOD, MASK, NORMALISED, REDSHIFT, RESOLUTION, UNUSED

WAVE = "(wavelengths?|wave|wav|lambda|lam|wl|wa)"
SIGMA = "(errors?|err|er|sigma|sig|std|stddev|noise)"
VOCABULARY = {
    "wavelength": f"{WAVE}(_?(vac|vacuum|obs))?|spectral_axis|frequency|freq|energy|wavenumber",
    "wavelength_air": f"{WAVE}_?air|awav",
    "loglam": "log_?wave|log10_?wave",
    "flux": "fl|fx|flam|spec|counts",
    "error": f"{SIGMA}|(flux|flam)_?{SIGMA}|{SIGMA}_?flux|e_flux",
    "variance": "var|flux_var",
    "ivar": "invvar|inverse_variance|flux_ivar",
    "uncertainty": "uncert",  # its unit says which of the last three it is
    "continuum": "cont|co|conti",
    "mask": f"{MASK}|and_?mask",
    "good": GOOD,
    "resolution": RESOLUTION,  # R, or the FWHM if the unit is that of a velocity or a length
    "wresl": "opt_fwhm|box_fwhm",  # the FWHM in Å
    "wdisp": "wavedisp",  # σ in pixels
    "redshift": REDSHIFT,
    "normalised": NORMALISED,
    UNUSED: "|".join(
        [
            "pixel|pix|index|id|name|object|notes?|comments?|remarks?|snr|sky|exptime|exposure|nexp",
            "or_?mask|model",  # SDSS
            "bgflux|(flux|err)_reduced|(err_)?flux_tell_corr|(flux|error)_nocorr",  # ESO, XQ-100 and XQR-30
            "wave_grid_mid|telluric|obj_model|trace_spat|trace_spec|fwhmfit|spec_det|box_npix",  # PypeIt
            "(opt|box)_(wave|mask|flat|frac_use|chi2|(flam|counts)(_sig|_ivar|_nivar|_sky|_rn|_sig_det)?)",
        ]
    ),
}
ANY_WAVELENGTH = "|".join(
    ["(opt|box)_wave", *(f"{meaning}|{VOCABULARY[meaning]}" for meaning in ("wavelength", "wavelength_air", "loglam"))]
)
ANY_FLUX = f"flux|(opt|box)_(flam|counts)|{VOCABULARY['flux']}"
# In a text table, these names tell a comment that names the columns from other comments.
USUAL_NAMES = ("wavelength", "wave", "loglam", "flux", "error", "err", "ivar", "file", "velocity", "xi")
PYPEIT_KEYWORDS = ("dmodcls", "pyp_spec", "pypeline", "verspyp")
PYPEIT_FLUXES = ("opt_flam", "opt_counts", "box_flam", "box_counts")  # the best first


def writer_meanings(names: Collection[str], header: Mapping[str, Any]) -> dict[str, str]:
    """Recognise the program that wrote a file, and return the meanings in it that differ from `VOCABULARY`."""
    meanings = {}
    if "wave_grid_mid" in names or any(key in header for key in PYPEIT_KEYWORDS):
        meanings["mask"] = "good"
    if flux := next((name for name in PYPEIT_FLUXES if name in names), None):
        extraction = flux[:3]
        meanings |= {"opt_fwhm": UNUSED, "box_fwhm": UNUSED, f"{extraction}_fwhm": "wresl"}
        meanings |= {f"{extraction}_wave": "wavelength", f"{extraction}_mask": "good"}
        meanings |= {flux: "flux", f"{flux}_sig": "error", f"{flux}_ivar": "ivar"}
    if "flux_tell_corr" in names and "err_flux_tell_corr" in names:
        # The atmosphere's absorption would pass for the forest's.
        meanings |= {"flux_tell_corr": "flux", "err_flux_tell_corr": "error", "flux": UNUSED, "err_flux": UNUSED}
    if "or_mask" in names and "and_mask" not in names:
        meanings["or_mask"] = "mask"
    if "wdisp" in names:
        meanings["wresl"] = UNUSED
    return meanings
