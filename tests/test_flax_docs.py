"""The code in the manual's pages on Flax and streaming runs, and its assertions hold."""

import re
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("page", ["flax.md", "streaming.md"])
def test_the_examples_run(page):
    text = (Path(__file__).parents[1] / "docs" / page).read_text()
    code = "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
    assert "assert " in code
    exec(compile(code, page, "exec"), {})
