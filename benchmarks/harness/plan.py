"""Which tools meet which workloads, for each section."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from . import tools
from .tools import Tool
from .workload import Workload

SECTIONS = [
    "record",
    "parallel",
    "checkpoints",
    "bbv",
    "pinpoints",
    "check",
    "trace",
    "profile",
    "verify",
    "scaling",
]


@dataclass(frozen=True)
class Study:
    group: str
    workload: Workload
    tools: list[Tool]
    rounds: int | None = None  # if not the usual number for its method

    @property
    def is_pinned(self) -> bool:
        return self.group in ("cpu", "threads", "jit")


def class_studies(
    pinball: str, workloads: list[Workload], sections: list[str], peers: list[str]
) -> Iterator[Study]:
    """The sections on whole workloads, which share one recording and one native companion."""
    installed = [tool for tool in tools.recording_peers() if tool.name in peers]
    for workload in workloads:
        if "parallel" in sections and workload.kind in ("threads", "contention"):
            yield Study("parallel", workload, [tools.control(), *tools.threadings(pinball)])
        if workload.kind == "contention":
            continue
        chosen, is_tree = [], workload.kind in ("processes", "builds")
        if "record" in sections:
            chosen.append(tools.replay(pinball))
        if "record" in sections and workload.kind != "growth":
            chosen.append(tools.record_cold(pinball))
            # qemu would leave the children to run natively.
            chosen += [t for t in installed if t.name != "qemu" or not is_tree]
        if workload.kind == "cpu" and "checkpoints" in sections:
            chosen.append(tools.record_without_checkpoints(pinball))
        if workload.kind == "cpu" and "bbv" in sections:
            chosen.append(tools.reader(pinball, "bbv", "-o", "{out}"))
            if "valgrind" in peers:
                chosen += tools.valgrind("exp-bbv", "--bb-out-file={out}")
        if chosen:
            chosen.insert(0, tools.record(pinball))
        if chosen:
            group = "jit" if workload.jit else workload.kind
            yield Study(group, workload, [tools.control(), *chosen])
        # It works on several cores, so its time is the wall's.
        if workload.kind == "cpu" and {"pinpoints", "check"} & set(sections):
            yield Study("pinpoints", workload, [tools.pinpoints(pinball)], rounds=1)


def section_studies(
    pinball: str, workloads: list[Workload], sections: list[str], peers: list[str]
) -> Iterator[Study]:
    """The sections with workloads of their own size: a trace takes 64 bytes an instruction."""
    named = {workload.name: workload for workload in workloads}
    record, verify = tools.record(pinball), tools.reader(pinball, "verify")

    def valgrind(name: str, *options: str) -> list[Tool]:
        return tools.valgrind(name, *options, capped=False) if "valgrind" in peers else []

    def weather(name: str, steps: int) -> Workload:
        return replace(named["weather"], name=name, argv=["./weather", str(steps)])

    def dd(name: str, blocks: int) -> Workload:
        argv = [word for word in named["dd"].argv if not word.startswith("count=")]
        return replace(named["dd"], name=name, argv=[*argv, f"count={blocks}"])

    if "trace" in sections:
        trace = tools.reader(pinball, "trace", "--format", "champsim", "-o", "{out}")
        lackey = valgrind("lackey", "--trace-mem=yes", "--log-file={out}")
        short = replace(named["bzip2"], name="bzip2 20 kB", text_bytes=20_000)
        yield Study("trace", short, [record, trace, *lackey])
    if "profile" in sections:
        profile = tools.reader(pinball, "profile", "--view", "hotspots", "--json")
        plain = ["--compress-strings=no", "--compress-pos=no", "--separate-recs=1", "--skip-plt=no"]
        callgrind = valgrind("callgrind", *plain, "--callgrind-out-file={out}")
        perl = replace(named["perl"], name="perl 600 kB", text_bytes=600_000)
        bzip2 = replace(named["bzip2"], name="bzip2 2 MB", text_bytes=2_000_000)
        for workload in (weather("weather 60 steps", 60), perl, bzip2):
            yield Study("profile", workload, [record, profile, *callgrind])
    if "verify" in sections:
        mostly_events = dd("dd 200,000 blocks", 200_000)
        for workload in (named["sphinx"], named["python-start"], mostly_events):
            yield Study("verify", workload, [record, verify, tools.sha256sum()])
    if "scaling" in sections:
        for times in (1, 10):
            for workload in (
                weather(f"weather {times}x", 100 * times),
                dd(f"dd {times}x", 70_000 * times),
            ):
                yield Study("scaling", workload, [record, tools.replay(pinball), verify])
