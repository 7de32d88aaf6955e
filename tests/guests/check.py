#!/usr/bin/env python3
"""Build guests, record each, and check that it replays exactly from the pinball alone.

    check.py --pinball target/release/pinball single counted threads/robust_mutex.c
    check.py --native single          # run the guests themselves, with no recorder

A guest's first comment holds `build:`, and perhaps `libs:`, `instructions:` and `expect: exit N`
or `expect: signal N` (else exit 0). A guest exits 99 when its environment misbehaves. One that
fails natively is skipped if its comment has `needs:`.
The guests in races/ fail on purpose, and rarely: they are for `record --until-failure`.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import re
import resource
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
SUFFIXES = {".c", ".cc", ".cpp", ".s", ".S", ".f90"}
HEADER = re.compile(r"^\W*(build|libs|expect|instructions|needs):\s*(.*?)\s*(?:\*/)?$", re.M)
TIMEOUT_SECONDS = 60


class Failure(Exception):
    """A check did not hold."""


class Skip(Exception):
    """This machine lacks what a guest needs."""


@dataclass(frozen=True)
class Outcome:
    status: int  # as a shell reports it: 128 + N for signal N
    stdout: bytes
    stderr: bytes

    def __str__(self) -> str:
        return f"status {self.status}, stderr {self.stderr[-300:].decode(errors='replace')!r}"


@dataclass(frozen=True)
class Guest:
    source: Path
    header: dict[str, str]

    @staticmethod
    def load(source: Path) -> Guest:
        return Guest(source, dict(reversed(HEADER.findall(source.read_text()))))

    @property
    def exit(self) -> dict[str, int]:
        kind, number = self.header.get("expect", "exit 0").split()[:2]
        return {"code" if kind == "exit" else "signal": int(number)}

    @property
    def status(self) -> int:
        return self.exit["code"] if "code" in self.exit else 128 + self.exit["signal"]

    def build(self, directory: Path) -> Path:
        program = directory / self.source.stem
        compiler = shlex.split(self.header["build"])
        libraries = shlex.split(self.header.get("libs", ""))
        built = run([*compiler, f"-I{HERE}", self.source, "-o", program, *libraries], directory)
        require(built.status == 0, f"does not build: {built}")
        return program


def require(condition: bool, message: str) -> None:
    if not condition:
        raise Failure(message)


def run(argv: Sequence[str | Path], cwd: Path, timeout: float = TIMEOUT_SECONDS) -> Outcome:
    """Run a command in a process group of its own, which ends with it."""
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        child = subprocess.Popen(
            argv,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
        try:
            code = child.wait(timeout)
        except subprocess.TimeoutExpired:
            raise Failure(f"no end after {timeout} s: {shlex.join(map(str, argv))}") from None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        stdout.seek(0)
        stderr.seek(0)
        return Outcome(128 - code if code < 0 else code, stdout.read(), stderr.read())


def check_native(guest: Guest, program: Path, scratch: Path) -> None:
    native = run([program], scratch)
    if native.status != guest.status and "needs" in guest.header:
        raise Skip(guest.header["needs"])
    require(native.status == guest.status, f"natively: expected {guest.status}, got {native}")


def check_round_trip(pinball: str, guest: Guest, program: Path, scratch: Path) -> None:
    origin, elsewhere = scratch / "origin", scratch / "elsewhere"
    origin.mkdir()
    elsewhere.mkdir()
    copy = shutil.copy(program, origin)
    recorded = run([pinball, "record", "-o", scratch / "recorded", "--", copy], origin)
    require(recorded.status == guest.status, f"record: expected {guest.status}, got {recorded}")

    require((scratch / "recorded").is_dir(), "record left no pinball")
    moved = (scratch / "recorded").rename(scratch / "moved")
    shutil.rmtree(origin)
    verified = run([pinball, "verify", moved], elsewhere)
    require(verified.status == 0, f"verify: {verified}")

    replayed = run([pinball, "replay", moved], elsewhere)
    require(replayed.status == 0, f"replay: {replayed}")
    require(replayed.stdout == recorded.stdout, "replay: stdout differs from the recording's")
    require(replayed.stderr == recorded.stderr, "replay: stderr differs from the recording's")
    require(not any(elsewhere.iterdir()) and not origin.exists(), "replay wrote a file")

    described = run([pinball, "info", moved, "--json"], elsewhere)
    require(described.status == 0, f"info: {described}")
    info = json.loads(described.stdout)
    require(info["complete"] and info["exit"] == guest.exit, f"info: exit is {info['exit']}")
    if "instructions" in guest.header:
        expected = int(guest.header["instructions"].split()[0])
        require(info["instructions"] == expected, f"counted {info['instructions']}, not {expected}")


def check(guest: Guest, is_native: bool, pinball: str | None, repeat: int) -> None:
    with tempfile.TemporaryDirectory() as directory:
        program = guest.build(Path(directory))
        for _ in range(repeat):
            if is_native:
                with tempfile.TemporaryDirectory() as scratch:
                    check_native(guest, program, Path(scratch))
            if pinball is not None:
                with tempfile.TemporaryDirectory() as scratch:
                    check_round_trip(pinball, guest, program, Path(scratch))


def find_sources(names: Sequence[str | Path]) -> list[Path]:
    paths = [Path(name).resolve() if Path(name).exists() else HERE / name for name in names]
    found = [file for path in paths for file in ([path] if path.is_file() else path.rglob("*"))]
    return sorted(file for file in found if file.suffix in SUFFIXES)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--pinball", type=os.path.abspath, help="the binary to check")
    parser.add_argument("--native", action="store_true", help="run each guest natively first")
    parser.add_argument("--repeat", type=int, default=1)
    parser.add_argument("guests", nargs="+", help="files or folders")
    options = parser.parse_args()
    if not options.native and options.pinball is None:
        parser.error("give --native, --pinball or both")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    sources = find_sources(options.guests)
    if not sources:
        parser.error("no guest there")
    failed = []
    skipped = 0
    for source in sources:
        try:
            check(Guest.load(source), options.native, options.pinball, options.repeat)
        except Skip as needs:
            skipped += 1
            print(f"skipped: {source.name} needs {needs}", file=sys.stderr, flush=True)
        except Failure as failure:
            failed.append(source.stem)
            print(f"FAIL {source.parent.name}/{source.name}: {failure}", flush=True)
    tried = len(sources) - skipped
    print(f"{tried - len(failed)} of {tried} guests pass", *failed, sep="; ")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
