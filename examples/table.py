"""Reading one column of a CSV file in order of time, however a spreadsheet saved it."""

import re
import sys
import tempfile
import unicodedata
from itertools import pairwise
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
from readers import read_text

# Left to itself, DuckDB settles on one reading of 01/02/03, so it is asked for each in turn.
DAYS = ["%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %b %Y", "%b %d %Y", "%Y %b %d", "%Y%m%d"]
DAYS += ["%a %d %b %Y", "%a %b %d %Y"]
CLOCKS = ["", " %H", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p"]
LAYOUTS = ["%Y %m", "%m %Y", "%b %Y", "%Y %b", *(day + clock for day in DAYS for clock in CLOCKS)]
SPACED = r"trim(regexp_replace(regexp_replace(cell, '([A-Za-z]{3})[A-Za-z]+', '\1', 'g'), "
SPACED += r"'[-/.,\s年月日]+', ' ', 'g'))"  # 31 January, 2024 becomes 31 Jan 2024

MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
LIKE_DATE = rf"\d{{4}}[-/年qw]|\d+([-/.])\d\d?\1\d|\d+\W*{MONTH}|.*\b{MONTH}\W*\d|"
LIKE_DATE += r"(\d\d?[-/]|[01]\d\.)(19|20)\d\d$|(19|20)\d\d[01]\d[0-3]\d"
LIKE_TIME = rf"{MONTH}$|\d{{3,4}}(19|20)\d\d$|(?![-+]?[\d.,]+(e[-+]?\d+)?$).*\d"  # but no number
TIME_NAME = r"(.*[^a-z])?(dat[eu]|time|year|quarter|month|week|day|hour|period)"
WHOLE = r"(?!\d{8}$)-?\d+(\.0)?$"  # eight digits are a date, in some order
REMEDY = "name the time columns, as in --date-column date,time; or give --file-order."


def read_column(
    path: Path,
    column: str,
    encoding: str = "utf-8",
    date_column: str | None = None,
    date_format: str | None = None,
    decimal: str | None = None,
    file_order: bool = False,
) -> tuple[list[Any], np.ndarray]:
    """The dates (or whole numbers, such as years) and the values of a column, oldest first."""
    text = read_text(path, encoding)
    columns = named_columns(path, text, column)
    cells = columns.pop(column.strip().casefold())
    names = [] if file_order else time_columns(path, columns, date_column)
    if date_format and not (names or file_order):
        sys.exit(f"{path} has no column that looks like time. For --date-format, {REMEDY}")
    times = [columns[name] for name in names] or [[f"row {n + 1}" for n in range(len(cells))]]
    labels = [" ".join(parts) for parts in zip(*times)]
    for label, cell, *parts in zip(labels, cells, *times):
        if not (cell and all(parts)):
            lack = f"{cell!r} has no date" if cell else f"{column} is empty at {label!r}"
            sys.exit(f"{path}: {lack}. Fill in the cell, or remove the row.")

    dates = dates_of(path, names, labels, date_format) if names else range(1, len(cells) + 1)
    dates, labels, cells = map(list, zip(*sorted(zip(dates, labels, cells))))
    if twice := [label for label, one, other in zip(labels, dates, dates[1:]) if one == other]:
        sys.exit(f"{path} has two rows for {twice[0]!r}. Keep one for each date; {REMEDY}")
    for row in gaps(dates)[:1]:
        gap = f"first from {labels[row]!r} to {labels[row + 1]!r}. Each row counts as one step."
        print(f"Warning: {path} is unevenly spaced, {gap}", file=sys.stderr)
    # Spreadsheets that write decimal commas part their cells with semicolons or tabs.
    if decimal is None and not re.search("[;\t]", text) and "," not in "".join(cells):
        decimal = "."
    return dates, numbers(path, cells, labels, decimal)


def named_columns(path: Path, text: str, column: str) -> dict[str, list[str]]:
    """The cells under each name in the header: the row, below any title, that names `column`."""
    # DuckDB reads a copy, because it takes a path for a pattern or a URL, and knows few encodings.
    with tempfile.TemporaryDirectory() as folder, duckdb.connect() as database:
        (copy := Path(folder, "table.csv")).write_text(text.rstrip("\n"), "utf-8")
        try:  # in parallel, it cannot both pad short rows and read line breaks within cells
            table = database.read_csv(
                str(copy), header=False, all_varchar=True, null_padding=True, parallel=False
            ).fetchall()
        except duckdb.Error as error:
            cause = str(error).splitlines()[0].replace(str(copy), str(path))
            sys.exit(f"{path} is not a CSV table; check its quotes and delimiters. {cause}")
    rows = [[(cell or "").strip() for cell in row] for row in table]
    wanted = column.strip().casefold()
    headers = [row for row in rows if wanted in map(str.casefold, row)]
    if not headers:
        sys.exit(f"{path} has no header that names {column!r}. It starts with {rows[:3]}.")
    header = max(headers, key=lambda row: len(np.trim_zeros(list(map(bool, row)), "b")))
    names = [name.casefold() or f"column {place}" for place, name in enumerate(header, 1)]
    if names.count(wanted) > 1:
        sys.exit(f"{path} has two columns named {column!r}. Rename one.")
    width = max(place for place, name in enumerate(header, 1) if name)
    # In a table of one column, an empty row is a missing value.
    body = [row for row in rows[rows.index(header) + 1 :] if any(row) or width == 1]
    if not body:
        sys.exit(f"{path} has no rows below its header.")
    if long := [row for row in body if any(row[width:])]:
        remedy = "Name every column, and put quotes around cells that hold the delimiter."
        sys.exit(f"{path}: the row {long[0]} has more cells than the header. {remedy}")
    columns = zip(names, map(list, zip(*body)))
    return {name: cells for name, cells in columns if any(cells) or name == wanted}


def time_columns(path: Path, columns: dict[str, list[str]], given: str | None) -> list[str]:
    """The columns that the user names, or else the one that looks like time, if there is one."""
    if given is not None:
        given = given.strip().casefold()
        names = [given] if given in columns else [name.strip() for name in given.split(",")]
        if not set(names) <= set(columns):
            sys.exit(f"{path}: --date-column expected some of {list(columns)}, but got {given!r}.")
        return names

    def like(pattern: str, cells: list[str]) -> bool:
        return sum(bool(re.match(pattern, cell, re.IGNORECASE)) for cell in cells) > len(cells) / 2

    whole = {
        name: np.array(cells, float)
        for name, cells in columns.items()
        if all(re.match(WHOLE, cell) for cell in cells)
    }
    rising = [name for name in whole if (np.diff(whole[name]) > 0).all()]
    falling = [name for name in whole if (np.diff(whole[name]) < 0).all()]
    counters = [name for name in whole if np.ptp(whole[name]) and not gaps(sorted(whole[name]))]
    names = (  # from the surest sign to the least
        [name for name, cells in columns.items() if like(LIKE_DATE, cells)]
        or [name for name in columns if like(TIME_NAME, [name]) or like(LIKE_TIME, columns[name])]
        or [name for name in whole if name in falling + counters and name not in rising]
        or [name for name in rising if name in counters][-1:]
        or [name for name in columns if name == "column 1"]  # the index, as pandas saves it
    )
    # Whole numbers may be a measurement, so only years and day numbers may reorder the rows.
    dated = [name for name in ("year", "date") if name in whole and whole[name].max() < 100_000]
    if len(names) > 1 or (names and names[0] in set(whole) - {*rising, *dated}):
        sys.exit(f"{path}: {names} may hold the time. To say so, {REMEDY}")
    return names


def dates_of(path: Path, names: list[str], labels: list[str], layout: str | None) -> list[Any]:
    """The times that the labels stand for, in the one spelling that fits them all."""
    if not layout and all(re.match(WHOLE, label) for label in labels):
        return [int(float(label)) for label in labels]
    casts = [f"try_strptime({SPACED}, '{each}')" for each in LAYOUTS]
    casts.append("try_cast(cell as timestamptz)::timestamp")
    if layout:
        casts = [f"try_strptime(cell, {duckdb.ConstantExpression(layout)})::timestamp"]
    found, misfit = readings(labels, [f"if(year({c}) >= 1000, {c}, null)" for c in casts])
    if not found and "month" not in names and all(re.match(r"\d+ \d+$", each) for each in labels):
        keys = np.array([label.split() for label in labels], int)  # such as year,week
        return (np.unique(keys, axis=0, return_inverse=True)[1].ravel() + 1).tolist()
    if not found:
        sys.exit(
            f"{path}: cannot read {labels[misfit]!r}, in {','.join(names)}, as a date. Correct or "
            f"remove its row; give --date-format, such as %d/%m/%y; {REMEDY}"
        )
    # Read the wrong way round, the first days of months are the first days of Januaries.
    found = [dates for dates in found if not gaps(sorted(dates))] or found
    doubt = "may have its day or its month first. Give --date-format, such as %d/%m/%Y."
    return only(path, labels, found, doubt)


def numbers(path: Path, cells: list[str], labels: list[str], decimal: str | None) -> np.ndarray:
    """The cells' values, with whichever decimal mark fits them all."""
    plain = [unicodedata.normalize("NFKC", cell).replace("−", "-") for cell in cells]
    plain = [re.sub(r"^\((.+)\)$|^(.+)-$", r"-\1\2", cell) for cell in plain]  # (5) and 5- are −5
    casts = []
    for mark in decimal or ".,":
        group = "[ ''’.]" if mark == "," else "[ ''’,]"
        pattern = rf"[-+]?(\d*|[1-9]\d?\d?({group}\d{{3}})+)([{mark}]\d*)?([eE][-+]?\d\d?)?"
        digits = f"replace(regexp_replace(cell, '{group}', '', 'g'), ',', '.')"
        casts.append(
            f"if(regexp_full_match(cell, '{pattern}'), try_cast({digits} as double), null)"
        )
    found, misfit = readings(plain, casts)
    if not found:
        sys.exit(
            f"{path}: cannot read {cells[misfit]!r}, at {labels[misfit]!r}, as a number. Use plain "
            "numbers with one decimal mark, and fill in or remove missing values."
        )
    doubt = "may have a mark for decimals or for thousands. Give the decimal mark, with --decimal."
    return np.array(only(path, cells, found, doubt))


def readings(cells: list[str], casts: list[str]) -> tuple[list[list[Any]], int]:
    """The results of the SQL casts that fit every cell, and the cell where the best other fails."""
    lists = ", ".join(f"list_transform(cells, lambda cell: {cast})" for cast in casts)
    query = f"set TimeZone = 'UTC'; select {lists} from (select ? as cells)"
    with duckdb.connect() as database:
        try:
            (results,) = database.execute(query, [cells]).fetchall()
        except duckdb.InvalidInputException as error:
            sys.exit(f"Correct the --date-format. {str(error).splitlines()[0]}")
    best = min(results, key=lambda values: values.count(None))
    return [values for values in results if None not in values], [*best, None].index(None)


def only(path: Path, cells: list[str], found: list[list[Any]], doubt: str) -> list[Any]:
    """The one reading of the cells. If there are several, stop at a cell where they differ."""
    for cell, *values in zip(cells, *found):
        if len(set(values)) > 1:
            sys.exit(f"{path}: {cell!r} {doubt}")
    return found[0]


def gaps(dates: list[Any]) -> list[int]:
    """The steps that are unlike the usual one, by more than months differ in length."""
    steps = [after - before for before, after in pairwise(dates)]
    usual = sorted(steps)[len(steps) // 2] if steps else 0
    return [row for row, step in enumerate(steps) if abs(step - usual) > usual / 8]
