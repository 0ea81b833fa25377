"""Gives `pytest --pyargs parity` its flags and its table: pytest reads that suite's conftest.py too late.

Every pytest in the environment loads this file. In another project's run it must import nothing and add
nothing, which is why it lies outside the packages.
"""

import os
from importlib.util import find_spec
from typing import Any

_HERE = os.path.dirname(os.path.realpath(__file__))


def pytest_load_initial_conftests(early_config: Any, args: list[str]) -> None:
    names_parity = any(str(argument).split(".")[0] == "parity" for argument in args)
    by_name = names_parity and early_config.known_args_namespace.pyargs
    in_our_checkout = os.path.realpath(early_config.rootpath) == _HERE
    if (by_name or in_our_checkout) and _parity_is_ours():
        early_config.pluginmanager.import_plugin("parity.plugin")


def _parity_is_ours() -> bool:
    origin = getattr(find_spec("parity"), "origin", None)
    return origin is not None and os.path.realpath(origin) == os.path.join(_HERE, "parity", "__init__.py")
