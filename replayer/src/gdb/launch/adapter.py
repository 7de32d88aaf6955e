"""Teaches gdb's own debug adapter to go backwards, and to open the replay."""

from typing import Any

import gdb
from gdb.dap.events import exec_and_expect_stop
from gdb.dap.server import _commands, capability, request
from gdb.dap.state import set_thread


def open_replay(**_: Any) -> Any:
    """The command line has chosen the pinball, so a request needs no arguments."""
    return attach(target=target)


target = gdb.convenience_variable("pinball_socket").string()
attach = _commands["attach"]
_commands.update(attach=open_replay, launch=open_replay)


@capability("supportsStepBack")
@request("stepBack", response=False)
def step_back(*, threadId: int, granularity: str = "statement", **_: Any) -> None:
    set_thread(threadId)
    exec_and_expect_stop("reverse-nexti" if granularity == "instruction" else "reverse-next")


@request("reverseContinue", response=False)
def reverse_continue(*, threadId: int, **_: Any) -> None:
    set_thread(threadId)
    exec_and_expect_stop("reverse-continue")
