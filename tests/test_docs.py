"""The code in the README and the manual runs, prints what they show, and their links lead somewhere."""

import re

import pytest

import rtcwm_jax as rj
from tests.helpers.paths import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# A block of text straight after the code is what it prints.
EXAMPLE = re.compile(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=() if page.name == "README.md" else pytest.mark.slow)
        for page in PAGES
        if "```python" in page.read_text("utf-8")
    ],
)
def test_the_examples_run(page, capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    examples, names = EXAMPLE.findall(page.read_text("utf-8")), {}
    assert any(shown or "assert" in code for code, shown in examples), "nothing on this page is checked"
    for code, shown in examples:
        exec(compile(code, page.name, "exec"), names)
        printed = capsys.readouterr().out
        assert not shown or printed == shown


def test_links_lead_to_files():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name}" not in readme] == ["index.md"]


def test_the_api_reference_has_every_export():
    listed = re.findall(r"\b(?:rtcwm_jax|rj)\.(\w+)", (ROOT / "docs/api.md").read_text("utf-8"))
    assert set(rj.__all__) <= set(listed)
