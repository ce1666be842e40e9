"""Reading users' files. What cannot be read ends the program with one line that says why."""

import codecs
import math
import sys
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

Sentence = list[str]


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """Report a missing file, a full disk and the like without a traceback."""
    try:
        yield
    except OSError as error:
        sys.exit(f"Cannot use {path}: {error.strerror or error}.")


def show(text: str) -> None:
    """Print a user's text, with escapes for characters that the terminal's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def read_text(path: Path, encoding: str, shortest: int = 1) -> str:
    """A file's text, without a byte-order mark, and with one spelling of accents and line ends."""
    remedy = "Give its --encoding, such as utf-16, cp1252 or cp932, or save it as UTF-8."
    try:
        with explained(path):
            text = path.read_text(encoding).removeprefix(codecs.BOM_UTF8.decode())
    except LookupError:
        sys.exit(f"There is no text encoding named {encoding!r}. {remedy}")
    except UnicodeError:
        sys.exit(f"{path} is not {encoding} text. {remedy}")
    if "\0" in text:
        sys.exit(f"{path} holds zero bytes, so it is not {encoding} text. {remedy}")
    if not text.strip():
        sys.exit(f"{path} is empty.")
    if len(text) < shortest:
        sys.exit(f"{path} is too short: it has {len(text)} characters, and {shortest} are needed.")
    return unicodedata.normalize("NFC", text)


def read_parallel(source: Path, target: Path, encoding: str) -> list[tuple[Sentence, Sentence]]:
    """The pairs of sentences on the same lines of two files, split into words at spaces."""
    # Not splitlines, which also breaks at characters that editors show within a line.
    left, right = (read_text(path, encoding).rstrip().split("\n") for path in (source, target))
    if len(left) != len(right):
        sys.exit(
            f"{source} has {len(left)} lines, but {target} has {len(right)}. "
            "Put each sentence and its translation on lines of the same number."
        )
    pairs = [(one.split(), other.split()) for one, other in zip(left, right)]
    for line, (one, other) in enumerate(pairs, 1):
        if bool(one) != bool(other):
            empty, full = (target, source) if one else (source, target)
            sys.exit(f"{empty}, line {line} is empty, but not in {full}. Fill it, or remove both.")
    return [pair for pair in pairs if pair[0]]


def read_labelled_series(path: Path, encoding: str) -> tuple[list[np.ndarray], list[str]]:
    """The series, each (time, features), and the labels of a file in sktime's .ts format."""
    header: dict[str, list[str]] = {}
    series: list[np.ndarray] = []
    labels = []
    for number, line in enumerate(map(str.strip, read_text(path, encoding).split("\n")), 1):
        where = f"{path}, line {number}"
        if not line or line.startswith(("#", "%")):
            continue
        if "@data" not in header:
            if not line.startswith("@"):
                sys.exit(f"{where}: expected a .ts header that ends in @data, not {line[:30]!r}.")
            key, *values = line.lower().split()
            header[key] = values
            continue
        if header.get("@timestamps") == ["true"] or header.get("@classlabel", [])[:1] != ["true"]:
            sys.exit(f"{path} needs '@classLabel true', with its labels, and no time stamps.")
        *features, label = (part.strip() for part in line.split(":"))
        if not features or label.lower() not in header["@classlabel"][1:]:
            sys.exit(f"{where} ends in {label[:30]!r}, not in ':' and a label of @classLabel.")
        rows = [[_finite(value, where) for value in feature.split(",")] for feature in features]
        if len({len(row) for row in rows}) > 1:
            sys.exit(f"{where}: its features differ in length. Give each one value a frame.")
        if series and len(rows) != series[0].shape[1]:
            sys.exit(f"{where} has {len(rows)} features, but the first has {series[0].shape[1]}.")
        series.append(np.array(rows).T)
        labels.append(label.lower())
    if not series:
        sys.exit(f"{path} has no series after an @data line.")
    return series, labels


def _finite(text: str, where: str) -> float:
    try:
        if math.isfinite(value := float(text)):
            return value
    except ValueError:
        pass
    sys.exit(f"{where}: expected a number, but got {text[:30]!r}. Fill in missing values first.")


def read_piano_rolls(path: Path) -> list[list[np.ndarray]]:
    """The training, validation and test pieces of a MATLAB file, each (time, keys) of 0 and 1."""
    import scipy.io  # here, so that the other examples run without SciPy

    with explained(path), path.open("rb") as file:
        try:
            contents = scipy.io.loadmat(file)
        except Exception as error:  # SciPy raises many kinds for a damaged file
            sys.exit(f"{path} is not a MATLAB file that SciPy reads ({error}). Save it with -v7.")
    parts = []
    for name in ("traindata", "validdata", "testdata"):
        cell = contents.get(name)
        if not isinstance(cell, np.ndarray) or cell.dtype != object or not cell.size:
            sys.exit(f"{path} needs {name!r}: a cell array with one matrix for each piece.")
        parts.append(list(cell.ravel()))
        for number, roll in enumerate(parts[-1], 1):
            where = f"{path}, piece {number} of {name}"
            if roll.ndim != 2 or roll.shape[0] < 2 or roll.shape[1] != parts[0][0].shape[1]:
                sys.exit(
                    f"{where} has shape {roll.shape}. Each must be (frames, keys), with 2 or more "
                    "frames and the same keys."
                )
            if roll.dtype.kind not in "biuf" or not np.isin(roll, (0, 1)).all():
                sys.exit(f"{where} must be a full matrix of 0 and 1, with 1 where a key sounds.")
    return [[roll.astype(np.float32) for roll in part] for part in parts]
