"""Runs a command on a terminal and types into it. It exits as the command does, if the terminal is left as it was."""

import os
import pty
import subprocess
import sys
import termios
from fcntl import ioctl
from struct import pack

outer, inner = pty.openpty()


def resize(rows: int, columns: int) -> None:
    ioctl(outer, termios.TIOCSWINSZ, pack("4H", rows, columns, 0, 0))


def take_terminal() -> None:
    os.setsid()
    ioctl(inner, termios.TIOCSCTTY, 0)


def expect(keys: str, text: str) -> None:
    os.write(outer, keys.encode())
    screen = b""
    while text.encode() not in screen:
        chunk = os.read(outer, 4096)
        sys.stderr.buffer.write(chunk)
        sys.stderr.flush()
        screen += chunk


resize(31, 97)
before = termios.tcgetattr(outer)
command = subprocess.Popen(sys.argv[1:], stdin=inner, stdout=inner, stderr=inner, preexec_fn=take_terminal)  # noqa: PLW1509
# So that a read fails if the command ends early.
os.close(inner)
expect("", "sandbox")
expect("tail -n 1 log\r", "three")
expect("stty size\r", "31 97")
# While a command runs, since readline reads the size and writes it back before each prompt.
expect('echo a$((1 + 1))loop; until [ "$(stty size)" = "40 120" ]; do sleep 0.05; done; echo resized\r', "a2loop")
resize(40, 120)
expect("", "resized")
expect("sh -c 'echo a$((1 + 1))sleep; exec sleep 999'\r", "a2sleep")
expect("\x03echo status $?\r", "status 130")
os.write(outer, b"exit 5\r")
code = command.wait()
sys.exit(code if termios.tcgetattr(outer) == before else 1)
