#!/usr/bin/env python3
"""Drive lldb, Delve and gdb's debug adapter on replays. They are too large for CI.

    tests/front_ends.py --adapter /path/to/gdb-15-or-later --lldb lldb --delve dlv

Only the front ends that are named are tried. Delve needs `go`. Exits 1 if one misbehaves.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import IO, Any

PROJECT = Path(__file__).resolve().parent.parent
PROGRAMS = PROJECT / "tests/e2e/programs"
GO_SOURCE = """package main

func work(name string, done chan int) {
	done <- len(name)
}

func main() {
	done := make(chan int)
	go work("seven!!", done)
	length := <-done
	println(length)
}
"""
Message = dict[str, Any]


class Check:
    def __init__(self, pinball: str, directory: Path) -> None:
        self.pinball, self.directory = pinball, directory

    def run(self, *argv: str | Path, typed: str = "") -> str:
        return subprocess.run(
            argv,
            cwd=self.directory,
            input=typed,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=300,
            check=False,
        ).stdout

    def record(self, source: str) -> None:
        self.run("gcc", "-g", "-shared", "-fPIC", PROGRAMS / "plugin.c", "-o", "plugin.so")
        self.run("gcc", "-g", "-pthread", PROGRAMS / source, "-o", "program")
        self.run(self.pinball, "record", "--force", "-o", "run", "--", "./program")

    def debug(self, debugger: str, *arguments: str, typed: str = "") -> str:
        argv = [self.pinball, "debug", "run", "--debugger", debugger, "--", *arguments]
        return self.run(*argv, typed=typed)


def require_in_order(text: str, *expected: str) -> None:
    rest = text
    for words in expected:
        _, found, rest = rest.partition(words)
        assert found, f"no {words!r} in its place in:\n{text}"


def check_lldb(check: Check, lldb: str) -> None:
    def session(*commands: str) -> str:
        options = [word for command in commands for word in ("-o", command)]
        return check.debug(lldb, "--batch", *options, typed="quit\ny\n")

    check.record("host.c")
    call = 'p (int)strlen("four") + plug(100)'
    shown = session("b plug", "c", call, "finish", "p plug(7)", "p total = 5", "p total")
    require_in_order(shown, "plug(x=4)", "204", "Return value", "= 8", "14", "error")
    shown = session("monitor goto plug", "c")
    require_in_order(shown, "arrived", "plugin.so`plug")
    check.record("corrupts.c")
    shown = session("b halve", "b 30", "c", "c", "watch set var pointer", "reverse-continue")
    require_in_order(shown, "halve(value=5)", "corrupts.c:30", "a use of", "corrupts.c:19")


def check_delve(check: Check, delve: str) -> None:
    (check.directory / "main.go").write_text(GO_SOURCE)
    check.run("go", "build", "-gcflags=-N -l", "-o", "program", "main.go")
    check.run(check.pinball, "record", "--force", "-o", "run", "--", "./program")
    typed = "break main.go:4\nbreak main.go:10\nc\nc\ngoroutines\nclearall\nbreak main.go:11\nc\n"
    options = ["--allow-non-terminal-interactive", "--check-go-version=false"]
    shown = check.debug(delve, *options, typed=typed + "print length * 6\nc\nc\nquit\n")
    require_in_order(shown, "main.go:4", "main.work", "main.go:11", "42", "exited with status 0")


class Editor:
    """The client's side of the Debug Adapter Protocol."""

    def __init__(self, requests: IO[bytes], messages: IO[bytes]) -> None:
        self.requests, self.messages = requests, messages
        self.sequence = 0
        self.unread: list[Message] = []

    def send(self, command: str, **arguments: Any) -> int:
        self.sequence += 1
        request = {"seq": self.sequence, "type": "request", "command": command}
        body = json.dumps(request | {"arguments": arguments}).encode()
        self.requests.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        self.requests.flush()
        return self.sequence

    def take(self, key: str, value: object) -> Message:
        while not (found := [it for it in self.unread if it.get(key) == value]):
            header = self.messages.readline()
            assert header.startswith(b"Content-Length: "), f"{header!r} after {self.unread}"
            self.messages.readline()
            self.unread.append(json.loads(self.messages.read(int(header.split()[1]))))
        self.unread.remove(found[0])
        assert found[0].get("success", True), found[0]
        return dict(found[0].get("body") or {})

    def ask(self, command: str, **arguments: Any) -> Message:
        return self.take("request_seq", self.send(command, **arguments))

    def move(self, command: str, thread: int) -> tuple[str, Message]:
        """Returns why it has stopped, and the top frame."""
        self.ask(command, threadId=thread)
        stop = self.take("event", "stopped")
        return stop["reason"], self.ask("stackTrace", threadId=stop["threadId"])["stackFrames"][0]


def check_adapter(check: Check, gdb: str) -> None:
    check.record("corrupts.c")
    argv = ["timeout", "300", check.pinball, "debug", "run", "--dap", "--debugger", gdb]
    pipe = subprocess.PIPE
    with subprocess.Popen(argv, cwd=check.directory, stdin=pipe, stdout=pipe) as adapter:
        assert adapter.stdin and adapter.stdout
        editor = Editor(adapter.stdin, adapter.stdout)
        assert editor.ask("initialize", adapterID="pinball")["supportsStepBack"]
        launch = editor.send("launch")
        editor.ask("configurationDone")
        editor.take("request_seq", launch)
        editor.take("event", "stopped")
        reason, frame = editor.move("continue", 1)
        assert (reason, frame["line"]) == ("signal", 30), frame
        source = {"path": str(PROGRAMS / "corrupts.c")}
        editor.ask("setBreakpoints", source=source, breakpoints=[{"line": 20}])
        reason, frame = editor.move("reverseContinue", 1)
        assert (reason, frame["name"], frame["line"]) == ("breakpoint", "corrupt", 20), frame
        reason, frame = editor.move("stepBack", 2)
        assert (reason, frame["line"]) == ("step", 19), frame
        assert editor.ask("evaluate", expression="*pointer", frameId=frame["id"])["result"] == "42"
        editor.ask("disconnect")
    assert adapter.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--pinball", default=str(PROJECT / "target/debug/pinball"))
    checks = {"adapter": check_adapter, "lldb": check_lldb, "delve": check_delve}
    for name in checks:
        parser.add_argument(f"--{name}", metavar="PROGRAM", action="append", default=[])
    options, status = vars(parser.parse_args()), 0
    for name, run in checks.items():
        for program in options[name]:
            with tempfile.TemporaryDirectory() as scratch:
                try:
                    run(Check(options["pinball"], Path(scratch)), program)
                    print(f"{program}: ok")
                except AssertionError as failure:
                    print(f"{program}: {failure}")
                    status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
