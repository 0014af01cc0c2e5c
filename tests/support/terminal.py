"""A pseudo-terminal, and what a person would see on it."""

import fcntl
import os
import re
import select
import struct
import subprocess
import sys
import termios
import time

_PIECE = re.compile(r"\x1b\[([?\d;]*) ?([A-Za-z])|(.)", re.DOTALL)
# Makes the terminal the controlling one, so that Ctrl-C is a signal, and then runs the command.
_LAUNCH = (
    "import fcntl, os, signal, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0); "
    "signal.signal(signal.SIGINT, signal.SIG_DFL); os.execv(sys.argv[1], sys.argv[1:])"
)


def seen(output, height=24):
    """The scrollback and the screen. The cursor cannot go up into what has scrolled off."""
    lines, row, column = [""], 0, 0
    for argument, code, character in _PIECE.findall(output):
        count = int(argument) if argument.isdigit() else 1
        if character == "\n":
            row, column = row + 1, 0
            lines += [""] * (row + 1 - len(lines))
        elif character == "\r":
            column = 0
        elif character == "\b" or code == "D":
            column = max(0, column - count)
        elif character:
            lines[row] = lines[row][:column].ljust(column) + character + lines[row][column + 1 :]
            column += 1
        elif code == "A":
            row = max(row - count, len(lines) - height, 0)
        elif code == "C":
            column += count
        elif code in "JK":
            lines[row] = "" if argument == "2" else lines[row][:column]
            if code == "J":
                lines[row + 1 :] = [""] * len(lines[row + 1 :])
    return "\n".join(line.rstrip() for line in lines).strip("\n")


class Terminal:
    def __init__(self, command, environment):
        self._near, far = os.openpty()
        fcntl.ioctl(far, termios.TIOCSWINSZ, struct.pack("4H", 24, 200, 0, 0))
        self.process = subprocess.Popen(
            [sys.executable, "-c", _LAUNCH, *map(str, command)],
            stdin=far,
            stdout=far,
            stderr=far,
            start_new_session=True,
            env=os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"} | environment,
        )
        os.close(far)
        self.output = b""

    @property
    def text(self):
        return seen(self.output.decode(errors="replace"))

    def press(self, keys):
        os.write(self._near, keys.encode())

    def wait_for(self, pattern):
        deadline = time.monotonic() + 60
        while not re.search(pattern, self.text, re.DOTALL):
            assert time.monotonic() < deadline, f"{pattern!r} is not in:\n{self.text}"
            if select.select([self._near], [], [], 1)[0]:
                self.output += os.read(self._near, 1 << 16)

    def wait_for_prompt(self, after=""):
        self.wait_for(after + r".*\n>\Z")

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._near)
