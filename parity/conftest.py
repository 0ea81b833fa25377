import pytest


def pytest_addoption(pluginmanager: pytest.PytestPluginManager) -> None:
    # Does nothing where the installed entry point has loaded it already.
    pluginmanager.import_plugin("parity.plugin")
