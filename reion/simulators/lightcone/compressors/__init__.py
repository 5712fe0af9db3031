"""Compressors for lightcones."""
