#!/usr/bin/env python3
"""Check that real programs run under `record` as they do natively, and replay exactly.

Example: tests/workloads.py threads processes --repeat 20 --busy
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "benchmarks"))

from harness import workload
from harness.process import Failure, Limit, execute


@contextlib.contextmanager
def busy_machine(hogs: int) -> Iterator[None]:
    # A hog also ends by itself when this process is gone.
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: pass"
    with contextlib.ExitStack() as stack:
        for _ in range(hogs):
            hog = stack.enter_context(subprocess.Popen([sys.executable, "-c", spin]))
            stack.callback(hog.kill)
        yield


def round_trip(pinball: str, copy: workload.Copy, native: workload.Result, limit: Limit) -> None:
    with tempfile.TemporaryDirectory() as directory:
        scratch = Path(directory)
        argv = [pinball, "record", "-o", str(scratch / "recorded"), "--", *copy.workload.argv]
        recorded = copy.run(argv, limit)
        recorded.run.require_status(native.run.status, "record")
        workload.require_same(copy.workload, recorded, native)
        execute([pinball, "verify", "recorded"], scratch, limit=limit).require_status(0, "verify")
        replayed = execute([pinball, "replay", "recorded"], scratch, limit=limit)
        replayed.require_status(0, "replay")
        if replayed.stdout != recorded.run.stdout:
            raise Failure("replay: stdout differs from the recording's")


def passes(pinball: str, chosen: workload.Workload, repeat: int, limit: Limit) -> bool:
    passed = 0
    try:
        with workload.private_copy(chosen) as copy:
            native = copy.run_natively()
            while passed < repeat:
                round_trip(pinball, copy, native, limit)
                passed += 1
    except Failure as failure:
        print(f"FAIL {chosen.kind}/{chosen.name}, run {passed + 1}: {failure}", flush=True)
        return False
    print(f"ok   {chosen.kind}/{chosen.name}", flush=True)
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help="classes or workloads (default: all)")
    add("--pinball", metavar="PATH", help="the binary (default: build it)")
    add("--workloads", metavar="DIR", type=Path, help="already prepared")
    add("--repeat", type=int, default=1, help="recordings of each workload")
    add("--busy", action="store_true", help="keep every core busy meanwhile")
    add("--timeout", type=float, default=120, help="seconds for each command")
    options = parser.parse_args()
    if options.repeat < 1:
        parser.error("--repeat must be 1 or more")
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    chosen = workload.choose(workload.load(options.workloads), options.names)
    pinball = workload.find_pinball(options.pinball)
    limit = Limit(options.timeout)
    with busy_machine(len(os.sched_getaffinity(0)) if options.busy else 0):
        failed = [each.name for each in chosen if not passes(pinball, each, options.repeat, limit)]
    print(f"{len(chosen) - len(failed)} of {len(chosen)} workloads pass", *failed, sep="; ")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
