"""The name of a value, in text and in LaTeX. Users' words enter the LaTeX only through here."""

from __future__ import annotations

import re
import unicodedata
from dataclasses import dataclass

ACCENTS = {"tilde": "\u0303", "hat": "\u0302", "bar": "\u0304"}
# δ marks a gradient, and σ is the sigmoid.
GREEK = dict(zip(["alpha", "beta", "gamma", "eta", "theta", "mu", "tau", "phi"], "αβγηθμτφ"))

SUBSCRIPTS = str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉")

_SPECIAL = {character: "\\" + character for character in "#$%&_{} "}
_SPECIAL |= {"\\": r"\backslash ", "^": r"\wedge ", "~": r"\sim ", "<": "{<}", ">": "{>}"}


@dataclass
class Symbol:
    """A name such as `gate.W` or `c_tilde`, with its marks.

    Attributes:
        step: 0 for a value of this time step, −1 for one of the last, and None if it has no time.
        is_gradient: it stands for the gradient of the named value.
        from_next_step: it is only that share of the gradient which the next step sends back.
    """

    name: str
    step: int | None = None
    is_gradient: bool = False
    from_next_step: bool = False

    def gradient(self, from_next_step: bool = False) -> Symbol:
        return Symbol(self.name, self.step, True, from_next_step)

    @property
    def text(self) -> str:
        module, words, primes = self._parts()
        name = "_".join(GREEK.get(word, word) + ACCENTS.get(accent, "") for word, accent in words)
        name = re.sub(r"_(\d+)$", lambda number: number[1].translate(SUBSCRIPTS), name)
        name = unicodedata.normalize("NFC", f"{module}.{name}" if module else name) + primes
        if not re.fullmatch(r"(?!\d)[\w.]+′*", self.name):  # or it would read as a formula
            name = repr(self.name)
        return "δ" * self.is_gradient + name + "₋₁" * (self.step == -1) + "⁺" * self.from_next_step

    @property
    def latex(self) -> str:
        module, words, primes = self._parts()
        stem, *below = (_accented(word, accent) for word, accent in words)
        below += {None: [], 0: ["t"], -1: ["t-1"]}[self.step]
        above = [r"\prime" * len(primes), upright(module), "+" * self.from_next_step]
        scripts = [("_", ",".join(below)), ("^", " ".join(filter(None, above)))]
        marks = "".join(f"{mark}{{{script}}}" for mark, script in scripts if script)
        return r"\delta " * self.is_gradient + stem + marks

    def _parts(self) -> tuple[str, list[tuple[str, str]], str]:
        """The module's path, the words with their accents, and the primes."""
        name = self.name.rstrip("′")
        primes = self.name[len(name) :]
        module, _, last = name.rpartition(".")
        if not re.fullmatch(r"[^\W\d_][^\W_]*(_[^\W_]+)*", last):
            return "", [(name, "")], primes
        words: list[tuple[str, str]] = []
        for word in last.split("_"):
            if word in ACCENTS and words and not words[-1][1]:
                words[-1] = words[-1][0], word
            else:
                words.append((word, ""))
        return module, words, primes


def _accented(word: str, accent: str) -> str:
    if word in GREEK:
        word = "\\" + word
    elif not re.fullmatch("[A-Za-z]", word):
        word = upright(word)
    return f"\\{accent}{{{word}}}" if accent else word


def upright(words: str) -> str:
    """`words` as LaTeX that means those words."""
    words = "".join(each if each.isprintable() else " " for each in words)
    words = "".join(_SPECIAL.get(each, each) for each in words)
    words = re.sub(r"[^\x00-\x7f]+", lambda found: rf"\text{{{found[0]}}}", words)
    return words and rf"\mathrm{{{words}}}"


class Vocabulary:
    """Hands out names, no two of which read alike."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def is_free(self, name: str) -> bool:
        return Symbol(name).text not in self._taken

    def claim(self, *names: str | None, step: int | None = None) -> Symbol:
        """The first of `names` that is free, or else the last, with primes."""
        wishes = [name for name in names if name]
        name = next(filter(self.is_free, wishes), wishes[-1])
        while not self.is_free(name):
            name += "′"
        self._taken.add(Symbol(name).text)
        return Symbol(name, step)

    def numbered(self, letter: str) -> str:
        """The first free one of `u_1`, `u_2` and so on."""
        names = (f"{letter}_{number}" for number in range(1, len(self._taken) + 2))
        return next(filter(self.is_free, names))
