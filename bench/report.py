"""Turns results into tables, plots and the tables of the manual."""

import json
import re
import subprocess
from dataclasses import asdict, dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from statistics import median

from cases import Case, Metrics, placement
from suite import Plot, Row

UNITS = {
    "rate": "/s",
    "mb_per_s": " MB/s",
    "mean_us": " µs",
    "longest_wait_us": " µs",
    "client_cpu_us": " µs",
    "server_cpu_us": " µs",
    "on_time_percent": "%",
    "idle_cpu_percent": "% of a core",
    "idle_server_mib": " MiB",
    "gbit_per_s": " Gb/s",
    "kib_per_link": " KiB",
}
DETAILS = {
    "rate": "Calls/s",
    "p50_us": "p50 µs",
    "p99_us": "p99 µs",
    "mb_per_s": "MB/s",
    "client_cpu_us": "Client CPU µs",
    "server_cpu_us": "Server CPU µs",
    "client_mib": "Client MiB",
    "server_mib": "Server MiB",
}
SETTINGS = {"native": "native", "lab": "emulated", "device": "RDMA device"}
TABLE = re.compile(
    r"(?P<begin><!-- begin (?P<setting>\w+): (?P<rows>[^>]*) -->\n).*?(?P<end><!-- end -->)", re.S
)
"""A table of the manual. Its mark names rows, with wildcards, and perhaps MACHINE."""
MACHINE = "machine"
"""Stands for the sentence that says where and how the run was made."""


@dataclass
class Results:
    """One run, as its JSON file holds it. Cases are known by their descriptions."""

    setting: str
    provenance: str
    names: list[str]
    samples: dict[str, list[Metrics]] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    @staticmethod
    def load(path: Path) -> "Results":
        return Results(**json.loads(path.read_text()))

    def save(self, path: Path) -> None:
        # A line for each sample.
        text = json.dumps(asdict(self), separators=(", ", ": "))
        path.write_text(re.sub(r'(?<=[\[\]{}]), (?=["{])', ",\n", text) + "\n")

    def rounds(self, case: Case | str, metric: str, placed: str = "") -> list[float]:
        """Of the samples with that placement, or of all."""
        samples = [] if str(case) in self.failures else self.samples.get(str(case), [])
        return [it[metric] for it in samples if metric in it and placed in ("", placement(it))]

    def median(self, case: Case | str, metric: str, placed: str = "") -> float | None:
        return median(values) if (values := self.rounds(case, metric, placed)) else None

    def placements(self, row: Row) -> list[str]:
        """Those in which both sides of a comparison have samples, or else all samples together."""
        if not row.reference or row.worst_round:
            return [""]
        kinds = ("near", "far")
        return [p for p in kinds if all(self.rounds(c, row.metric, p) for c in row.cases())] or [""]


def figure(value: float | None, unit: str = "") -> str:
    if value is None:
        return ""
    return (f"{value:,.0f}" if value >= 100 else f"{round(value, 3):.3g}") + unit


def markdown(lines: list[list[str]]) -> str:
    lines = [[cell.replace("|", r"\|") for cell in line] for line in lines]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in lines)


def judged(row: Row, results: Results) -> list[list[str]]:
    def ratio(placed_row: tuple[Row, str]) -> float:
        row, placed = placed_row
        theirs, ours = (results.median(case, row.metric, placed) for case in row.cases())
        return ours / theirs if ours and theirs else 0

    lines = [(it, placed) for it in row.worst_of or [row] for placed in results.placements(it)]
    return [line(*it, results) for it in ([min(lines, key=ratio)] if row.worst_of else lines)]


def line(row: Row, placed: str, results: Results) -> list[str]:
    unit = UNITS.get(row.metric, "")
    ours = results.median(row.subject, row.metric, placed)
    theirs = results.median(row.reference, row.metric, placed) if row.reference else None
    if row.worst_round and row.reference and ours and theirs:
        rounds = (results.rounds(case, row.metric) for case in (row.subject, row.reference))
        ours, theirs = min(zip(*rounds, strict=True), key=lambda pair: pair[0] / pair[1])
    value, value_unit = ours, unit
    if row.reference:
        value, value_unit = ours / theirs if ours is not None and theirs else None, "×"
    target, met = "", True
    if row.at_least is not None:
        target, met = f"≥ {figure(row.at_least, value_unit)}", (value or 0) >= row.at_least
    if row.at_most is not None:
        target, met = f"≤ {figure(row.at_most, value_unit)}", (value or 0) <= row.at_most
    verdict = "FAILED" if value is None else "" if not target else "met" if met else "missed"
    figures = [figure(ours, unit), figure(theirs, unit), figure(value, value_unit)]
    counts = (str(len(results.rounds(c, row.metric, placed))) for c in reversed(row.cases()))
    samples = f"{placed} {'/'.join(counts)}".strip()
    return [f"`{row.name}`", row.title, samples, *figures, target, verdict]


def targets(rows: list[Row], results: Results) -> str:
    head = ["Row", "Work", "Samples", "Measured", "Reference", "Result", "Target", "Verdict"]
    return markdown([head, *(cells for row in rows for cells in judged(row, results))])


def details(rows: list[Row], results: Results) -> str:
    cases = dict.fromkeys(str(case) for row in rows if not row.worst_of for case in row.cases())
    lines = [
        [re.sub(r"^rpc|transport=|work=", "", case).strip()]
        + [figure(results.median(case, metric)) for metric in DETAILS]
        for case in cases
        if results.median(case, "client_cpu_us") is not None
    ]
    return markdown([["Case", *DETAILS.values()], *lines]) if lines else ""


def draw(plot: Plot, results: Results, directory: Path) -> Path:
    xs = sorted({x for line in plot.lines.values() for x in line})
    # The axis is logarithmic, so 0 stands one step before the first value.
    place = {x: x or xs[1] // 16 for x in xs}
    names = {x: f"{x >> 20}M" if x >> 20 else f"{x >> 10}K" if x >> 10 else str(x) for x in xs}
    script = [
        "set terminal svg size 640,400 noenhanced font 'sans-serif,12' background 'white'",
        f"set title '{plot.title} ({SETTINGS[results.setting]})'",
        f"set xlabel '{plot.x_label}'",
        f"set ylabel '{DETAILS[plot.metric]}'",
        "set logscale xy; set format y '%.0s%c'; set grid; set key below; unset mxtics",
        "set xtics (" + ", ".join(f"'{names[x]}' {place[x]}" for x in xs) + ")",
        "plot " + ", ".join(f"'-' with linespoints lw 2 title '{label}'" for label in plot.lines),
    ]
    for line in plot.lines.values():
        script += [f"{place[x]} {results.median(case, plot.metric)}" for x, case in line.items()]
        script.append("e")
    path = directory / f"{results.setting}-{plot.name}.svg"
    with path.open("w") as file:
        subprocess.run(["gnuplot"], input="\n".join(script), text=True, stdout=file, check=True)
    return path


def write(items: list[Row | Plot], results: Results, directory: Path) -> str:
    """Leaves the JSON and the plots in the directory, and returns Markdown that shows them."""
    directory.mkdir(parents=True, exist_ok=True)
    results.save(directory / f"{results.setting}.json")
    rows = [item for item in items if isinstance(item, Row)]
    parts = [
        results.provenance + "\n",
        targets(rows, results) if rows else "",
        details(rows, results),
    ]
    for plot in items:
        if isinstance(plot, Plot) and not results.failures.keys() & map(str, plot.cases()):
            parts.append(
                f"![{plot.title}]({directory.name}/{draw(plot, results, directory).name})\n"
            )
    parts.append("".join(f"- `{case}` failed: {why}\n" for case, why in results.failures.items()))
    return "\n".join(filter(None, parts))


def named_by(mark: re.Match[str], rows: list[Row]) -> list[Row]:
    named = []
    for pattern in (word for word in mark["rows"].split() if word != MACHINE):
        if not (matches := [row for row in rows if fnmatchcase(row.name, pattern)]):
            raise SystemExit(f"the manual names {pattern!r}, which is no row: see --list")
        named += matches
    return named


def published(rows: list[Row], setting: str, pages: list[Path]) -> list[Row]:
    """Those that the pages show."""
    marks = (mark for page in pages for mark in TABLE.finditer(page.read_text()))
    named = {row for mark in marks if mark["setting"] == setting for row in named_by(mark, rows)}
    if not named:
        raise SystemExit(f"the manual has no table of {setting} rows")
    return [row for row in rows if row in named]


def summary(rows: list[Row], results: Results) -> str:
    """A table without targets, in which a row's second line does not repeat its name."""
    lines = [["Row", "Work", "Samples", "rdmarpc", "Reference", "Ratio"]]
    for row in rows:
        for index, (name, title, *figures, ratio, _, _) in enumerate(judged(row, results)):
            label = ["", ""] if index else [name, title]
            lines.append([*label, *figures, ratio if row.reference else ""])
    return markdown(lines)


def rewrite(page: Path, rows: list[Row], results: Results) -> None:
    def table(mark: re.Match[str]) -> str:
        if mark["setting"] != results.setting:
            return mark[0]
        parts = [results.provenance + "\n"] if MACHINE in mark["rows"].split() else []
        parts += [summary(named, results)] if (named := named_by(mark, rows)) else []
        return mark["begin"] + "\n".join(parts) + mark["end"]

    page.write_text(TABLE.sub(table, page.read_text()))


def publish(rows: list[Row], results: Results, pages: list[Path], directory: Path) -> None:
    """Rewrites the pages' tables of this setting, and leaves their samples in the directory."""
    rows = published(rows, results.setting, pages)
    if lacking := [r.name for r in rows if not all(results.rounds(c, r.metric) for c in r.cases())]:
        raise SystemExit(f"the run has no figure for {', '.join(lacking)}: use --published")
    for page in pages:
        rewrite(page, rows, results)
    samples = {str(case): results.samples[str(case)] for row in rows for case in row.cases()}
    shown = replace(results, names=[row.name for row in rows], samples=samples, failures={})
    shown.save(directory / f"{results.setting}.json")
