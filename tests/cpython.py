#!/usr/bin/env python3
"""Run CPython's own tests natively and under `record`, and compare each case's verdict.

Passes if 99% of the cases agree, and every recording verifies and replays exactly.
Example: tests/cpython.py test_os test_signal --jobs 2 --baseline target/cpython.json
"""

import argparse
import json
import shlex
import signal
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "benchmarks"))

from harness.process import Failure, Limit, Run, execute, interrupted
from harness.workload import find_pinball, install

PYTHON = "/usr/bin/python3"
# `python3 -m test`, less its capture of output, which crashes in test_socket even natively.
RUNNER = """
import unittest
from test.libregrtest import main
unittest.TestResult.buffer = property(lambda self: False, lambda self, value: None)
main()
"""
# It needs a peer outside a virtual machine, and hangs even natively where there is none.
LEFT_OUT = "*VSOCK*"
MODULES = [
    "test_fcntl",
    "test_io",
    "test_mmap",
    "test_multiprocessing_fork",
    "test_os",
    "test_posix",
    "test_select",
    "test_signal",
    "test_socket",
    "test_subprocess",
    "test_threading",
    "test_time",
]
REQUIRED_SHARE = 0.99

Verdicts = dict[str, str]


@dataclass
class Comparison:
    native: Verdicts = field(default_factory=dict)
    recorded: Verdicts = field(default_factory=dict)
    problem: str | None = None

    def cases(self) -> list[str]:
        return sorted(self.native | self.recorded)

    def differing(self) -> list[str]:
        return [case for case in self.cases() if self.native.get(case) != self.recorded.get(case)]


def read_verdicts(report: Path) -> Verdicts:
    verdicts = {}
    for case in ElementTree.parse(report).iter("testcase"):
        tags = {child.tag for child in case.iter()}
        verdict = next((tag for tag in ("error", "failure", "skipped") if tag in tags), "passed")
        verdicts[case.get("name", "")] = verdict
    return verdicts


def run_module(prefix: list[str], module: str, scratch: Path, limit: Limit) -> tuple[Run, Verdicts]:
    report = scratch / "report.xml"
    report.unlink(missing_ok=True)
    argv = [*prefix, PYTHON, "-c", RUNNER, "--ignore", LEFT_OUT, "--junit-xml", str(report), module]
    run = execute(argv, scratch, env={"TMPDIR": str(scratch)}, limit=limit)
    try:
        verdicts = read_verdicts(report)
    except (OSError, ElementTree.ParseError):
        verdicts = {}
    if run.stopped or not verdicts:
        what = "record" if prefix else "native"
        run.require_status(0, what)
        raise Failure(f"{what}: no case ran")
    return run, verdicts


def compare(
    pinball: str, flags: list[str], module: str, baseline: Verdicts | None, limit: Limit
) -> Comparison:
    result = Comparison()
    with tempfile.TemporaryDirectory() as directory:
        scratch = Path(directory)
        try:
            result.native = baseline or run_module([], module, scratch, limit)[1]
            record = [pinball, "record", "-o", "recorded", *flags, "--"]
            recorded, result.recorded = run_module(record, module, scratch, limit)
            verified = execute([pinball, "verify", "recorded"], scratch, limit=limit)
            verified.require_status(0, "verify")
            replayed = execute([pinball, "replay", "recorded"], scratch, limit=limit)
            replayed.require_status(0, "replay")
            if replayed.stdout != recorded.stdout:
                raise Failure("replay: stdout differs from the recording's")
        except Failure as failure:
            result.problem = str(failure)
    return result


def describe(module: str, result: Comparison) -> str:
    cases, differing = len(result.cases()), result.differing()
    lines = [f"{module}: {cases - len(differing)} of {cases} agree; {result.problem or 'replays'}"]
    if result.recorded:
        lines += [
            f"  {case}: {result.native.get(case, 'absent')} natively,"
            f" {result.recorded.get(case, 'absent')} recorded"
            for case in differing
        ]
    return "\n".join(lines)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("modules", nargs="*", default=MODULES, help=f"default: {' '.join(MODULES)}")
    add("--pinball", metavar="PATH", help="the binary (default: build it)")
    add("--flags", type=shlex.split, default=[], help="more options for `record`")
    add("--jobs", type=int, default=1, help="modules at once")
    add("--baseline", metavar="FILE", type=Path, help="keeps the native verdicts between runs")
    add("--timeout", type=float, default=900, help="seconds for each command")
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs must be 1 or more")
    return options


def main() -> int:
    options = parse_options()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # A shell's background job ignores SIGINT, and the tests would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    version = execute([PYTHON, "-c", "import sys; print(*sys.version_info[:2], sep='.')"], Path())
    install(f"libpython{version.stdout.decode().strip()}-testsuite")
    pinball = find_pinball(options.pinball)
    cache: Path | None = options.baseline
    baseline = json.loads(cache.read_text()) if cache and cache.exists() else {}

    def run(module: str) -> Comparison:
        limit = Limit(options.timeout)
        result = compare(pinball, options.flags, module, baseline.get(module), limit)
        print(describe(module, result), flush=True)
        return result

    results = []
    with ThreadPoolExecutor(options.jobs) as pool:
        try:
            for module, result in zip(options.modules, pool.map(run, options.modules), strict=True):
                results.append(result)
                baseline[module] = result.native
                if cache:
                    cache.parent.mkdir(parents=True, exist_ok=True)
                    cache.write_text(json.dumps(baseline, indent=1))
        finally:
            interrupted.set()
            pool.shutdown(cancel_futures=True)

    cases = sum(len(result.cases()) for result in results)
    agreeing = cases - sum(len(result.differing()) for result in results)
    exact = sum(result.problem is None for result in results)
    print(f"{agreeing} of {cases} cases agree; {exact} of {len(results)} recordings replay")
    return 0 if exact == len(results) and agreeing >= REQUIRED_SHARE * cases else 1


if __name__ == "__main__":
    sys.exit(main())
