"""The workloads: preparing them, choosing among them, and running private copies."""

import contextlib
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from .process import Failure, Limit, Run, execute

PROJECT = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Workload:
    name: str
    kind: str  # its class
    argv: list[str]
    directory: Path
    env: dict[str, str]
    stdin: str | None
    outputs: list[str]
    stable_stdout: bool
    jit: bool
    text_bytes: int | None = None  # cut the input file `text` to this length


@dataclass(frozen=True)
class Result:
    run: Run
    outputs: dict[str, str | None]  # digests; None for a file that was not written


@dataclass(frozen=True)
class Copy:
    """A workload in a directory of its own, so that the prepared one stays as it is."""

    workload: Workload
    cwd: Path

    def run(
        self,
        argv: Sequence[str | Path],
        limit: Limit | None = None,
        watch_memory: bool = False,
        cache: Path | None = None,
    ) -> Result:
        workload = self.workload
        for name in workload.outputs:
            (self.cwd / name).unlink(missing_ok=True)
        stdin = self.cwd / workload.stdin if workload.stdin else None
        env = workload.env | ({"PINBALL_CACHE": str(cache)} if cache else {})
        run = execute(argv, self.cwd, env=env, stdin=stdin, limit=limit, watch_memory=watch_memory)
        return Result(run, {name: digest(self.cwd / name) for name in workload.outputs})

    def run_natively(self) -> Result:
        result = self.run(self.workload.argv)
        result.run.require_status(0, "native")
        return result


def digest(path: Path) -> str | None:
    return hashlib.sha1(path.read_bytes()).hexdigest() if path.exists() else None


def require_same(workload: Workload, result: Result, native: Result) -> None:
    if workload.stable_stdout and result.run.stdout != native.run.stdout:
        raise Failure("stdout differs from native")
    for name in workload.outputs:
        if result.outputs[name] != native.outputs[name]:
            raise Failure(f"{name} differs from native")


@contextlib.contextmanager
def private_copy(workload: Workload) -> Iterator[Copy]:
    with tempfile.TemporaryDirectory() as parent:
        cwd = Path(parent, workload.directory.name)
        shutil.copytree(workload.directory, cwd, symlinks=True)
        # Some workloads read a folder that lies beside their own.
        named = {argument.removeprefix("../") for argument in workload.argv[1:]}
        for sibling in workload.directory.parent.iterdir():
            if sibling.name in named and sibling != workload.directory:
                shutil.copytree(sibling, Path(parent, sibling.name))
        if workload.text_bytes is not None:
            os.truncate(cwd / "text", workload.text_bytes)
        yield Copy(workload, cwd)


def install(*packages: str) -> None:
    subprocess.run([PROJECT / "tests/install-packages", *packages], check=True)


def prepare() -> Path:
    directory = PROJECT / "target/workloads"
    if not (directory / "workloads.json").exists():
        script = [sys.executable, str(PROJECT / "benchmarks/workloads/workloads.py")]
        install(*subprocess.check_output([*script, "packages"], text=True).split())
        subprocess.run([*script, "prepare", directory], check=True, stdout=sys.stderr)
    return directory


def load(directory: Path | None) -> list[Workload]:
    """The workloads in a prepared directory; with none, prepare them under target/."""
    directory = (directory or prepare()).resolve()
    listing = directory / "workloads.json"
    if not listing.exists():
        raise SystemExit(f"{listing} is missing: leave out --workloads to have it prepared")
    return [
        Workload(
            name=entry["name"],
            kind=entry["class"],
            argv=entry["argv"],
            directory=directory / entry["cwd"],
            env=entry["env"],
            stdin=entry.get("stdin"),
            outputs=entry["outputs"],
            stable_stdout=entry["stable_stdout"],
            jit=entry.get("jit", False),
        )
        for entry in json.loads(listing.read_text())
    ]


def choose(workloads: list[Workload], names: Sequence[str]) -> list[Workload]:
    """The workloads with these names or classes; with no name, all."""
    known = {name for each in workloads for name in (each.name, each.kind)}
    if unknown := sorted(set(names) - known):
        raise SystemExit(f"no workload or class {unknown[0]}: try {', '.join(sorted(known))}")
    return [each for each in workloads if not names or {each.name, each.kind} & set(names)]


def find_pinball(given: str | None) -> str:
    """The binary that the user named, or else a release build of this checkout."""
    if given is None:
        subprocess.run(["cargo", "build", "--release", "-p", "pinball"], cwd=PROJECT, check=True)
        given = str(PROJECT / os.environ.get("CARGO_TARGET_DIR", "target") / "release/pinball")
    found = shutil.which(given)
    if found is None:
        raise SystemExit(f"{given} is not a program: leave out --pinball to have it built")
    return os.path.abspath(found)
