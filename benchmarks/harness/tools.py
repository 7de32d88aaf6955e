"""The commands that are measured: ours and the peers'."""

import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path

from .process import Limit, execute
from .workload import Workload

PEERS = ["valgrind", "qemu", "rr"]
RECORDING = "record"  # a tool's product is named after the tool


class Output(Enum):
    """What a tool's output must equal."""

    NATIVE = auto()
    RECORDED = auto()
    ITS_OWN = auto()


@dataclass(frozen=True)
class Tool:
    name: str
    # The command line, given the workload and the folder for products.
    argv: Callable[[Workload, Path], list[str]]
    output: Output = Output.ITS_OWN
    is_peer: bool = False
    reads_recording: bool = False
    capped: bool = False
    has_empty_cache: bool = False


def wrapper(name: str, *words: str, is_peer: bool = False, capped: bool = False) -> Tool:
    """A tool that runs the workload. `{out}` stands for the path of its product."""

    def argv(workload: Workload, products: Path) -> list[str]:
        return [word.replace("{out}", str(products / name)) for word in words] + workload.argv

    return Tool(name, argv, Output.NATIVE, is_peer=is_peer, capped=capped)


def reader(pinball: str, name: str, *options: str, output: Output = Output.ITS_OWN) -> Tool:
    """The subcommand `name`, applied to the recording."""

    def argv(_: Workload, products: Path) -> list[str]:
        rest = [word.replace("{out}", str(products / name)) for word in options]
        return [pinball, name, str(products / RECORDING), *rest]

    return Tool(name, argv, output, reads_recording=True)


def control() -> Tool:
    return wrapper("control")


def record(pinball: str) -> Tool:
    return wrapper(RECORDING, pinball, "record", "-o", "{out}", "--")


def record_cold(pinball: str) -> Tool:
    return replace(wrapper("cold", pinball, "record", "-o", "{out}", "--"), has_empty_cache=True)


def record_without_checkpoints(pinball: str) -> Tool:
    return wrapper("no-checkpoints", pinball, "record", "--no-checkpoints", "-o", "{out}", "--")


def replay(pinball: str) -> Tool:
    return reader(pinball, "replay", output=Output.RECORDED)


def threadings(pinball: str) -> list[Tool]:
    """The default on all cores, its replay on one, and threads that take turns."""
    turns = wrapper("turns", pinball, "record", "--threads", "turns", "-o", "{out}", "--")
    serial = replace(
        reader(pinball, "replay", "--jobs", "1", output=Output.RECORDED), name="serial"
    )
    of_turns = Tool(
        "turns-replay", lambda _, products: [pinball, "replay", str(products / "turns")]
    )
    return [record(pinball), turns, replay(pinball), serial, of_turns]


def pinpoints(pinball: str) -> Tool:
    return Tool("pinpoints", wrapper("pinpoints", pinball, "pinpoints", "-o", "{out}", "--").argv)


def sha256sum() -> Tool:
    def argv(_: Workload, products: Path) -> list[str]:
        return ["sha256sum", *map(str, files_in(products / RECORDING))]

    return Tool("sha256sum", argv, reads_recording=True)


def files_in(directory: Path) -> list[Path]:
    return sorted(path for path in directory.rglob("*") if path.is_file())


def peer(name: str, program: str, *options: str, capped: bool = True) -> list[Tool]:
    """The peer, if it is installed."""
    path = shutil.which(program)
    return [wrapper(name, path, *options, is_peer=True, capped=capped)] if path else []


def valgrind(name: str, *options: str, capped: bool = True) -> list[Tool]:
    tool = "none" if name == "valgrind" else name
    return peer(name, "valgrind", "-q", "--vgdb=no", f"--tool={tool}", *options, capped=capped)


def rr_starts() -> bool:
    """rr needs a hardware counter, which most virtual machines lack."""
    with tempfile.TemporaryDirectory() as scratch:
        argv = ["rr", "record", "-o", "trace", "true"]
        return (
            bool(shutil.which("rr")) and execute(argv, Path(scratch), limit=Limit(20)).status == 0
        )


def recording_peers() -> list[Tool]:
    return [
        *valgrind("valgrind", "--trace-children=yes"),
        *peer("qemu", "qemu-x86_64"),
        *(peer("rr", "rr", "record", "-o", "{out}") if rr_starts() else []),
    ]
