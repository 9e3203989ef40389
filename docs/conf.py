"""Sphinx's settings for `make docs`."""

from pathlib import Path

import nbconv

project, release = "nbconv", nbconv.__version__
extensions = ["myst_parser", "numpydoc", "sphinx.ext.autodoc", "sphinx.ext.autosummary"]
templates_path = exclude_patterns = ["templates"]
html_theme, html_title, html_show_copyright = "furo", f"nbconv {release}", False
default_role = "py:obj"
myst_heading_anchors = 3
autodoc_typehints = "none"
autosummary_ignore_module_all = False
autosummary_filename_map = {"nbconv.Conv": "nbconv.Conv-class"}  # some file systems take Conv and conv for one name
numpydoc_show_class_members = False


def _begin_with_the_readme(app, page, source):
    """Its links start from the folder above this one."""
    if page == "index":
        readme = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")
        source[0] = readme.replace("](docs/", "](").replace("](CHANGELOG.md", "](changelog.md") + "\n" + source[0]


def setup(app):
    app.connect("source-read", _begin_with_the_readme)
