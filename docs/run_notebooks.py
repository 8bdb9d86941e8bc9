"""Runs the notebooks and saves their outputs. A test fails when those are out of date."""

from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat
from nbclient import NotebookClient

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"


def executed(path):
    """In an empty folder, since some write files."""
    notebook = nbformat.read(path, 4)
    with TemporaryDirectory() as folder:
        return NotebookClient(notebook, timeout=600, record_timing=False).execute(cwd=folder)


if __name__ == "__main__":
    for path in sorted(NOTEBOOKS.glob("*.ipynb")):
        nbformat.write(executed(path), path)
