"""Priors, compressors, estimators, samplers and calibration. They take arrays and give arrays."""
