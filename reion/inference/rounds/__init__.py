"""Sequential rounds: each is simulated where the posterior of those before it lies."""
