"""The background, Gaussian fields and their evolution, which any simulator may use."""
