"""The calls that work on arrays in memory, with no folder."""
