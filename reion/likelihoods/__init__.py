"""Explicit likelihoods of published measurements, or of the user's own tables of the same kinds."""
