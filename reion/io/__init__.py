"""Readers for users' arrays and tables, and the names of the files in a run's folder."""
