"""Run one command in a session of its own, and measure it."""

import contextlib
import os
import select
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

POLL_SECONDS = 0.25
# Set on Ctrl-C, which reaches neither other sessions nor other threads.
interrupted = threading.Event()


class Failure(Exception):
    """A run did not do what it should."""


@dataclass(frozen=True)
class Limit:
    wall_seconds: float = 900
    cpu_seconds: float | None = None


@dataclass(frozen=True)
class Run:
    status: int  # as a shell reports it: 128 + N for signal N
    stopped: bool  # by its limit
    stdout: bytes
    stderr: bytes
    start: float
    end: float
    cpu_seconds: float  # of the whole process tree
    peak_bytes: int | None  # resident, in the largest process

    @property
    def wall_seconds(self) -> float:
        return self.end - self.start

    def require_status(self, expected: int, what: str) -> None:
        if self.stopped:
            raise Failure(f"{what}: no end after {self.wall_seconds:.0f} s")
        if self.status != expected:
            message = self.stderr[-300:].decode(errors="replace").strip()
            raise Failure(f"{what}: status {self.status}, not {expected}: {message!r}")


def session_cpu_seconds(session: int) -> float:
    ticks = 0
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if os.getsid(int(pid)) == session:
                fields = Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].split()
                ticks += sum(map(int, fields[11:15]))  # utime, stime, cutime, cstime
    return ticks / os.sysconf("SC_CLK_TCK")


def ends_within(pid: int, limit: Limit) -> bool:
    deadline = time.monotonic() + limit.wall_seconds
    with os.fdopen(os.pidfd_open(pid)) as process:
        while (left := deadline - time.monotonic()) > 0:
            if select.select([process], [], [], min(left, POLL_SECONDS))[0]:
                return True
            if interrupted.is_set():
                raise KeyboardInterrupt
            if limit.cpu_seconds and session_cpu_seconds(pid) > limit.cpu_seconds:
                break
    return False


def execute(
    argv: Sequence[str | Path],
    cwd: Path,
    *,
    env: Mapping[str, str] | None = None,
    stdin: Path | None = None,
    limit: Limit | None = None,
    watch_memory: bool = False,
) -> Run:
    with (
        open(stdin or os.devnull, "rb") as source,
        tempfile.TemporaryFile() as stdout,
        tempfile.TemporaryFile() as stderr,
        tempfile.NamedTemporaryFile() as memory,
    ):
        if watch_memory:
            # The peak of our own child would start at this interpreter's size.
            argv = ["/usr/bin/time", "--quiet", "-f", "%M", "-o", memory.name, *argv]
        environment = {**os.environ, **(env or {})}
        start = time.monotonic()
        child = subprocess.Popen(
            argv,
            cwd=cwd,
            env=environment,
            stdin=source,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
        try:
            ended = ends_within(child.pid, limit or Limit())
            end = time.monotonic()
            unreaped_cpu = 0.0 if ended else session_cpu_seconds(child.pid)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            _, status, usage = os.wait4(child.pid, 0)
            child.returncode = code = os.waitstatus_to_exitcode(status)
        stdout.seek(0)
        stderr.seek(0)
        kilobytes = memory.read().strip()
        return Run(
            status=128 - code if code < 0 else code,
            stopped=not ended,
            stdout=stdout.read(),
            stderr=stderr.read(),
            start=start,
            end=end,
            cpu_seconds=max(usage.ru_utime + usage.ru_stime, unreaped_cpu),
            peak_bytes=int(kilobytes) * 1024 if kilobytes else None,
        )
