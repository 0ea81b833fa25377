"""The manual as a site: `make docs`."""

import inspect
import re

from flax import nnx
from sphinx.util.inspect import signature, stringify_signature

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
napoleon_use_param = False  # so that "k, v" stay one entry
napoleon_use_rtype = False


def _layer_signature(app, what, name, member, *_):
    """Flax's metaclass hides a layer's arguments."""
    if inspect.isclass(member) and issubclass(member, nnx.Module):
        text = stringify_signature(signature(member.__init__, bound_method=True), show_annotation=False)
        return re.sub(r"=<.*?>(?=[,)])", "=...", text), None


def _plurals_of_code(app, what, name, member, options, lines):
    """reStructuredText does not end code before a letter."""
    lines[:] = [re.sub(r"(?<=\w`)(?=s\b)", r"\\ ", line) for line in lines]


def setup(app):
    app.connect("autodoc-process-signature", _layer_signature)
    app.connect("autodoc-process-docstring", _plurals_of_code)
