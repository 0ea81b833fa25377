import pytest


def pytest_addoption(pluginmanager: pytest.PytestPluginManager) -> None:
    # This does nothing where `pytest_rtcwm_jax` has loaded the plugin already.
    pluginmanager.import_plugin("parity.plugin")
