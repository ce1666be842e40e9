from datetime import datetime

import pytest
from table import read_column

DATES = [datetime(2020 + n // 12, n % 12 + 1, 1) for n in range(14)]
VALUES = [990.5 + 2 * n for n in range(13)] + [-0.25]


def lines(date="%Y-%m", number=str, row="{},{}"):
    body = [row.format(day.strftime(date), number(value)) for day, value in zip(DATES, VALUES)]
    return [row.format("Month", "Sales"), *body]


def german(value):
    return f"{value:,}".translate(str.maketrans(",.", ".,"))


def changed(row):
    return [*CLEAN[:3], row, *CLEAN[4:]]


CLEAN = lines()
SAME = {
    "clean": CLEAN,
    "semicolons and decimal commas": lines("%d.%m.%Y", german, "{};{}"),
    "tabs": lines(row="{}\t{}"),
    "quoted thousands": lines(number="{:,}".format, row='"{}","{}"'),
    "spaces": lines(row=" {} , {} "),
    "minus sign": lines(number=lambda value: str(value).replace("-", "−")),
    "brackets": [*CLEAN[:-1], "2021-02,(0.25)"],
    "trailing minus": [*CLEAN[:-1], "2021-02,0.25-"],
    "notes of two lines": lines(row='{},"a\nnote",{}'),
    "byte-order mark": ["\ufeff" + CLEAN[0], *CLEAN[1:]],
    "title": ["Sales", "", *CLEAN],
    "title with empty cells": ["Report,", ",", *CLEAN],
    "separator hint": ["sep=;", *lines(row="{};{}")],
    "empty rows": [*CLEAN[:5], "", ",", *CLEAN[5:], ",", ""],
    "newest first": [CLEAN[0], *CLEAN[:0:-1]],
    "dates last": lines(row="{1},{0}"),
    "row numbers": [f"{n or 'id'},{row}" for n, row in enumerate([CLEAN[0], *CLEAN[:0:-1]])],
    "month first": lines("%m/%d/%Y"),
    "day first": lines("%d/%m/%Y %H:%M"),
    "month names": lines("%B %Y"),
    "short month names": lines("%d-%b-%Y"),
    "Japanese": lines("%Y年%m月"),
    "compact": lines("%Y%m%d"),
    "time zone": lines("%Y-%m-%dT09:00+09:00"),
}


@pytest.fixture
def read(tmp_path):
    def read(rows, **options):
        path = tmp_path / "sales [1].csv"
        path.write_bytes("\r\n".join(rows).encode(options.get("encoding", "utf-8")))
        dates, values = read_column(path, "sales", **options)
        return dates, values.tolist()

    return read


@pytest.mark.parametrize("form", SAME)
def test_forms_that_give_the_clean_result(read, form, capsys):
    assert read(SAME[form]) == (DATES, VALUES)
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (changed("2020-03,"), "sales is empty at '2020-03'"),
        (changed("2020-03"), "sales is empty at '2020-03'"),
        ([CLEAN[0], "2020-01,", *CLEAN[2:]], "sales is empty at '2020-01'"),
        (changed(",5"), "'5' has no date"),
        (changed("2020-03,NaN"), "'NaN', at '2020-03'"),
        (changed("2020-03,1e999"), "'1e999', at '2020-03'"),
        (changed("2020-03,-"), "'-', at '2020-03'"),
        (changed("2020-03,994,5"), "more cells than the header"),
        (changed("2020-13,5"), "cannot read '2020-13' as a date"),
        (changed("2020-02,5"), "two rows for '2020-02'"),
        ([*CLEAN, "Total,5"], "cannot read 'Total'"),
        (lines("%b-%y"), "--date-format"),
        (CLEAN[1:], "no header that names 'sales'"),
        (CLEAN[:1], "no rows below"),
        (["Sales", "1", "2"], "only one column"),
        (["Month,Sales,Sales", "1,2,3"], "two columns named"),
    ],
)
def test_a_bad_table_gets_its_cause(read, rows, cause):
    with pytest.raises(SystemExit, match=cause):
        read(rows)


@pytest.mark.parametrize(
    ("rows", "option", "values"),
    [
        (["Day,Sales", "01/02/2024,1", "02/01/2024,2"], {"date_format": "%d/%m/%Y"}, [2, 1]),
        (["Year;Sales", "2001;1.234", "2002;987"], {"decimal": ","}, [1234, 987]),
        (["Rank,Year,Sales", "1,2002,5", "2,2001,6"], {"date_column": "Year"}, [6, 5]),
        (["Année,Sales", "2001,1.234"], {"encoding": "cp1252"}, [1.234]),
    ],
)
def test_what_cannot_be_told_takes_an_option(read, tmp_path, rows, option, values):
    assert read(rows, **option)[1] == values
    with pytest.raises(SystemExit, match="--" + next(iter(option)).replace("_", "-")):
        read_column(tmp_path / "sales [1].csv", "Sales")


def test_a_missing_row_gets_a_warning(read, capsys):
    assert read(changed(""))[1] == VALUES[:2] + VALUES[3:]
    assert "from '2020-02' to '2020-04'" in capsys.readouterr().err


def test_years_stand_for_dates(read):
    assert read(["Year,Sales", "2002.0,5", "2001,6"]) == ([2001, 2002], [6, 5])


def test_a_row_of_units_is_shown(tmp_path):
    path = tmp_path / "units.csv"
    path.write_text("Date,Shop,Sales\nday,name,EUR\n2024-01-05,a,1\n")
    with pytest.raises(SystemExit, match=r"no date in the first row, \['day', 'name'\]"):
        read_column(path, "Sales")
