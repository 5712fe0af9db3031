"""Sphinx's settings for the manual. `make docs` builds it into build/docs, and needs no network."""

import re

project = html_title = "reion"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

# Headings get the anchors that GitHub gives them, so that one link works in both places.
myst_heading_anchors = 4

default_role = "literal"  # docstrings mark code with single backticks
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_use_ivar = True

html_theme = "alabaster"
html_theme_options = {"page_width": "1200px", "body_max_width": "none"}
html_show_copyright = False


def keep_starred_shapes(app, what, name, obj, options, lines):
    """Escape the star in a shape such as (B, *shape), which reStructuredText would take for emphasis."""
    lines[:] = [re.sub(r"(\(\w+, )\*shape\)", r"\1\\*shape)", line) for line in lines]


def setup(app):
    app.connect("autodoc-process-docstring", keep_starred_shapes)
