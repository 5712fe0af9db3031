"""Compressors: networks that turn an observation into a few summaries."""
