"""Compare tinygrad_seq with PyTorch, JAX and ONNX Runtime, and check each target.

Frameworks run in separate processes, one at a time, and are timed only if their results agree.
Keep the machine otherwise idle: other work slows thread pools by very different amounts.
The exit status is 1 if a case fails. A missed target is reported, and is not a failure.

examples:
  python -m benchmarks
  python -m benchmarks classic custom --cells LSTM MGU --shapes small 100x3x17x1000
  python -m benchmarks classic --fresh 8
  python -m benchmarks classic --ours-only
"""

import argparse
import importlib.util
import json
import random
import shlex
import sys
from dataclasses import asdict
from pathlib import Path

from benchmarks import machine, report, scaling, startup
from benchmarks.cases import CUSTOM, GATES, SHAPES, TITLES, fresh_shapes, parse_shape, suite_cases
from benchmarks.compare import Comparison
from benchmarks.worker import Failure

SUITES = [*TITLES, "startup", "scaling"]
CELLS = [*GATES, *CUSTOM]
PACKAGES = {"pytorch": ["torch"], "jax": ["jax"], "onnxruntime": ["onnxruntime", "onnx"]}


def parse(words):
    """The options. Their `plan` maps each chosen suite to its cases."""
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("suites", nargs="*", help=f"by default all of: {' '.join(SUITES)}")
    add("--cells", nargs="+", choices=CELLS, metavar="CELL", help=" ".join(CELLS))
    add("--shapes", nargs="+", default=[], help=f"{' '.join(SHAPES)}, or TIMExBATCHxINPUTSxHIDDEN")
    add("--fresh", type=int, default=0, metavar="N", help="draw N shapes at random")
    add("--seed", type=int, default=random.randrange(10**6), help="for --fresh; by default random")
    add("--budget", type=float, default=0.4, help="seconds of timing for each figure (0.4)")
    add("--ours-only", action="store_true", help="for tuning: reuse the peers' saved figures")
    add("--out", type=Path, default=Path("out/benchmarks"), help="for results (out/benchmarks)")
    add("--chart", type=Path, metavar="FILE", help="draw classic and custom, as .svg or .png")
    options = parser.parse_args(words)
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"expected suites among {' '.join(SUITES)}, but got {' '.join(unknown)}")
    try:
        shapes = [*map(parse_shape, options.shapes), *fresh_shapes(options.fresh, options.seed)]
    except ValueError as error:
        parser.error(str(error))

    # Choosing cells or shapes without naming suites means the suites that they apply to.
    usual = ["classic", "custom"] if shapes or options.cells else SUITES
    options.plan = {}
    for suite in options.suites or usual:
        cases = suite_cases(suite, shapes) if suite in TITLES else []
        cases = [case for case in cases if not options.cells or case.cell in options.cells]
        if cases or suite not in TITLES:
            options.plan[suite] = cases
    if not options.plan:
        parser.error("these suites have no case for those cells and shapes; choose others")
    if options.chart and not {"classic", "custom"} & set(options.plan):
        parser.error("--chart draws the classic and custom suites; choose one of them too")

    peers = {peer for cases in options.plan.values() for case in cases for peer in case.peers}
    needed = [name for peer in peers if not options.ours_only for name in PACKAGES[peer]]
    needed += ["matplotlib"] * bool(options.chart) + ["pygraphviz"] * ("scaling" in options.plan)
    if missing := sorted(name for name in needed if not importlib.util.find_spec(name)):
        parser.error(f"some packages are missing; run: pip install {' '.join(missing)}")
    return options


def compare(suite, cases, options, host):
    """Measure a suite that has peers, and return its table."""
    records, failures = [], []
    with Comparison(options.budget, options.out / "peers", options.ours_only) as comparison:
        for position, case in enumerate(cases, 1):
            try:
                records.append(report.record(case, *comparison.measure(case), host))
                outcome = f"{records[-1]['ratio']:.2f}×"
            except Failure as failure:
                failures.append(f"{case.name}: {failure}")
                outcome = f"FAILED, {failure}"
            print(f"{suite} {position}/{len(cases)} {case.name}: {outcome}", file=sys.stderr)
        host["versions"] |= comparison.versions
    table = report.comparison_table(suite, cases, records, failures)
    table.title += " (against SAVED peer figures)" * options.ours_only
    return table


def main(words):
    options = parse(words)
    if options.fresh and "--seed" not in words:
        words = [*words, "--seed", str(options.seed)]
    command = shlex.join(["python", "-m", "benchmarks", *words])
    print(command, file=sys.stderr)
    run = {"command": command, "ours_only": options.ours_only, "machine": machine.describe()}
    options.out.mkdir(parents=True, exist_ok=True)
    path = options.out / ("ours-only.md" if options.ours_only else "results.md")
    tables = []
    for suite, cases in options.plan.items():
        if suite == "startup":
            tables.append(startup.measure(options.cells or CELLS))
        elif suite == "scaling":
            tables.append(scaling.measure(options.budget))
        else:
            tables.append(compare(suite, cases, options, run["machine"]))
        print(f"\n{tables[-1].markdown()}", flush=True)
        # After every suite, so that an interrupted run keeps what it has measured.
        run["tables"] = [asdict(table) for table in tables]
        path.write_text(report.page(run, tables), encoding="utf-8")
        path.with_suffix(".json").write_text(json.dumps(run, indent=1), encoding="utf-8")
    print(f"{report.summary(tables)}\nWrote {path} and {path.with_suffix('.json')}")
    if options.chart:
        from benchmarks.chart import draw

        draw(run, options.chart)
    return int(any(table.failures for table in tables))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
