"""Power spectra in an observer's own bins and bands, as the data of a model."""
