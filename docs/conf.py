"""Sphinx's settings for ``make docs``."""

from nmca_lightning import __version__

project, release = "nmca-lightning", __version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
# The table of contents has a page of its own, so that the other pages stay plain Markdown.
root_doc = "contents"
myst_heading_anchors = 3

autodoc_default_options = {"members": True, "show-inheritance": True}
autodoc_member_order = "bysource"
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented"
# Lightning's and scikit-learn's text would bury ours.
autodoc_inherit_docstrings = False
# Attributes are listed like arguments, and keep their trailing underscores.
napoleon_custom_sections = [("Attributes", "params_style")]
strip_signature_backslash = True
add_module_names = False
toc_object_entries_show_parents = "hide"

html_theme, html_title = "furo", f"{project} {release}"
html_show_copyright = False
