"""Shows the binary's progress reports: as bars in a notebook or a terminal, and as an occasional line elsewhere."""

import html
import importlib
import shutil
import sys
import time
from typing import Any, TypedDict

BAR_WIDTH = 12
SECONDS_BETWEEN_LINES = 10


class Report(TypedDict):
    id: str
    done: int
    total: int
    text: str


class Progress:
    """Shows no progress, and passes evalq's other messages on."""

    def __init__(self) -> None:
        self.latest: dict[str, Report] = {}

    def report(self, report: Report) -> None:
        self.latest[report["id"]] = report
        self.draw()

    def note(self, line: str) -> None:
        print(line, file=sys.stderr, flush=True)

    def draw(self) -> None:
        pass

    def clear(self) -> None:
        pass


class Lines(Progress):
    def __init__(self) -> None:
        super().__init__()
        self.drawn_at = time.monotonic()

    def draw(self) -> None:
        if time.monotonic() - self.drawn_at >= SECONDS_BETWEEN_LINES:
            self.drawn_at = time.monotonic()
            for run, report in self.latest.items():
                self.note(f"{run}: {report['text']}")


class Terminal(Progress):
    height = 0

    def note(self, line: str) -> None:
        self.clear()
        super().note(line)

    def draw(self) -> None:
        self.clear()
        # A line that wraps or scrolls away could not be erased.
        columns, rows = shutil.get_terminal_size()
        for run, report in list(self.latest.items())[: rows - 1]:
            filled = BAR_WIDTH * report["done"] // max(report["total"], 1)
            super().note(f"{run} {'█' * filled:░<{BAR_WIDTH}} {report['text']}"[: columns - 1])
            self.height += 1

    def clear(self) -> None:
        print("\x1b[A\x1b[2K" * self.height, end="", file=sys.stderr, flush=True)
        self.height = 0


class Notebook(Progress):
    handle: Any = None

    def draw(self) -> None:
        bars = (
            f"<div><code>{run}</code> <progress value='{report['done']}' max='{max(report['total'], 1)}'></progress> "
            f"{html.escape(report['text'])}</div>"
            for run, report in self.latest.items()
        )
        content = {"text/html": "".join(bars)}
        if self.handle is None:
            self.handle = importlib.import_module("IPython.display").display(content, raw=True, display_id=True)
        else:
            self.handle.update(content, raw=True)

    def clear(self) -> None:
        if self.handle is not None:
            self.handle.update({"text/html": ""}, raw=True)


def for_this_output() -> Progress:
    ipython = sys.modules.get("IPython")
    if ipython is not None and hasattr(ipython.get_ipython(), "kernel"):
        return Notebook()
    return Terminal() if sys.stderr.isatty() else Lines()
