"""A trained model, and the posteriors that it gives."""
