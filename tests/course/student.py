"""Running a notebook in a kernel, and then running it again from a cell that has been edited."""

from contextlib import contextmanager

import nbformat
from nbclient import NotebookClient

from notebooks.refresh import require_no_warnings
from tests.course.claims import CLAIMS
from tests.course.exercises import EXERCISES, FOLDER


class Student:
    """Has run the notebook once, checking its claims on the way.

    Attributes:
        cells: the notebook's cells, with the outputs of that run.
    """

    def __init__(self, client, number):
        self._client, self._number, self.cells = client, number, list(client.nb.cells)
        self._code = [cell for cell in self.cells if cell.cell_type == "code"]
        self._sources = [cell.source for cell in self._code]
        self._run("import tests.course.claims as _claims, tests.course.exercises as _exercises")
        claims = [(self._only_cell_with(text), check) for text, check in CLAIMS[number]]
        for index, cell in enumerate(self._code):
            cell.outputs = self._run(cell.source)
            for check in (check for after, check in claims if after == index):
                self._run(f"_claims.call(_claims.{check.__name__}, globals())")
        self._run("_at_the_end = dict(globals())")

    def do_exercise(self, position):
        edits, new_cell, check = EXERCISES[self._number][position]
        sources = [*self._sources, new_cell or ""]
        for old, new in edits.items():
            index = self._only_cell_with(old)
            sources[index] = sources[index].replace(old, new)
        first = min(map(self._only_cell_with, edits), default=len(self._sources))
        self._run("globals().update(_at_the_end)")  # this undoes the exercise before
        for index, source in enumerate(sources[first:], first):
            outputs = self._run(source)
            if index < len(self._sources):
                assert _kinds(outputs) == _kinds(self._code[index].outputs), source
        self._run(f"_claims.call(_exercises.{check.__name__}, globals())")

    def _only_cell_with(self, text):
        indices = [index for index, source in enumerate(self._sources) if text in source]
        assert len(indices) == 1, text
        return indices[0]

    def _run(self, source):
        cell = self._client.execute_cell(nbformat.v4.new_code_cell(source), 0, store_history=False)
        require_no_warnings(cell)
        return cell.outputs


def _kinds(outputs):
    """What sort of picture, table or text each output is."""
    return [sorted(output.get("data", ())) for output in outputs if "data" in output]


@contextmanager
def studying(number):
    (path,) = FOLDER.glob(f"{number}_*.ipynb")
    place = {"metadata": {"path": str(FOLDER.parent)}}  # so that the kernel can import the tests
    client = NotebookClient(nbformat.read(path, as_version=4), timeout=300, resources=place)
    with client.setup_kernel():
        yield Student(client, number)
