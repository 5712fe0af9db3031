"""Reduces many noisy values to the few that a network needs, by linear algebra on the estimator's simulations."""
