"""The layout of tests/ itself."""

import re

from tests.helpers.paths import ROOT

TESTS = ROOT / "tests"


def test_no_test_module_is_imported():
    imports_a_test = re.compile(
        r"^\s*(?:from|import) (?:tests\b|\.).*\b(?:test_\w+|conftest)\b", re.MULTILINE
    )
    assert [path for path in TESTS.rglob("*.py") if imports_a_test.search(path.read_text("utf-8"))] == []


def test_every_folder_of_tests_is_a_package():
    """Otherwise pytest puts it on `sys.path`, where tests/parity, say, could shadow the real package."""
    folders = {ROOT / up for path in TESTS.rglob("test_*.py") for up in path.relative_to(ROOT).parents[:-1]}
    assert [folder for folder in folders if not (folder / "__init__.py").exists()] == []
