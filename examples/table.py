"""Reading one column of a CSV file in order of date, however a spreadsheet saved it."""

import re
import sys
import tempfile
import unicodedata
from collections.abc import Callable
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
from readers import read_text

# Dates are matched after their separators have become spaces, and month names have been cut short.
DAYS = ["%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %b %Y", "%b %d %Y", "%Y %b %d"]
CLOCKS = ["", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p"]
LAYOUTS = ["%Y %m", "%m %Y", "%b %Y", "%Y %b", *(day + clock for day in DAYS for clock in CLOCKS)]

Reader = Callable[[str], Any]


def read_column(
    path: Path,
    column: str,
    encoding: str = "utf-8",
    date_column: str | None = None,
    date_format: str | None = None,
    decimal: str | None = None,
) -> tuple[list[Any], np.ndarray]:
    """The dates (or whole numbers, such as years) and the values of a column, oldest first."""
    text = read_text(path, encoding)
    columns = named_columns(path, rows_of(path, text), column)
    cells = columns.pop(column.strip().casefold())
    readers = date_readers(date_format)
    labels = date_cells(path, columns, date_column, readers)
    for label, cell in zip(labels, cells):
        if not label or not cell:
            lack = f"{column} is empty at {label!r}" if label else f"{cell!r} has no date"
            sys.exit(f"{path}: {lack}. Fill in the cell, or remove the row.")

    found, misfit = readings(labels, readers)
    if not found:
        kind = "a date like those above it" if misfit else "a date"
        sys.exit(
            f"{path}: cannot read {labels[misfit]!r} as {kind}. "
            "Correct or remove its row, or give --date-format, such as %d/%m/%y."
        )
    # Read the wrong way round, the first days of months are the first days of Januaries.
    found = [dates for dates in found if first_gap(sorted(dates)) is None] or found
    if len(found) > 1:
        sys.exit(
            f"{path}: {labels[first_difference(found)]!r} may have its day or its month first. "
            "Give --date-format, such as %d/%m/%Y."
        )
    order = sorted(range(len(labels)), key=found[0].__getitem__)
    dates = [found[0][row] for row in order]
    for row, (before, after) in zip(order, pairwise(dates)):
        if before == after:
            sys.exit(f"{path} has two rows for {labels[row]!r}. Keep one row for each date.")
    if (gap := first_gap(dates)) is not None:
        print(
            f"Warning: {path} is unevenly spaced, first from {labels[order[gap]]!r} to "
            f"{labels[order[gap + 1]]!r}. Each row counts as one step.",
            file=sys.stderr,
        )
    # Spreadsheets that write decimal commas part their cells with semicolons or tabs.
    if decimal is None and not re.search("[;\t]", text) and "," not in "".join(cells):
        decimal = "."
    return dates, numbers(path, cells, labels, decimal)[order]


def rows_of(path: Path, text: str) -> list[list[str]]:
    """The rows that hold anything, as text. DuckDB finds the delimiter and the quoting."""
    # It reads a copy, because it takes a path for a pattern or a URL, and knows few encodings.
    with tempfile.TemporaryDirectory() as folder, duckdb.connect() as database:
        copy = Path(folder, "table.csv")
        copy.write_text(text, "utf-8")
        try:
            # In parallel, it cannot both pad short rows and read line breaks within cells.
            table = database.read_csv(
                str(copy), header=False, all_varchar=True, null_padding=True, parallel=False
            )
            rows = [[(cell or "").strip() for cell in row] for row in table.fetchall()]
        except duckdb.Error as error:
            cause = str(error).splitlines()[0].replace(str(copy), str(path))
            sys.exit(f"{path} is not a CSV table; check its quotes and delimiters. {cause}")
    return [row for row in rows if any(row)]


def named_columns(path: Path, rows: list[list[str]], column: str) -> dict[str, list[str]]:
    """The cells under each name in the header: the row, below any title, that names `column`."""
    wanted = column.strip().casefold()
    wide = [row for row in rows if sum(map(bool, row)) > 1]
    if not wide:
        sys.exit(f"{path} has only one column. It needs dates, and values beside them.")
    header = next((row for row in wide if wanted in map(str.casefold, row)), None)
    if header is None:
        sys.exit(f"{path} has no header that names {column!r}. It starts with {wide[0]}.")
    names = [name.casefold() for name in header]
    if names.count(wanted) > 1:
        sys.exit(f"{path} has two columns named {column!r}. Rename one.")
    body = rows[rows.index(header) + 1 :]
    if not body:
        sys.exit(f"{path} has no rows below its header.")
    width = max(place for place, name in enumerate(names, 1) if name)
    for row in body:
        if any(row[width:]):
            sys.exit(
                f"{path}: the row {row} has more cells than the header. Name every column, and "
                "put quotes around cells that hold the delimiter."
            )
    return {name: list(cells) for name, cells in zip(names, zip(*body)) if name}


def date_cells(
    path: Path, columns: dict[str, list[str]], name: str | None, readers: list[Reader]
) -> list[str]:
    """The column called `name`; else the only other one, or the only one that starts as dates."""
    if name is not None:
        names = [each for each in columns if each == name.strip().casefold()]
    else:
        firsts = {each: readings(cells[:1], readers)[0] for each, cells in columns.items()}
        names = [each for each, found in firsts.items() if found]
        dated = [each for each in names if isinstance(firsts[each][0][0], datetime)]
        names = dated or names or list(columns)
        if len(names) > 1 and not any(firsts.values()):
            sys.exit(
                f"{path}: no date in the first row, {[cells[0] for cells in columns.values()]}. "
                "Remove it if it holds units, or give --date-column and --date-format."
            )
    if len(names) != 1:
        sys.exit(f"{path}: say which of {list(columns)} holds the dates, with --date-column.")
    return columns[names[0]]


def date_readers(date_format: str | None) -> list[Reader]:
    """Functions that each read one spelling of dates, and raise ValueError at any other."""

    def universal(date: datetime) -> datetime:
        return date.astimezone(UTC).replace(tzinfo=None) if date.tzinfo else date

    def by_layout(layout: str) -> Reader:
        def read(cell: str) -> datetime:
            if re.fullmatch(r"\d+[.,]\d+", cell) and not re.fullmatch(r"\d\d\.\d{4}", cell):
                raise ValueError("a number with decimals")
            cell = re.sub(r"([A-Za-z]{3})[a-z]+", r"\1", cell)
            return datetime.strptime(re.sub(r"[-/.,\s年月日]+", " ", cell).strip(), layout)

        return read

    def whole_number(cell: str) -> int:
        if len(cell) == 8:  # such as 20240131
            raise ValueError("an ISO date")
        return int(cell.removesuffix(".0"))

    if date_format:
        return [lambda cell: universal(datetime.strptime(cell, date_format))]
    return [
        lambda cell: universal(datetime.fromisoformat(cell)),
        whole_number,
        *map(by_layout, LAYOUTS),
    ]


def numbers(path: Path, cells: list[str], labels: list[str], decimal: str | None) -> np.ndarray:
    """The cells' values, with whichever decimal mark fits them all."""

    def by_mark(mark: str) -> Reader:
        group = "[ '’.]" if mark == "," else "[ '’,]"
        pattern = rf"[-+]?(\d*|[1-9]\d?\d?({group}\d{{3}})+)([{mark}]\d*)?([eE][-+]?\d\d?)?"

        def read(cell: str) -> float:
            cell = unicodedata.normalize("NFKC", cell).replace("−", "-")
            cell = re.sub(r"^\((.+)\)$|^(.+)-$", r"-\1\2", cell)  # accountants write (5) and 5-
            if not re.fullmatch(pattern, cell):
                raise ValueError("not a number")
            return float(re.sub(group, "", cell).replace(mark, "."))

        return read

    found, misfit = readings(cells, [by_mark(mark) for mark in decimal or ".,"])
    if not found:
        sys.exit(
            f"{path}: cannot read {cells[misfit]!r}, at {labels[misfit]!r}, as a number. Use plain "
            "numbers with one decimal mark, and fill in or remove missing values."
        )
    if len(found) > 1:
        sys.exit(
            f"{path}: the mark in {cells[first_difference(found)]!r} may set off decimals or "
            "thousands. Give the decimal mark, with --decimal."
        )
    return np.array(found[0])


def readings(cells: list[str], readers: list[Reader]) -> tuple[list[list[Any]], int]:
    """The distinct results of readers that fit every cell, and the last cell where one failed."""
    found, misfit = [], 0
    for read in readers:
        values = []
        try:
            for cell in cells:
                values.append(read(cell))
        except ValueError:
            misfit = max(misfit, len(values))
            continue
        if values not in found:
            found.append(values)
    return found, misfit


def first_difference(found: list[list[Any]]) -> int:
    """The first cell that two readings disagree on."""
    return next(row for row, (one, other) in enumerate(zip(*found[:2])) if one != other)


def first_gap(dates: list[Any]) -> int | None:
    """The first step that is unlike the usual one, by more than months differ in length."""
    steps = [after - before for before, after in pairwise(dates)]
    usual = sorted(steps)[len(steps) // 2] if steps else 0
    return next((row for row, step in enumerate(steps) if abs(step - usual) > usual / 8), None)
