import contextlib
import io
import unicodedata

import numpy as np
import pytest
import readers

from tests.examples.samples import save_rolls

HEADER = "# a note\n@problemName x\n@classLabel true a b\n@data\n"


@pytest.fixture
def file(tmp_path):
    def write(text, name="file", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp932"])
def test_text_in_a_named_encoding(file, encoding):
    assert readers.read_text(file("猫\r\n犬\r", encoding=encoding), encoding) == "猫\n犬\n"


def test_marks_and_accents_have_one_spelling(file):
    path = file(unicodedata.normalize("NFD", "café が"), encoding="utf-8-sig")
    assert readers.read_text(path, "utf-8") == "café が"


@pytest.mark.parametrize(
    ("text", "saved", "named"),
    [("猫", "cp932", "utf-8"), ("cat", "utf-16-le", "utf-8"), ("cat", "utf-8", "nonesuch")],
)
def test_a_wrong_encoding_names_the_option(file, text, saved, named):
    with pytest.raises(SystemExit, match="--encoding"):
        readers.read_text(file(text, encoding=saved), named)


def test_a_terminal_without_the_characters_gets_escapes():
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "cp1252")) as terminal:
        readers.show("é猫")
    terminal.seek(0)
    assert terminal.read() == "é\\u732b\n"


def test_parallel_text_keeps_its_lines_in_step(file):
    source, target = file("a  b\u2028c\r\n\r\nd\r\n\r\n", "s"), file("あ\u3000い\n\nう", "t")
    expected = [(["a", "b", "c"], ["あ", "い"]), (["d"], ["う"])]
    assert readers.read_parallel(source, target, "utf-8") == expected


@pytest.mark.parametrize(
    ("target", "cause"), [("x\ny", "3 lines, but .* has 2"), ("x\n \nz", "t, line 2 is empty")]
)
def test_parallel_text_out_of_step(file, target, cause):
    with pytest.raises(SystemExit, match=cause):
        readers.read_parallel(file("a\nb\nc", "s"), file(target, "t"), "utf-8")


def test_labelled_series(file):
    path = file(HEADER + "1,2,3:4,5,6:a\r\n\n 7, 8 : 9, 1e1 : B \n")
    series, labels = readers.read_labelled_series(path, "utf-8")
    assert [xs.tolist() for xs in series] == [[[1, 4], [2, 5], [3, 6]], [[7, 9], [8, 10]]]
    assert labels == ["a", "b"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1,2:a", "line 1: expected a .ts header"),
        (HEADER, "no series"),
        (HEADER + "1,?:a", r"line 5: expected a number, but got '\?'"),
        (HEADER + "1,NaN:a", "got 'NaN'"),
        (HEADER + "1,,2:a", "got ''"),
        (HEADER + "1,2:3:a", "differ in length"),
        (HEADER + "1:2:a\n1:a", "line 6 has 1 features"),
        (HEADER + "1,2:3,4", "ends in '3,4'"),
        ("@classLabel false\n@data\n1:2", "needs '@classLabel true'"),
        ("@timeStamps true\n" + HEADER + "(0,1):a", "no time stamps"),
    ],
)
def test_bad_series(file, text, cause):
    with pytest.raises(SystemExit, match=cause):
        readers.read_labelled_series(file(text), "utf-8")


@pytest.mark.parametrize(
    ("test", "cause"),
    [
        ([], "needs 'testdata'"),
        ([np.eye(4)], r"piece 1 of testdata has shape \(4, 4\)"),
        ([np.eye(3), np.ones((1, 3))], "piece 2 of testdata has shape"),
        ([np.eye(3) * 100], "0 and 1"),
    ],
)
def test_bad_piano_rolls(tmp_path, test, cause):
    good = [np.eye(3)]
    path = save_rolls(tmp_path / "rolls.mat", traindata=good, validdata=good, testdata=test)
    with pytest.raises(SystemExit, match=cause):
        readers.read_piano_rolls(path)


@pytest.mark.parametrize("text", ["", "MThd" * 100])
def test_a_file_that_is_not_matlab(file, text):
    with pytest.raises(SystemExit, match="not a MATLAB file"):
        readers.read_piano_rolls(file(text))
