"""The results as Markdown tables."""

import statistics
from collections.abc import Iterator, Sequence

from . import targets
from .results import RELATIVE, Results, Row, geometric_mean

LEGEND = """Figures are times native, with the range over rounds in brackets. `control` is native
against native. `>` marks a peer that was stopped at the cap. Memory is the peak resident size of
the largest process, in MB."""


def table(title: str, header: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    rows = [header, ["---"] * len(header), *lines]
    cells = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in rows]
    return f"## {title}\n\n" + "\n".join(f"| {row} |" for row in cells) if lines else ""


def cell(row: Row | None) -> str:
    if row is None:
        return ""
    if row.error or row.ratio is None:
        return "failed"
    value = row.ratio if row.group in RELATIVE else statistics.median(row.seconds)
    samples, digits = (row.ratios, 2) if row.group in RELATIVE else (row.seconds, 3)
    spread = f" ({min(samples):.{digits}f}-{max(samples):.{digits}f})" if samples[1:] else ""
    return f"{'>' * row.lower_bound}{value:.{digits}f}{spread}"


def megabytes(size: int | None) -> str:
    return "" if size is None else f"{size / 1e6:.1f}"


def group_table(results: Results, group: str) -> str:
    rows = [row for row in results.rows if row.group == group]
    tools = list(dict.fromkeys(row.tool for row in rows))
    watched = [tool for tool in ("control", "record", "replay", "verify") if tool in tools]
    lines = []
    for workload in dict.fromkeys(row.workload for row in rows):
        found = {row.tool: row for row in rows if row.workload == workload}
        peaks = [megabytes(found[tool].peak_bytes) if tool in found else "" for tool in watched]
        size = megabytes(found["record"].pinball_bytes) if "record" in found else ""
        lines.append([workload, *(cell(found.get(tool)) for tool in tools), size, *peaks])
    if group in RELATIVE:
        means = [str(geometric_mean(results.select(group, tool)) or "") for tool in tools]
        lines.append(["**geometric mean**", *means, *[""] * (1 + len(watched))])
    header = ["workload", *tools, "pinball MB", *(f"{tool} memory" for tool in watched)]
    unit = "times native" if group in RELATIVE else "seconds"
    return table(f"{group}: {rows[0].method}, {unit}", header, lines)


def detail_tables(results: Results) -> Iterator[str]:
    keys = ["whole", "regions", "error", "random_error"]
    errors = [
        [row.workload, name, *("" if figure.get(k) is None else f"{figure[k]:.4g}" for k in keys)]
        for row in results.select("pinpoints", "pinpoints")
        for name, figure in row.details.items()
    ]
    yield table("Regions beside the whole run", ["workload", "figure", *keys], errors)
    counts = [
        [row.workload, f"`{name}`", f"{ours:,}", f"{theirs:,}", f"{ours / theirs - 1:+.2%}"]
        for row in results.select("profile", "profile")
        for name, pair in row.details.items()
        for ours, theirs in [(pair["pinball"], pair["callgrind"])]
    ]
    header = ["workload", "function", "pinball", "callgrind", "difference"]
    yield table("Instructions beside callgrind's", header, counts)
    failures = [[row.workload, row.tool, row.error] for row in results.rows if row.error]
    yield table("Failures", ["workload", "tool", "cause"], failures)


def markdown(results: Results) -> str:
    parts = [
        f"# Benchmarks\n\n{results.machine}.\n\n{LEGEND}",
        table("Targets", ["what", "target", "measured", "verdict"], targets.lines(results)),
        *(group_table(results, group) for group in dict.fromkeys(r.group for r in results.rows)),
        *detail_tables(results),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"
