"""The manual as a site: `make docs`."""

import rtcwm_jax

project = "rtcwm_jax"
release = rtcwm_jax.__version__

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 4  # GitHub's, so that one link serves both

default_role = "code"  # docstrings put code in single backticks
add_module_names = False
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_typehints = "none"  # the docstrings give the shapes
napoleon_use_ivar = True
napoleon_attr_annotations = False
