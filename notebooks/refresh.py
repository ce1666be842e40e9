"""Run the notebooks and store their outputs in place: `python notebooks/refresh.py [paths]`.

The stored outputs are what a reader sees on a code host, so refresh them after a change to a
notebook or to the pictures. A notebook that fails or warns is left as it was.
"""

import re
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOKS = sorted(Path(__file__).parent.glob("*.ipynb"))

# The kernel gives each cell the name of a temporary file, which messages then quote.
CELL_FILE = re.compile(r"/[\w./-]*/ipykernel_\d+/\d+\.py")


def execute(path: Path) -> nbformat.NotebookNode:
    """Run a notebook in a fresh kernel, and return it. Raise if a cell fails or warns."""
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=300, record_timing=False, coalesce_streams=True).execute()
    for cell in notebook.cells:
        for output in cell.get("outputs", []):
            if output.get("name") == "stderr":
                raise RuntimeError(f"{path.name} warned:\n{output.text}\nin:\n{cell.source}")
    return notebook


def refresh(path: Path) -> None:
    """Replace a notebook's outputs with fresh ones that say nothing of this machine."""
    notebook = execute(path)
    notebook.metadata.language_info = {"name": "python"}
    text = CELL_FILE.sub("cell", nbformat.writes(notebook))
    path.write_text(text + "\n", encoding="utf-8")


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:] or NOTEBOOKS):
        refresh(path)
        print(f"{path.name}: {path.stat().st_size / 1000:.0f} kB")
