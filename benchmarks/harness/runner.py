"""Carry out studies, and save the results after each."""

import os
import queue
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from . import accuracy, chart, measure, report
from .plan import Study
from .process import Failure, interrupted
from .results import Results, Row

PINNED_ROUNDS, WALL_ROUNDS, STARTUP_ROUNDS = 1, 3, 9


@dataclass
class Runner:
    pinball: str
    results: Results
    output: Path
    rounds: int | None
    peer_rounds: int
    cap: float
    check_regions: bool
    saving: threading.Lock = field(default_factory=threading.Lock)

    def run_all(self, studies: list[Study], jobs: int) -> None:
        """Pinned studies may have a core each. Wall time needs the whole machine."""
        cores: queue.SimpleQueue[int] = queue.SimpleQueue()
        for core in sorted(os.sched_getaffinity(0))[:jobs]:
            cores.put(core)

        def run_on_a_free_core(study: Study) -> None:
            core = cores.get()
            try:
                self.run(study, core)
            finally:
                cores.put(core)

        with ThreadPoolExecutor(cores.qsize()) as pool:
            try:
                list(pool.map(run_on_a_free_core, [each for each in studies if each.is_pinned]))
            except BaseException:
                interrupted.set()
                raise
        for study in studies:
            if not study.is_pinned:
                self.run(study, None)

    def run(self, study: Study, core: int | None) -> None:
        workload = study.workload
        method = "wall time" if core is None else "CPU time on one core"
        rows = {t.name: Row(study.group, workload.name, t.name, method) for t in study.tools}
        with tempfile.TemporaryDirectory() as products:
            trial = measure.Trial(workload, study.tools, rows, Path(products), self.cap)
            try:
                trial.fill_cache()
                if core is not None:
                    measure.pinned(trial, self.rounds or PINNED_ROUNDS, self.peer_rounds, core)
                elif study.group == "startup":
                    measure.interleaved(trial, STARTUP_ROUNDS, max(self.peer_rounds, 3))
                else:
                    rounds = self.rounds or study.rounds or WALL_ROUNDS
                    measure.interleaved(trial, rounds, self.peer_rounds)
            except Failure as failure:
                for row in rows.values():
                    row.error = str(failure)
            self.add_details(trial)
        with self.saving:
            cells = ", ".join(f"{name} {report.cell(row)}" for name, row in rows.items())
            print(f"{study.group}/{workload.name}: {cells}", file=sys.stderr)
            self.results.update(rows.values())
            self.save()

    def add_details(self, trial: measure.Trial) -> None:
        passed = {name for name, row in trial.rows.items() if not row.error}
        for name in passed:
            row = trial.rows[name]
            try:
                if name == "pinpoints" and self.check_regions:
                    row.details = accuracy.region_errors(trial, self.pinball)
                elif name == "profile" and "callgrind" in passed:
                    row.details = accuracy.profile_counts(trial)
            except Failure as failure:
                row.error = str(failure)

    def save(self) -> None:
        self.output.mkdir(parents=True, exist_ok=True)
        formats = {"json": Results.to_json, "md": report.markdown, "svg": chart.svg}
        for ending, render in formats.items():
            partial = self.output / "results.partial"
            partial.write_text(render(self.results))
            partial.replace(self.output / f"results.{ending}")
