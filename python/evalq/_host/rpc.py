"""A host's end of the pipe to its worker: one JSON object on each line, with many requests open at once.

    worker -> host   {"id": 1, "method": "score", "params": ...}        {"cancel": 1}
    host -> worker   {"id": 1, "result": ...}                           {"id": 1, "error": {"kind": ..., "message": ...}}
    host -> worker   {"call": 7, "for": 1, "method": "ask", "params": ...}        {"call": 7, "for": 1} gives it up
    worker -> host   {"call": 7, "result": ...}                         {"call": 7, "error": ...}
    host -> worker   {"idle": 12, "memory": 31457280}

`idle` says how many lines the host has read, and that it has nothing left to compute. The worker waits for it before it
sends more work, so it knows whose code is running, and a slow function holds up nothing that another host could take.
"""

import asyncio
import contextlib
import itertools
import json
import os
import resource
import select
import selectors
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any

Call = Callable[[str, Any], Awaitable[Any]]
Handler = Callable[[Any, Call], Awaitable[Any]]

# Threads that use under a twentieth of a core for this many seconds are asleep, or wait for each other.
_THREAD_WINDOW = 0.02
_MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024
_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode
_computing_threads = 0


class Error(Exception):
    """Ends a request with an error of this kind, and with no traceback."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


class TrialError(Exception):
    """A call to evalq failed. `ended_by` names the limit, if one ended the trial.

    Catching it changes what becomes of the trial only where `recoverable` is true.
    """

    def __init__(self, message: str, ended_by: str | None = None, recoverable: bool = False) -> None:
        super().__init__(message)
        self.ended_by = ended_by
        self.recoverable = recoverable


@contextlib.contextmanager
def computing_threads(change: int) -> Iterator[None]:
    """Counts a thread in (1) or out (-1) of those that keep the host from being idle. Use it on the main thread."""
    global _computing_threads
    _computing_threads += change
    try:
        yield
    finally:
        _computing_threads -= change


def describe(error: BaseException) -> str:
    """The exception on the first line, since summaries show only that, and then its traceback through users' code."""
    report = traceback.TracebackException.from_exception(error)
    own = (os.path.dirname(__file__), os.path.dirname(threading.__file__) + "/importlib", "<frozen importlib")
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(own)]
    headline = f"{type(error).__name__}: {report}".strip().removesuffix(":").splitlines()[0]
    lines = "".join(report.format()).rstrip()
    return lines if lines.startswith(headline) else f"{headline}\n{lines}"


class _Server(selectors.DefaultSelector):
    """Also the event loop's selector, which is the one place that sees when the loop has nothing to run."""

    def __init__(self, handlers: Mapping[str, Handler]) -> None:
        super().__init__()
        self.handlers = handlers
        self.input, self.output = os.dup(0), os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        sys.stdout = sys.stderr
        self.partial = bytearray()
        # The empty line ends whatever was printed while Python started.
        self.unsent = [""]
        self.lines_read, self.lines_reported = 0, -1
        self.tasks: dict[int, asyncio.Task[None]] = {}
        self.calls: dict[int, asyncio.Future[dict[str, Any]]] = {}
        self.call_ids = itertools.count(1)

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if self.lines_reported != self.lines_read and timeout != 0:
            if _computing_threads > 0:
                self.flush()
                before = time.process_time()
                ready = super().select(min(timeout or _THREAD_WINDOW, _THREAD_WINDOW))
                if ready or time.process_time() - before > _THREAD_WINDOW / 20:
                    return ready
                timeout = 0
            memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _MAXRSS_UNIT
            self.unsent.append(f'{{"idle":{self.lines_read},"memory":{memory}}}')
            self.lines_reported = self.lines_read
        self.flush()
        return super().select(timeout)

    def flush(self) -> None:
        if self.unsent:
            self.unsent.append("")
            self.output.write("\n".join(self.unsent).encode(errors="replace"))
            self.output.flush()
            self.unsent.clear()

    def read(self) -> None:
        chunk = os.read(self.input, 1 << 16)
        if not chunk:
            os._exit(0)
        self.partial += chunk
        if b"\n" in chunk:
            *lines, self.partial = self.partial.split(b"\n")
            for line in lines:
                self.lines_read += 1
                self.receive(json.loads(line.decode()))

    def receive(self, message: dict[str, Any]) -> None:
        if "id" in message:
            self.tasks[message["id"]] = asyncio.create_task(self.handle(message))
        elif "cancel" in message:
            if task := self.tasks.get(message["cancel"]):
                # Later, since a task that is cancelled before its first step would never answer.
                asyncio.get_running_loop().call_soon(task.cancel)
        elif (reply := self.calls.get(message["call"])) and not reply.done():
            reply.set_result(message)

    async def handle(self, request: dict[str, Any]) -> None:
        request_id = request["id"]

        async def call(method: str, params: Any) -> Any:
            return await self.call(request_id, method, params)

        try:
            result = await self.handlers[request["method"]](request["params"], call)
            line = _encode({"id": request_id, "result": result})
        except (Error, TrialError) as error:
            kind = error.kind if isinstance(error, Error) else "trial"
            line = _encode({"id": request_id, "error": {"kind": kind, "message": str(error)}})
        except BaseException as error:  # noqa: BLE001 (a `sys.exit` must end only its own request)
            line = _encode({"id": request_id, "error": {"kind": "exception", "message": describe(error)}})
        self.unsent.append(line)
        del self.tasks[request_id]

    async def call(self, request_id: int, method: str, params: Any) -> Any:
        call_id = next(self.call_ids)
        self.unsent.append(_encode({"call": call_id, "for": request_id, "method": method, "params": params}))
        self.calls[call_id] = asyncio.get_running_loop().create_future()
        try:
            reply = await self.calls[call_id]
        except asyncio.CancelledError:
            self.unsent.append(_encode({"call": call_id, "for": request_id}))
            raise
        finally:
            del self.calls[call_id]
        if (error := reply.get("error")) is None:
            return reply["result"]
        if error["kind"] == "invalid":
            raise ValueError(error["message"])
        raise TrialError(error["message"], error.get("ended_by"), error.get("recoverable", False))

    def exit_with_the_worker(self) -> None:
        """For a main thread that is stuck, and so never sees the end of its input."""
        hang_up = select.poll()
        hang_up.register(self.input, 0)
        hang_up.poll()
        os._exit(0)


def serve(handlers: Mapping[str, Handler]) -> None:
    """Answers the worker's requests on the main thread, until the worker goes. From here on stdout is stderr."""
    server = _Server(handlers)
    # When memory runs out, the kernel should kill a host, which is replaced, and not the worker.
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")
    threading.Thread(target=server.exit_with_the_worker, daemon=True).start()
    loop = asyncio.SelectorEventLoop(server)
    asyncio.set_event_loop(loop)
    loop.add_reader(server.input, server.read)
    while True:
        # A `sys.exit` in any asyncio task stops the loop. Whoever awaits that task gets the exception too.
        with contextlib.suppress(SystemExit):
            loop.run_forever()
