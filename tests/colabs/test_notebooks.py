"""Executes each notebook with a reduced workload."""

import re

import pytest

from tests.colabs.notebook_support import NOTEBOOK_PATHS, reduce_workload
from tests.support import REPOSITORY_ROOT


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("path", NOTEBOOK_PATHS, ids=lambda path: path.stem)
def test_notebook_uses_public_api_and_displays_results(path, tmp_path, monkeypatch):
    nbclient = pytest.importorskip("nbclient")
    nbformat = pytest.importorskip("nbformat")
    notebook = nbformat.read(path, 4)
    for cell in notebook.cells:
        cell.source = reduce_workload(cell.source)
        assert not re.search(r"(from|import) tcgl_jax\.", cell.source)
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY_ROOT))

    nbclient.NotebookClient(notebook, timeout=1200, resources={"metadata": {"path": tmp_path}}).execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    media_types = {media_type for output in outputs for media_type in output.get("data", ())}
    assert {"image/png", "text/html"} <= media_types
