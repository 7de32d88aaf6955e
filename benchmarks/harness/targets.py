"""The project's targets, each beside what was measured."""

import statistics
from collections.abc import Iterator

from .results import CLASSES, Results, Row, geometric_mean
from .tools import PEERS

Line = list[str]  # what, target, measured, verdict

# Geometric means, in times native.
MEANS = {
    "cpu": {"record": 1.3, "replay": 1.25, "bbv": 1.6},
    "pinpoints": {"pinpoints": 3.0},
    "syscalls": {"record": 1.4, "replay": 0.5},
    "threads": {"record": 1.4, "replay": 1.4},
    "jit": {"record": 1.7, "replay": 1.6},
    "processes": {"record": 1.5, "replay": 1.2},
    "builds": {"record": 3.0, "replay": 3.0},
    "startup": {"record": 5.0, "replay": 5.0},
}
# The least that is acceptable, where that is stated apart from the target.
CEILINGS = {"cpu": 1.6, "threads": 1.6, "jit": 4.0, "processes": 4.0}
WORST_CPU = {"record": 1.55, "replay": 1.5}
PARALLEL_MEANS = [
    (["povray", "xz", "zstd", "openmp"], {"record": 2.1, "replay": 1.9}),
    (["xz", "zstd"], {"record": 1.8, "replay": 1.6}),
]
PARALLEL_RATIOS = [
    ("record", "turns", "ratio", 1.1),
    ("serial", "turns-replay", "ratio", 1.3),
    ("record", "turns", "pinball_bytes", 2.0),
]
EXTRA_MEGABYTES = 100
SPEEDUPS = [("trace", "lackey", 10), ("profile", "callgrind", 5), ("verify", "sha256sum", 1)]


def verdict(met: bool, rows: list[Row]) -> str:
    return "failed" if any(row.error for row in rows) else "met" if met else "missed"


def slowdowns(results: Results) -> Iterator[Line]:
    for group, targets in MEANS.items():
        for tool, target in targets.items():
            rows = results.select(group, tool)
            if not rows:
                continue
            mean = geometric_mean(rows)
            ceiling = CEILINGS.get(group) if tool in ("record", "replay") else None
            wanted = f"{target}" + (f" (at worst {ceiling})" if ceiling else "")
            met = mean is not None and mean.value <= target
            what = f"{tool}, {'cpu' if group == tool else group}, mean of {len(rows)}"
            yield [what, wanted, str(mean or ""), verdict(met, rows)]
    for tool in ("record", "replay"):
        if rows := results.select("cpu", tool):
            ratio, name = max((row.ratio or 0, row.workload) for row in rows)
            outcome = verdict(ratio <= WORST_CPU[tool], rows)
            yield [f"{tool}, cpu, worst", str(WORST_CPU[tool]), f"{ratio:.2f} ({name})", outcome]


def against_peers(results: Results) -> Iterator[Line]:
    for tool in ("record", "replay"):
        for peer in PEERS[:2]:
            pairs = [
                (ours, theirs)
                for group in CLASSES
                for ours in results.select(group, tool)
                if (theirs := results.find(group, ours.workload, peer)) and not theirs.error
            ]
            behind = [
                ours.workload + " (peer stopped)" * theirs.lower_bound
                for ours, theirs in pairs
                if not (ours.ratio and theirs.ratio and ours.ratio < theirs.ratio)
            ]
            if pairs:
                measured = f"{len(pairs) - len(behind)} of {len(pairs)}"
                measured += f"; not {', '.join(behind)}" if behind else ""
                outcome = verdict(not behind, [ours for ours, _ in pairs])
                yield [f"{tool} faster than {peer}", "every workload", measured, outcome]


def memory(results: Results) -> Iterator[Line]:
    for tool in ("record", "replay"):
        extras = [
            ((row.peak_bytes - control.peak_bytes) / 1e6, row.workload)
            for group in CLASSES
            for row in results.select(group, tool)
            if (control := results.find(group, row.workload, "control"))
            and row.peak_bytes
            and control.peak_bytes
        ]
        if extras:
            extra, name = max(extras)
            outcome = "met" if extra < EXTRA_MEGABYTES else "over, with the code cache counted"
            what = f"{tool}, most memory beyond the guest's"
            yield [what, f"{EXTRA_MEGABYTES} MB", f"{extra:.0f} MB ({name})", outcome]


def speedups(results: Results) -> Iterator[Line]:
    for tool, peer, target in SPEEDUPS:
        for ours in results.select(tool, tool):
            theirs = results.find(tool, ours.workload, peer)
            if ours.ratio and theirs and theirs.ratio:
                speedup = theirs.ratio / ours.ratio
                what = f"{tool}, times as fast as {peer}, {ours.workload}"
                outcome = verdict(speedup >= target, [ours, theirs])
                yield [what, str(target), f"{speedup:.1f}", outcome]


def scaling(results: Results) -> Iterator[Line]:
    for short in results.rows:
        if short.group != "scaling" or not short.workload.endswith(" 1x"):
            continue
        name = short.workload.removesuffix(" 1x")
        long = results.find("scaling", f"{name} 10x", short.tool)
        if long and long.seconds and short.seconds and long.peak_bytes and short.peak_bytes:
            time = statistics.median(long.seconds) / statistics.median(short.seconds)
            peak = long.peak_bytes / short.peak_bytes
            yield [
                f"{short.tool}, {name}, ten times the length",
                "time 10, memory 1.1",
                f"time {time:.1f}, memory {peak:.2f}",
                verdict(time <= 10 and peak <= 1.1, [short, long]),
            ]


def parallel(results: Results) -> Iterator[Line]:
    for names, targets in PARALLEL_MEANS:
        for tool, target in targets.items():
            rows = [row for row in results.select("parallel", tool) if row.workload in names]
            if mean := geometric_mean(rows):
                what = f"{tool}, all cores, {', '.join(names)}"
                yield [what, str(target), str(mean), verdict(mean.value <= target, rows)]
    for tool, other, measure, target in PARALLEL_RATIOS:
        ratios = [
            (getattr(ours, measure) / getattr(theirs, measure), ours.workload)
            for ours in results.select("parallel", tool)
            if (theirs := results.find("parallel", ours.workload, other))
            and getattr(ours, measure)
            and getattr(theirs, measure)
        ]
        if ratios:
            ratio, name = max(ratios)
            what = f"{tool} against {other}, worst {'time' if measure == 'ratio' else 'size'}"
            outcome = verdict(ratio <= target, results.select("parallel", tool))
            yield [what, str(target), f"{ratio:.2f} ({name})", outcome]


def region_error(results: Results) -> Iterator[Line]:
    rows = results.select("pinpoints", "pinpoints")
    errors = [
        (abs(figure["regions"] / figure["whole"] - 1), figure["error"], figure["random_error"])
        for row in rows
        for figure in row.details.values()
        if all(figure.get(key) is not None for key in ("regions", "error", "random_error"))
        and figure["whole"]
    ]
    if errors:
        share, ours, random = (statistics.fmean(map(abs, c)) for c in zip(*errors, strict=True))
        yield ["regions, mean error", "5%", f"{share:.1%}", verdict(share < 0.05, rows)]
        measured = f"{ours:.3g} against {random:.3g}"
        yield ["regions, error beside random", "less", measured, verdict(ours < random, rows)]


def lines(results: Results) -> list[Line]:
    parts = (slowdowns, parallel, against_peers, memory, speedups, scaling, region_error)
    return [line for part in parts for line in part(results)]
