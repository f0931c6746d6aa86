"""The examples in the manual run."""

import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import mechsteer as ms

ROOT = Path(__file__).parents[1]


def test_the_homework_runs_at_its_small_size(tmp_path, monkeypatch):
    monkeypatch.setenv("HOMEWORK_SMALL", "1")
    notebook = nbformat.read(ROOT / "docs/homework.ipynb", as_version=4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    shown = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in data for data in shown) == 4
    assert "held-out families" in (tmp_path / "homework.html").read_text()


@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md"])
def test_the_python_examples_run(page, tmp_path, monkeypatch, smol):
    """On a part of the starter set, to save time."""
    few = ms.starter_prompts().filter(lambda prompt: len(prompt.text) < 90).sample(600)
    monkeypatch.setitem(vars(ms), "starter_prompts", lambda: few)
    monkeypatch.setitem(vars(ms), "load_model", lambda name: smol)
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)), names)
    assert max(names["result"].difference(name, "attack") for name in names["result"].conditions) > 0.4


def test_the_api_page_names_everything_public():
    page = (ROOT / "docs/api.md").read_text()
    assert [name for name in ms.__all__ if not re.search(rf"`{name}\b", page)] == []
    assert all(getattr(ms, name) for name in ms.__all__)
