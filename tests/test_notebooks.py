"""The notebooks are saved with their pictures, and still run. They assert their own claims."""

import json
from importlib.util import find_spec

import pytest

from tests.helpers.paths import ROOT

each_notebook = pytest.mark.parametrize("name", ["mask_layouts", "block_sparse", "train_and_stream"])


def count_pictures(notebook):
    outputs = [output for cell in notebook["cells"] for output in cell.get("outputs", [])]
    assert not [output for output in outputs if output["output_type"] == "error"]
    return sum("image/png" in json.dumps(output) for output in outputs)


@each_notebook
def test_it_is_saved_with_its_pictures_in_under_a_megabyte(name):
    saved = (ROOT / "notebooks" / f"{name}.ipynb").read_bytes()
    assert len(saved) < 10**6
    assert count_pictures(json.loads(saved)) >= 3


@pytest.mark.notebooks
@pytest.mark.skipif(not find_spec("nbclient"), reason="needs the `notebooks` extra")
@each_notebook
def test_it_runs_and_draws_the_same_number_of_pictures(name, monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4)
    saved = count_pictures(notebook)
    nbclient.execute(notebook, cwd=str(ROOT / "notebooks"), timeout=900)
    assert count_pictures(notebook) == saved
    assert '"output_type": "error"' not in json.dumps(notebook.metadata), "a widget's callback failed"
