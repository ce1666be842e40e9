"""What `gradcheck` found, as data and as a table."""

from __future__ import annotations

import html
import textwrap
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field

from tinygrad_seq.autograd.place import Line


@dataclass(frozen=True)
class Cause:
    """One reason for a mismatch.

    Attributes:
        kind: "rule", "detach", "no_grad", "clip_gradient", "escape", "compiler" or "kink".
        operation: the operation's name; for an escape, "numpy" or "item".
        line: the user's line.
        step: a time step at which it happened, inside a scan.
        rule: for a `Function` at fault, where its `backward` is defined, with all of its text.
    """

    kind: str
    operation: str
    line: Line
    step: int | None
    text: str
    rule: Line | None = None

    @property
    def place(self) -> str:
        """The operation, the time step and the line, in words."""
        when = "" if self.step is None else f", time step {self.step},"
        return f"{self.operation}{when} at {self.line}"


def distinct(causes: Iterable[Cause]) -> list[Cause]:
    """One cause for each operation and line."""
    return list({(each.kind, each.operation, each.line): each for each in causes}.values())


@dataclass(frozen=True)
class Row:
    """The check of one tensor.

    Attributes:
        status: "ok", "kink", "unresolved", "unused" or "WRONG".
        method: how many entries or random directions were compared, and whether only on
            the first steps.
        error: the largest relative difference, among derivatives well clear of rounding.
        entry: the index of the entry that is wrong, or that sits on a kink.
        analytic, numerical: the two derivatives of a wrong entry, if they can be measured.
    """

    name: str
    shape: tuple[int, ...]
    order: int
    status: str
    method: str
    error: float | None = None
    entry: tuple[int, ...] | None = None
    analytic: float | None = None
    numerical: float | None = None

    @property
    def place(self) -> str:
        """The name, with the entry's index."""
        return f"{self.name}{list(self.entry)}" if self.entry else self.name


_NOTES = {
    "kink": "kink: the function has a corner or a jump here, as relu has at 0, so it has no one "
    "derivative. The gradient is right at a random point nearby.",
    "unresolved": "unresolved: finite differences cannot measure all of this gradient, because the "
    "recurrence is chaotic, or the gradient is zero or lost in rounding.",
    "unused": "unused: the outputs do not depend on it, or it cannot vary, as a mask cannot.",
}


@dataclass(repr=False)
class Report:
    """The result of `gradcheck`. It shows as a table, in a terminal and in a notebook.

    Attributes:
        rows: one for each tensor and order of derivative.
        causes: after a mismatch, what explains it.
        forward_mode: "ok", "WRONG", or "not checked", with the reason.
    """

    rows: list[Row] = field(default_factory=list)
    causes: list[Cause] = field(default_factory=list)
    forward_mode: str = "not checked"

    @property
    def passed(self) -> bool:
        """Whether every gradient was right."""
        return self.forward_mode != "WRONG" and all(row.status != "WRONG" for row in self.rows)

    @property
    def kinks(self) -> list[Row]:
        """The rows of the tensors that sit on a kink."""
        return [row for row in self.rows if row.status == "kink"]

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        table = self._table()
        widths = [max(map(_width, column)) for column in zip(*table)]
        lines = [
            "  ".join(cell + " " * (width - _width(cell)) for cell, width in zip(cells, widths))
            for cells in table
        ]
        lines.insert(1, "  ".join("-" * width for width in widths))
        parts = [self._headline(), "\n".join(line.rstrip() for line in lines)]
        for cause in self.causes:
            parts.append(f"Cause: {cause.place}\n  {cause.text}")
            if cause.rule:
                source = textwrap.indent(cause.rule.text, "    ")
                parts[-1] += f"\n  The rule is at {cause.rule.place}\n{source}".rstrip()
        return "\n\n".join(parts + self._notes())

    def _repr_html_(self) -> str:
        def cells(tag: str, texts: list[str]) -> str:
            style = "text-align:left;padding:.25em .8em;white-space:nowrap"
            return "".join(f'<{tag} style="{style}">{html.escape(text)}</{tag}>' for text in texts)

        header, *body = self._table()
        # Translucent, so that it reads on light and dark themes.
        marked = ' style="font-weight:bold;background:rgba(230,120,0,.25)"'
        rows = "".join(
            f"<tr{marked if row.status == 'WRONG' else ''}>{cells('td', texts)}</tr>"
            for row, texts in zip(self.rows, body)
        )
        causes = "".join(map(_cause_as_html, self.causes))
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self._notes())
        # The classes keep a notebook from reading dollar signs in names as mathematics.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"<p><b>{html.escape(self._headline())}</b></p>"
            '<table style="border-collapse:collapse;margin-left:0">'
            f"<thead><tr>{cells('th', header)}</tr></thead><tbody>{rows}</tbody></table>"
            f"{causes}{notes}</div>"
        )

    def _headline(self) -> str:
        wrong = [row for row in self.rows if row.status == "WRONG"]
        if self.forward_mode == "WRONG":
            return "gradcheck failed: the gradients are right, but forward mode (ts.jvp) is not."
        if not wrong:
            count = sum(row.order == 1 and row.status != "unused" for row in self.rows)
            return f"gradcheck passed: {count} tensor{'s' * (count != 1)}, in float64."
        row = next((row for row in wrong if row.analytic is not None), wrong[0])
        what = "gradient" if row.order == 1 else f"derivative of order {row.order}"
        if row.analytic is None:
            return (
                f"gradcheck failed: the {what} for {row.name} is too small or too chaotic to "
                "measure, but a step on its way is wrong."
            )
        along = " along a random direction" if row.entry is None else ""
        return (
            f"gradcheck failed: the {what} for {row.place}{along} is {row.analytic:.7g}, but "
            f"finite differences give {row.numerical:.7g}."
        )

    def _table(self) -> list[list[str]]:
        header = "tensor", "shape", "order", "compared", "error", "result"
        table = [[*header, "entry", "backward", "differences"]]
        for row in self.rows:
            error = "" if row.error is None else f"{row.error:.0e}"
            entry = str(list(row.entry)) if row.entry else ""
            numbers = ["" if n is None else f"{n:.7g}" for n in (row.analytic, row.numerical)]
            start = row.name, str(row.shape), str(row.order), row.method
            table.append([*start, error, row.status, entry, *numbers])
        columns = [column for column in zip(*table) if set(column[1:]) - {""}]
        if all(row.order == 1 for row in self.rows):
            columns = [column for column in columns if column[0] != "order"]
        return [list(cells) for cells in zip(*columns)]

    def _notes(self) -> list[str]:
        statuses = {row.status for row in self.rows}
        notes = [note for status, note in _NOTES.items() if status in statuses]
        if self.passed and "unresolved" in statuses:
            notes.append(
                "Each operation's rule was checked alone instead, and is right, and no gradient is "
                "lost on the way."
            )
        if self.passed:
            notes.append(f"Forward mode is {self.forward_mode}.")
        if not self.passed:
            notes.append("Several outputs count as one sum, with a random weight for each entry.")
        if not self.passed and not self.causes:
            notes.append(
                "Each operation's rule is right, and no cut in the graph was found. Look for a "
                "value that leaves the graph, or for state that changes from call to call."
            )
        return notes


def _cause_as_html(cause: Cause) -> str:
    place, text = html.escape(cause.place), html.escape(cause.text)
    markup = f"<p><b>Cause:</b> <code>{place}</code><br>{text}</p>"
    if cause.rule:
        place, source = html.escape(cause.rule.place), html.escape(cause.rule.text)
        markup += f"<p>The rule is at <code>{place}</code></p>"
        markup += f'<pre style="margin:0 2em 1em">{source}</pre>'
    return markup


def _width(text: str) -> int:
    """Columns in a terminal, where Japanese characters take two."""
    return sum(1 + (unicodedata.east_asian_width(character) in "WF") for character in text)


class GradcheckError(AssertionError):
    """A gradient is wrong, or could not be checked.

    Attributes:
        report: the table and the causes; None if the check could not start.
    """

    def __init__(self, message: str, report: Report | None = None) -> None:
        super().__init__(message)
        self.report = report
