import pytest


def pytest_addoption(pluginmanager: pytest.PytestPluginManager) -> None:
    # Does nothing where `pytest_rtcwm_jax` has loaded it already.
    pluginmanager.import_plugin("parity.plugin")
