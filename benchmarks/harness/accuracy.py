"""Figures other than time: the error of regions, and profiles compared with callgrind's."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .measure import Trial
from .process import Failure
from .workload import private_copy

COMPARED_FUNCTIONS = 10


def last_json_object(stdout: bytes) -> dict[str, Any]:
    """A report, which the program's own output may precede."""
    text = stdout.decode(errors="replace").rstrip()
    for brace in reversed(list(re.finditer(r"\{", text))):
        try:
            return dict(json.loads(text[brace.start() :]))
        except ValueError:
            continue
    raise Failure("no JSON report on stdout")


def figures_in(check: Any, name: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object with an "error", at any depth, named by its key or its "name"."""
    if isinstance(check, dict) and "error" in check and "whole" in check:
        yield str(check.get("name", check.get("figure", name))), check
    elif isinstance(check, dict):
        for key, value in check.items():
            yield from figures_in(value, key)
    elif isinstance(check, list):
        for index, value in enumerate(check):
            yield from figures_in(value, f"{name} {index}")


def region_errors(trial: Trial, pinball: str) -> dict[str, Any]:
    """Run `pinpoints` again with `--check`, over what the timed run left."""
    options = ["-o", str(trial.products / "pinpoints"), "--check", "--json"]
    with private_copy(trial.workload) as copy:
        run = copy.run([pinball, "pinpoints", *options, "--", *trial.workload.argv]).run
    # The status is 1 when the error is large, and such a figure is to be reported too.
    run.require_status(min(run.status, 1), "pinpoints --check")
    figures = dict(figures_in(last_json_object(run.stdout).get("check")))
    if not figures:
        raise Failure('pinpoints --check reported no figure under "check"')
    return figures


def unversioned(symbol: str) -> str:
    return symbol if symbol.endswith("@plt") else symbol.partition("@")[0]


def callgrind_self_counts(path: Path) -> Counter[str]:
    counts: Counter[str] = Counter()
    function, after_call = "", False
    for line in path.read_text(errors="replace").splitlines():
        if line.startswith("fn="):
            function = unversioned(line.removeprefix("fn="))
        elif line[:1].isdigit() and not after_call:  # after `calls=` stands the callee's cost
            counts[function] += sum(map(int, line.split()[1:2]))
        after_call = line.startswith("calls=")
    return counts


def profile_counts(trial: Trial) -> dict[str, Any]:
    """Our instruction counts beside callgrind's, in all and for the hottest shared functions."""
    theirs = callgrind_self_counts(trial.products / "callgrind")
    report = last_json_object(trial.stdout["profile"])
    ours: Counter[str] = Counter()
    for function in report["functions"]:
        ours[unversioned(function["name"])] += function["self"]
    # callgrind also has names from this machine's separate debug files, which no pinball holds.
    named = [name for name, _ in theirs.most_common() if name in ours]
    counts = {"(all)": {"pinball": report["instructions"], "callgrind": theirs.total()}}
    for name in named[:COMPARED_FUNCTIONS]:
        counts[name] = {"pinball": ours[name], "callgrind": theirs[name]}
    return counts
