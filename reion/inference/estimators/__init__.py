"""Estimators. Each gives a batched log density in θ, up to a constant for each observation."""
