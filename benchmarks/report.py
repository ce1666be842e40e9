"""Tables of figures, with each target met or missed."""

import statistics
from dataclasses import dataclass, field

from benchmarks.cases import MEAN_TARGETS, TITLES
from benchmarks.compare import OURS
from benchmarks.machine import floor_milliseconds

NAMES = {OURS: "ours", "pytorch": "PyTorch", "jax": "JAX", "onnxruntime": "ONNX Runtime"}
SAVED_PEERS = "For tuning only: the peers' figures were saved by earlier runs, not measured now."


@dataclass
class Table:
    """A suite's results: rows of text to read, and the numbers behind them as `records`."""

    suite: str
    title: str
    header: list[str]
    rows: list[list[str]] = field(default_factory=list)
    records: list[dict] = field(default_factory=list)
    targets: list[dict] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    def target(self, claim, measured, met):
        self.targets.append({"claim": claim, "measured": measured, "met": bool(met)})

    def markdown(self):
        widths = [max(map(len, column)) for column in zip(self.header, *self.rows)]
        rule = ["-" * width for width in widths]
        lines = [f"## {self.title}", ""]
        for row in (self.header, rule, *self.rows):
            lines.append(f"| {' | '.join(text.ljust(n) for text, n in zip(row, widths))} |")
        lines.append("")
        for each in self.targets:
            lines.append(f"- {verdict(each['met'])}: {each['claim']} ({each['measured']})")
        lines += [f"- FAILED: {failure}" for failure in self.failures]
        return "\n".join(lines) + "\n"


def verdict(met):
    return "met" if met else "MISSED"


def number(value):
    """Three significant digits, without an exponent for large values."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def record(case, figures, difference, machine):
    """What is kept of one case. The ratio is the best peer's figure over ours."""
    ours = figures[OURS]["value"]
    best = min(figures[peer]["value"] for peer in case.peers)
    return {
        "case": case.name,
        "shape": case.shape._asdict(),
        "unit": case.unit,
        "figures": figures,
        "ratio": best / max(ours, 1e-9),
        "target": case.target,
        "difference": difference,
        "floor_share": floor_milliseconds(case, machine) / ours
        if case.suite == "classic"
        else None,
    }


def comparison_table(suite, cases, records, failures):
    """The table of a suite that has peers. With a failed case, no target counts as met."""
    frameworks, unit = (OURS, *cases[0].peers), cases[0].unit
    header = ["case", *(f"{NAMES[name]}, {unit}" for name in frameworks), "ratio", "target"]
    header += ["share of floor"] * (suite == "classic") + ["best peer"]
    table = Table(suite, TITLES[suite], header, records=records, failures=failures)
    for each in records:
        figures, target, share = each["figures"], each["target"], each["floor_share"]
        best = min(frameworks[1:], key=lambda peer: figures[peer]["value"])
        table.rows.append(
            [
                each["case"],
                *(number(figures[name]["value"]) for name in frameworks),
                f"{each['ratio']:.2f}×",
                f"{target:g}× {verdict(each['ratio'] >= target)}" if target else "",
                *([] if share is None else [f"{share:.0%}"]),
                f"{NAMES[best]}: {figures[best]['variant']}",
            ]
        )
    if records and suite in MEAN_TARGETS:
        mean = statistics.geometric_mean(each["ratio"] for each in records)
        claim = f"geometric mean of at least {MEAN_TARGETS[suite]:g}×"
        table.target(claim, f"{mean:.2f}×", mean >= MEAN_TARGETS[suite] and not failures)
    if records and records[0]["target"]:
        worst = min(records, key=lambda each: each["ratio"] / each["target"])
        met = worst["ratio"] >= worst["target"] and not failures
        table.target("every case at its target", f"{worst['case']}: {worst['ratio']:.2f}×", met)
    return table


def page(run, tables):
    """The whole run as Markdown."""
    machine = run["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    settings = "".join(f"{name}={value} " for name, value in machine["settings"].items())
    lines = [
        "# Benchmarks\n",
        *([f"**{SAVED_PEERS}**\n"] if run["ours_only"] else []),
        f"`{settings}{run['command']}` on {machine['cores']} cores of {machine['processor']}, "
        f"{machine['system']}, at a measured peak of {machine['gflops_per_core']:.0f} GFLOP/s "
        f"a core. {versions}.\n",
        "Times are medians, in float32. A ratio is the best peer's figure divided by ours. Shapes "
        "are time x batch x inputs x hidden. The floor is the time of the matrix products alone at "
        "the peak rate.\n",
        *(table.markdown() for table in tables),
    ]
    return "\n".join(lines)


def summary(tables):
    """Every missed target and failed case, and the counts."""
    targets = [(table.suite, each) for table in tables for each in table.targets]
    missed = [f"MISSED {s}: {t['claim']} ({t['measured']})" for s, t in targets if not t["met"]]
    failed = [f"FAILED {table.suite}: {each}" for table in tables for each in table.failures]
    counts = f"{len(targets) - len(missed)} of {len(targets)} targets met, {len(failed)} failures"
    return "\n".join([*missed, *failed, counts])
