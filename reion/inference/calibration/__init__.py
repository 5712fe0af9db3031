"""Checks of whether error bars can be trusted and how sharp they are, and corrections for those that cannot."""
