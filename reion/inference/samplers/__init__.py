"""Samplers. Each takes any batched log density on the unit cube."""
