"""Teaches gdb's own debug adapter to go backwards, and to open the replay."""

from typing import Any

import gdb
from gdb.dap import server
from gdb.dap.events import exec_and_expect_stop
from gdb.dap.state import set_thread


def open_replay(**_: Any) -> Any:
    """The command line has chosen the pinball, so a request needs no arguments."""
    return attach(target=target)


target = gdb.convenience_variable("pinball_socket").string()
attach = server._commands["attach"]
server._commands.update(attach=open_replay, launch=open_replay)


@server.capability("supportsStepBack")
@server.request("stepBack", response=False)
def step_back(*, threadId: int, granularity: str = "statement", **_: Any) -> None:
    set_thread(threadId)
    exec_and_expect_stop("reverse-nexti" if granularity == "instruction" else "reverse-next")


@server.request("reverseContinue", response=False)
def reverse_continue(*, threadId: int, **_: Any) -> None:
    set_thread(threadId)
    exec_and_expect_stop("reverse-continue")
