"""The two methods: CPU time beside native on one core, and wall time of interleaved runs."""

import contextlib
import os
import shutil
import statistics
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from .process import Failure, Limit, Run
from .results import Row
from .tools import RECORDING, Output, Tool, files_in
from .workload import Copy, Result, Workload, private_copy, require_same

# A cap in times native would stop every peer before it has started a short program.
SHORTEST_CAP_SECONDS = 3.0


@dataclass
class Trial:
    """Some tools on one workload."""

    workload: Workload
    tools: list[Tool]
    rows: dict[str, Row]
    products: Path
    cap: float  # times native; 0 for none
    stdout: dict[str, bytes] = field(default_factory=dict)

    def cap_seconds(self, native_seconds: float) -> float:
        return max(self.cap * native_seconds, SHORTEST_CAP_SECONDS)

    def due(self, with_peers: bool) -> list[Tool]:
        return [tool for tool in self.tools if with_peers or not tool.is_peer]

    def run(
        self, tool: Tool, copy: Copy, native: Result, limit: Limit, watch_memory: bool = True
    ) -> Run | None:
        """Run and check a tool. A failure goes into its row, and ends its part in the trial."""
        row = self.rows[tool.name]
        if tool.reads_recording and self.rows[RECORDING].error:
            row.error = "no recording"
        if row.error:
            return None
        shutil.rmtree(self.products / tool.name, ignore_errors=True)
        capped = tool.capped and self.cap > 0
        argv = tool.argv(self.workload, self.products)
        cache = self.products / ("empty-cache" if tool.has_empty_cache else "cache")
        if tool.has_empty_cache:
            shutil.rmtree(cache, ignore_errors=True)
        result = copy.run(argv, limit if capped else None, watch_memory, cache)
        if capped and result.run.stopped:
            row.lower_bound = True
            return result.run
        try:
            self.check(tool, result, native)
        except Failure as failure:
            row.error = str(failure)
            return None
        self.stdout[tool.name] = result.run.stdout
        row.peak_bytes = max(row.peak_bytes or 0, result.run.peak_bytes or 0) or None
        if tool.name in (RECORDING, "turns"):
            files = files_in(self.products / tool.name)
            row.pinball_bytes = sum(file.stat().st_size for file in files)
        return result.run

    def fill_cache(self) -> None:
        """Records once, untimed. It also lets the machine read the program from its disk."""
        for tool in self.tools:
            if tool.name == RECORDING and self.workload.kind != "growth":
                with private_copy(self.workload) as copy:
                    copy.run(tool.argv(self.workload, self.products), cache=self.products / "cache")

    def check(self, tool: Tool, result: Result, native: Result) -> None:
        result.run.require_status(0, tool.name)
        if tool.output is Output.NATIVE:
            require_same(self.workload, result, native)
        elif tool.output is Output.RECORDED and result.run.stdout != self.stdout[RECORDING]:
            raise Failure("stdout differs from the recording's")


def interleaved(trial: Trial, rounds: int, peer_rounds: int) -> None:
    """Each round runs the program natively, and then each tool in turn."""
    # Watching memory costs a millisecond, so the shortest programs get an untimed round for it.
    brief = trial.workload.kind == "startup"
    native_seconds = []
    with private_copy(trial.workload) as copy:
        for number in range(-1 if brief else 0, rounds):
            native = copy.run_natively()
            limit = Limit(trial.cap_seconds(native.run.wall_seconds))
            timed = number >= 0
            if timed:
                native_seconds.append(native.run.wall_seconds)
            for tool in trial.due(with_peers=number < peer_rounds):
                run = trial.run(tool, copy, native, limit, watch_memory=not (brief and timed))
                if run and timed:
                    trial.rows[tool.name].add(run.wall_seconds, native.run.wall_seconds)
    for row in trial.rows.values():
        if row.seconds:
            same_rounds = native_seconds[: len(row.seconds)]
            row.ratio = statistics.median(row.seconds) / statistics.median(same_rounds)


def pinned(trial: Trial, rounds: int, peer_rounds: int, core: int) -> None:
    """The tools share a core with a native companion, so all meet the same drift in speed."""
    os.sched_setaffinity(0, {core})  # this thread, and the threads and programs that it starts
    for number in range(rounds):
        pinned_round(trial, trial.due(with_peers=number < peer_rounds))
    for row in trial.rows.values():
        if row.ratios:
            row.ratio = statistics.median(row.ratios)


def pinned_round(trial: Trial, tools: list[Tool]) -> None:
    # What reads the recording must follow it. The rest run at once, to keep the companion short.
    ours = [tool for tool in tools if tool.name == RECORDING or tool.reads_recording]
    lanes = [[tool] for tool in tools if tool not in ours] + ([ours] if ours else [])
    with contextlib.ExitStack() as stack:
        companion = stack.enter_context(private_copy(trial.workload))
        copies = [stack.enter_context(private_copy(trial.workload)) for _ in lanes]
        reference = companion.run_natively()
        limit = Limit(cpu_seconds=trial.cap_seconds(reference.run.cpu_seconds))

        def run_lane(lane: list[Tool], copy: Copy) -> dict[str, Run | None]:
            return {tool.name: trial.run(tool, copy, reference, limit) for tool in lane}

        pool = stack.enter_context(ThreadPoolExecutor(len(lanes)))
        pending = [pool.submit(run_lane, *each) for each in zip(lanes, copies, strict=True)]
        natives = [companion.run_natively().run]
        while not all(lane.done() for lane in pending):
            natives.append(companion.run_natively().run)
    for lane in pending:
        for name, run in lane.result().items():
            if run:
                trial.rows[name].add(run.cpu_seconds, cpu_seconds_beside(natives, run))


def cpu_seconds_beside(natives: list[Run], tool: Run) -> float:
    """The native CPU time, with each run weighted by the share of it that the tool overlapped."""
    overlaps = [min(each.end, tool.end) - max(each.start, tool.start) for each in natives]
    weights = [
        max(overlap / each.wall_seconds, 1e-9)
        for overlap, each in zip(overlaps, natives, strict=True)
    ]
    return statistics.fmean([each.cpu_seconds for each in natives], weights)
