#!/usr/bin/env python3
"""A tool's CPU time over native, steady on a noisy machine.

    ratio.py DIR cpu -- valgrind -q --tool=none
    ratio.py DIR perl,gcc -- pinball record --force -o run --
    ratio.py DIR cpu --                  # the control: native against native

A shared machine's speed drifts by tens of percent within seconds. So the native program runs
again and again on the same core for as long as the tool does, and both meet the same drift.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Workload = dict[str, Any]


@dataclass(frozen=True)
class Run:
    cpu_seconds: float  # of the whole process tree
    stdout: bytes
    start: float
    end: float

    def share_beside(self, other: Run) -> float:
        """How much of this run happened while the other was running."""
        overlap = min(self.end, other.end) - max(self.start, other.start)
        return max(overlap / (self.end - self.start), 1e-9)


def run(argv: Sequence[str], workload: Workload, cwd: Path, core: int) -> Run:
    source = cwd / workload["stdin"] if "stdin" in workload else Path(os.devnull)
    with source.open("rb") as stdin, tempfile.TemporaryFile() as stdout:
        start = time.monotonic()
        child = subprocess.Popen(
            ["taskset", "-c", str(core), *argv],
            cwd=cwd,
            env=os.environ | workload.get("env", {}),
            stdin=stdin,
            stdout=stdout,
            stderr=subprocess.DEVNULL,
        )
        _, status, usage = os.wait4(child.pid, 0)
        end = time.monotonic()
        child.returncode = os.waitstatus_to_exitcode(status)
        if child.returncode:
            raise subprocess.CalledProcessError(child.returncode, argv)
        stdout.seek(0)
        return Run(usage.ru_utime + usage.ru_stime, stdout.read(), start, end)


def beside_native(argv: Sequence[str], workload: Workload, cwd: Path, core: int = 0) -> float:
    """Run `argv` in `cwd`, check its output against the workload's, and return its slowdown."""
    with tempfile.TemporaryDirectory(dir=cwd.parent) as twin, ThreadPoolExecutor(1) as pool:
        shutil.copytree(cwd, twin, dirs_exist_ok=True)
        pending = pool.submit(run, argv, workload, cwd, core)
        native = [run(workload["argv"], workload, Path(twin), core)]
        while not pending.done():
            native.append(run(workload["argv"], workload, Path(twin), core))
        tool = pending.result()
        if workload["stable_stdout"] and tool.stdout != native[0].stdout:
            raise ValueError(f"{workload['name']}: stdout differs from native")
        for name in workload.get("outputs", []):
            if (cwd / name).read_bytes() != Path(twin, name).read_bytes():
                raise ValueError(f"{workload['name']}: {name} differs from native")
    weights = [each.share_beside(tool) for each in native]
    return tool.cpu_seconds / statistics.fmean([each.cpu_seconds for each in native], weights)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--core", type=int, default=0)
    parser.add_argument("directory", type=Path, help="as prepared by workloads.py")
    parser.add_argument("names", help="classes or workloads, with commas between")
    parser.add_argument("tool", nargs=argparse.REMAINDER)
    options = parser.parse_args()

    wanted = set(options.names.split(","))
    listed = json.loads((options.directory / "workloads.json").read_text())
    chosen = [each for each in listed if wanted & {each["name"], each["class"]}]
    if not chosen:
        parser.error(f"no workload or class is called {options.names}")
    tool = (
        [shutil.which(options.tool[0]) or options.tool[0], *options.tool[1:]]
        if options.tool
        else []
    )
    ratios = []
    for workload in chosen:
        cwd = options.directory.resolve() / workload["cwd"]
        ratios.append(beside_native([*tool, *workload["argv"]], workload, cwd, options.core))
        print(f"{workload['name']:12} {ratios[-1]:6.2f}", flush=True)
    print(f"{'geomean':12} {statistics.geometric_mean(ratios):6.2f}")


if __name__ == "__main__":
    main()
