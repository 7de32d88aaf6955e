"""What was measured, and its JSON file."""

import json
import os
import platform
import re
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

CLASSES = ["cpu", "syscalls", "threads", "jit", "processes", "builds", "startup"]
# The groups whose figures are times native. Those of the others are seconds.
RELATIVE = [*CLASSES, "parallel", "growth", "pinpoints"]


@dataclass
class Row:
    """One tool on one workload."""

    group: str  # the workload's class, or the section that made a workload of its own
    workload: str
    tool: str
    method: str
    ratio: float | None = None  # times native
    lower_bound: bool = False  # stopped at the cap
    ratios: list[float] = field(default_factory=list)  # one for each round
    seconds: list[float] = field(default_factory=list)
    peak_bytes: int | None = None
    pinball_bytes: int | None = None
    error: str | None = None
    details: dict[str, Any] = field(default_factory=dict)

    def add(self, seconds: float, native_seconds: float) -> None:
        self.seconds.append(seconds)
        self.ratios.append(seconds / native_seconds)


@dataclass(frozen=True)
class Mean:
    value: float
    lower_bound: bool
    measured: int
    attempted: int

    def __str__(self) -> str:
        partial = f" ({self.measured} of {self.attempted})" * (self.measured < self.attempted)
        return f"{'>' * self.lower_bound}{self.value:.2f}{partial}"


def geometric_mean(rows: list[Row]) -> Mean | None:
    ratios = [row.ratio for row in rows if row.ratio and not row.error]
    if not ratios:
        return None
    lower_bound = any(row.lower_bound for row in rows)
    return Mean(statistics.geometric_mean(ratios), lower_bound, len(ratios), len(rows))


def describe_machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu = model[1] if model else platform.machine()
    return f"{cpu}, {os.cpu_count()} CPUs, Linux {platform.release()}"


@dataclass
class Results:
    machine: str = field(default_factory=describe_machine)
    rows: list[Row] = field(default_factory=list)

    @staticmethod
    def load(path: Path) -> "Results":
        stored = json.loads(path.read_text())
        return Results(stored["machine"], [Row(**row) for row in stored["rows"]])

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1) + "\n"

    def update(self, rows: Iterable[Row]) -> None:
        merged = {(row.group, row.workload, row.tool): row for row in [*self.rows, *rows]}
        self.rows = list(merged.values())

    def select(self, group: str, tool: str) -> list[Row]:
        return [row for row in self.rows if (row.group, row.tool) == (group, tool)]

    def find(self, group: str, workload: str, tool: str) -> Row | None:
        return next((row for row in self.select(group, tool) if row.workload == workload), None)
