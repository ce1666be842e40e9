"""Run the notebooks and store their outputs in place: `python notebooks/refresh.py [paths]`.

The stored outputs are what a reader sees on a code host, so refresh them after a change to a
notebook or to the pictures. A notebook that fails or warns is left as it was.
"""

import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOKS = sorted(Path(__file__).parent.glob("*.ipynb"))


def execute(path: Path) -> nbformat.NotebookNode:
    """Run a notebook in a fresh kernel, and return it. Raise if a cell fails or warns."""
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=300, record_timing=False, coalesce_streams=True).execute()
    for cell in notebook.cells:
        require_no_warnings(cell)
    return notebook


def require_no_warnings(cell: nbformat.NotebookNode) -> None:
    """Raise if a cell that has run wrote to standard error."""
    for output in cell.get("outputs", []):
        if output.get("name") == "stderr":
            raise RuntimeError(f"a cell warned:\n{output.text}\nin:\n{cell.source}")


def refresh(path: Path) -> None:
    """Replace a notebook's outputs with fresh ones, leaving out times and version numbers."""
    notebook = execute(path)
    notebook.metadata.language_info = {"name": "python"}
    for cell in notebook.cells:
        for output in cell.get("outputs", []):
            # A picture's HTML holds its still image, so the SVG beside it would only add bulk.
            if "text/html" in output.get("data", {}):
                output.data.pop("image/svg+xml", None)
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:] or NOTEBOOKS):
        refresh(path)
        print(f"{path.name}: {path.stat().st_size / 1000:.0f} kB")
