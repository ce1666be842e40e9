import json

import numpy as np
import pytest

from benchmarks import report
from benchmarks.__main__ import main
from benchmarks.cases import CUSTOM, SHAPES, Shape, fresh_shapes, operations, suite_cases
from benchmarks.compare import OURS, Comparison, require_agreement
from benchmarks.worker import Failure
from tinygrad_seq import cells

TINY = Shape(5, 3, 4, 8)
MACHINE = {"cores": 2, "gflops_per_core": 100.0}


def test_every_published_cell_is_measured():
    assert {f"{name}Cell" for name in CUSTOM} == set(cells.__all__) - {"Spike"}
    assert len(suite_cases("custom")) == 4 * len(CUSTOM) - 1  # the matrix state has three shapes


def test_operations_are_those_of_five_products():
    assert operations("GRU", Shape(1, 1, 2, 5)) == 2 * (2 * (2 * 15) + 3 * (5 * 15))


def test_fresh_shapes_follow_their_seed():
    shapes = fresh_shapes(8, seed=1)
    assert shapes == fresh_shapes(8, seed=1) != fresh_shapes(8, seed=2)
    assert any(shape.hidden == 1000 and 2 <= shape.batch <= 5 for shape in shapes)


@pytest.mark.parametrize(
    "wrong",
    [{"ys": [1.01, 2.0]}, {"ys": [np.nan, 2.0]}, {"ys": [[1.0, 2.0]]}, {"ys": [0.0, 0.0]}, {}],
)
def test_results_that_differ_are_refused(wrong):
    right = {"ys": [1.0, 2.0]}
    assert require_agreement(right, {"ys": [1.0, 2.000001]}, "peer") < 1e-6
    for sides in ((right, wrong), (wrong, right)):
        with pytest.raises(Failure):
            require_agreement(*sides, "peer")


@pytest.mark.parametrize(
    ("ratios", "failures", "met"),
    [
        ((2, 8), [], [True, True]),
        ((2, 4), [], [False, True]),
        ((1.1, 16), [], [True, False]),
        ((2, 8), ["a third case disagreed"], [False, False]),
    ],
)
def test_targets_are_judged_against_the_faster_peer(ratios, failures, met):
    cases = suite_cases("classic", [SHAPES["small"]])
    records = []
    for case, ratio in zip(cases, ratios):
        times = {OURS: 2.0, "pytorch": 100.0, "jax": 2.0 * ratio}
        figures = {name: {"value": value, "variant": ""} for name, value in times.items()}
        records.append(report.record(case, figures, 0.0, MACHINE))
    table = report.comparison_table("classic", cases, records, failures)
    assert [each["met"] for each in table.targets] == met


@pytest.mark.parametrize("words", [["clasic"], ["--shapes", "3x4"], ["forward", "--cells", "MGU"]])
def test_a_wrong_selection_is_explained(words, capsys):
    with pytest.raises(SystemExit):
        main(words)
    assert "error: " in capsys.readouterr().err


@pytest.mark.peer
def test_a_run_writes_its_figures_and_a_tuning_run_says_what_it_reused(tmp_path):
    words = ["classic", "--cells", "GRU", "--shapes", str(TINY), "--budget", "0.01"]
    words += ["--out", str(tmp_path)]
    assert main([*words, "--ours-only"]) == 1  # nothing is saved yet
    assert main([*words, "--chart", str(tmp_path / "chart.svg")]) == 0
    assert main([*words, "--ours-only"]) == 0

    full, tuning = (
        json.loads((tmp_path / name).read_text())["tables"][0]["records"][0]
        for name in ("results.json", "ours-only.json")
    )
    ours, *peers = (full["figures"][name]["value"] for name in (OURS, "pytorch", "jax"))
    assert full["ratio"] == pytest.approx(min(peers) / ours)
    assert 0 < full["floor_share"] < 1
    assert tuning["figures"]["jax"] == full["figures"]["jax"]
    assert report.SAVED_PEERS in (tmp_path / "ours-only.md").read_text(encoding="utf-8")
    assert report.SAVED_PEERS not in (tmp_path / "results.md").read_text(encoding="utf-8")
    assert "GRU" in (tmp_path / "chart.svg").read_text(encoding="utf-8")


@pytest.mark.peer
def test_a_wrong_result_is_never_timed(tmp_path):
    asked = []

    class Tampered(Comparison):
        def worker(self, framework):
            real = super().worker(framework)

            def call(method, *arguments):
                asked.append(method)
                answer = real(method, *arguments)
                if (framework, method) == (OURS, "results"):
                    answer["default"]["U"] *= 1.01
                return answer

            return call

    with Tampered(0.01, tmp_path) as comparison, pytest.raises(Failure, match="U differs"):
        comparison.measure(suite_cases("classic", [TINY])[0])
    assert "time" not in asked
