"""The code in the README and the manual runs, its assertions hold, and their links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = ["flax", "images", "masks", "streaming"]


@pytest.mark.parametrize(
    "page", ["README.md", *(pytest.param(f"docs/{name}.md", marks=pytest.mark.slow) for name in PAGES)]
)
def test_the_examples_run(page):
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL))
    assert "assert " in code
    exec(compile(code, page, "exec"), {})


def test_links_lead_to_files():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
