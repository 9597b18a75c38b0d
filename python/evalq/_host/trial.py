"""What a function sees of evalq: its trial, and the exceptions that it may raise."""

import asyncio
import base64
import concurrent.futures
import copy
import functools
import json
import re
import shlex
import threading
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar, cast

from . import rpc

P = ParamSpec("P")
T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., Coroutine[Any, Any, Any]])

_SIGNATURES = {b"\x89PNG": "png", b"\xff\xd8\xff": "jpeg", b"GIF8": "gif", b"RIFF....WEBP": "webp"}


class ToolError(Exception):
    """The model's mistake in a tool call. It is told the message, and goes on."""


class Unreadable(Exception):
    """The output holds no answer that the scorer can read. It scores 0, and is counted as `unread`."""


class NeedsThread(BaseException):
    """Stops a plain function that would wait for evalq on the main thread, so that it can start again on another."""


@dataclass(frozen=True)
class Image:
    """The bytes of a PNG, JPEG, GIF or WebP file."""

    data: bytes

    @property
    def media_type(self) -> str:
        for signature, name in _SIGNATURES.items():
            if re.match(signature, self.data, re.DOTALL):
                return f"image/{name}"
        raise ValueError("an image must be the bytes of a PNG, JPEG, GIF or WebP file")


@dataclass(frozen=True)
class Reply:
    """One turn of a model. `stop` is None if it finished, and else such as "length" or "refusal"."""

    text: str
    tool_calls: list[dict[str, str]]
    stop: str | None
    message: dict[str, Any] = field(repr=False)


@dataclass(frozen=True)
class CommandResult:
    """`exit_code` is None if the command timed out."""

    exit_code: int | None
    stdout: str
    stderr: str


def content(parts: str | Image | Sequence[str | Image]) -> dict[str, Any]:
    """The `content` and `images` of a message."""
    text, images = "", []
    for part in [parts] if isinstance(parts, str | Image) else parts:
        if isinstance(part, Image):
            data = base64.b64encode(part.data).decode()
            images.append({"media_type": part.media_type, "data": data, "at": len(text.encode(errors="replace"))})
        else:
            text += part
    return {"content": text, "images": images}


class WorkerChannel:
    """One call's way back to the worker, from any thread."""

    def __init__(self, call: rpc.Call) -> None:
        self._call = call
        self.loop = asyncio.get_running_loop()
        self.holds_main_thread = False
        self.needs_thread = False
        self._is_over = False
        self._waits: set[concurrent.futures.Future[Any]] = set()
        # Callbacks that nothing waits for. They go before the next one.
        self.queued: list[tuple[str, Any]] = []

    async def flush(self) -> None:
        while self.queued:
            await self._call(*self.queued.pop(0))

    async def call(self, method: str, params: Any) -> Any:
        await self.flush()
        return await self._call(method, params)

    def cancel(self) -> None:
        self._is_over = True
        for wait in list(self._waits):
            wait.cancel()

    def run(self, work: Coroutine[Any, Any, Any]) -> Any:
        """Gives async code something to await, and plain code the result."""
        running = asyncio._get_running_loop()
        if running is self.loop:
            return work
        # Also for a thread that such a function started: the loop cannot answer it while the function waits.
        if self.holds_main_thread or threading.current_thread() is threading.main_thread():
            work.close()
            self.needs_thread = True
            raise NeedsThread
        if self._is_over:
            work.close()
            raise asyncio.CancelledError

        async def while_the_thread_waits() -> Any:
            with rpc.computing_threads(-1):
                return await work

        wait = asyncio.run_coroutine_threadsafe(while_the_thread_waits(), self.loop)
        self._waits.add(wait)
        wait.add_done_callback(self._waits.discard)
        return asyncio.wrap_future(wait) if running else wait.result()


def _plain_or_async(method: Method) -> Method:
    @functools.wraps(method)
    def dispatch(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self._link.run(method(self, *args, **kwargs))

    return cast(Method, dispatch)


class Sandbox:
    """The agent's sandbox, which is started on first use. Relative paths start at its working folder."""

    def __init__(self, link: WorkerChannel) -> None:
        self._link = link

    @_plain_or_async
    async def exec(
        self,
        command: str | Sequence[str],
        *,
        stdin: str | bytes = b"",
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        user: str | None = None,
        service: str | None = None,
    ) -> CommandResult:
        """Runs a shell command, or a program with its arguments."""
        line = command if isinstance(command, str) else shlex.join(command)
        params = {"stdin": _base64(stdin), "env": dict(env or {}), "timeout": timeout, "user": user, "service": service}
        done = await self._link.call("exec", {"command": line, **params})
        return CommandResult(done["exit_code"], done["stdout"], done["stderr"])

    @_plain_or_async
    async def read(self, path: str, *, service: str | None = None) -> str:
        """A file's text, as UTF-8. Raises FileNotFoundError if there is no such file."""
        return (await self.read_bytes(path, service=service)).decode(errors="replace")

    @_plain_or_async
    async def read_bytes(self, path: str, *, service: str | None = None) -> bytes:
        data = await self._link.call("read", {"path": str(path), "service": service})
        if data is None:
            raise FileNotFoundError(f"the sandbox has no file {path}")
        return base64.b64decode(data)

    @_plain_or_async
    async def write(self, path: str, data: str | bytes, *, service: str | None = None) -> None:
        await self._link.call("write", {"path": str(path), "content": _base64(data), "service": service})


def _base64(data: str | bytes) -> str:
    return base64.b64encode(data.encode() if isinstance(data, str) else data).decode()


class TaskState:
    """What a trial knows so far. `store` is JSON that is kept for the trial."""

    row: dict[str, Any]
    sample_id: str
    epoch: int
    input: Any
    target: Any
    choices: list[str]
    params: dict[str, Any]
    messages: list[dict[str, Any]]
    output: str
    interim: bool
    store: dict[str, Any]


class Trial(TaskState):
    """A function's first argument. An async function awaits its methods, and a plain one just calls them."""

    def __init__(self, state: dict[str, Any], store: dict[str, Any], link: WorkerChannel, kind: str) -> None:
        self.__dict__.update(state)
        self.sandbox = Sandbox(link)
        self._link, self._kind = link, kind
        self.store, self._saved_store = store, _serialised(store)
        self._output: str = state["output"]
        self._saved_output = self._output
        # The output of a solver that gives none, and takes no turn in the transcript.
        self._last_reply = ""
        self._saved_messages = copy.deepcopy(self.messages) if kind == "solver" else []

    @property
    def output(self) -> str:
        return self._output

    @output.setter
    def output(self, text: str) -> None:
        self._output, self._last_reply = text, ""

    @_plain_or_async
    async def generate(self, /, prompt: Any = None, *, model: str | None = None, **settings: Any) -> Reply:
        """Calls a model, by default the one under test. `settings` are sent to the provider.

        `prompt` is text, a list of text and images, or a list of messages, and leaves the transcript as it is. With no
        prompt, a solver has the model take its next turn in the transcript, where it is offered the eval's tools.
        """
        if prompt is None:
            if model or settings:
                raise TypeError("`model` and settings need a prompt; a turn in the transcript uses the eval's")
            message = await self._solve("turn", None)
        else:
            is_chat = isinstance(prompt, list) and all(isinstance(item, dict) for item in prompt)
            messages = prompt if is_chat else [{"role": "user", **content(prompt)}]
            role = "judge" if self._kind == "scorer" else "agent" if self._kind == "solver" else "user"
            self._queue_output()
            message = await self._link.call(
                "ask", {"role": role, "model": model, "messages": messages, "generate": settings}
            )
            if model is None:
                self._last_reply = message["content"]
        return Reply(
            message["content"], message.get("tool_calls", []), message.get("stop"), {"role": "assistant", **message}
        )

    def say(self, message: str | Image | Sequence[str | Image]) -> None:
        """For a solver: adds a user's message to the transcript."""
        self._require_solver()
        said = {"role": "user", **content(message)}
        self._add_messages([said])
        self._link.queued.append(("record", said))

    @_plain_or_async
    async def run_tools(self) -> list[dict[str, Any]]:
        """For a solver: runs the last reply's tool calls, adds their results to the transcript, and returns those."""
        known = len(self.messages)
        await self._solve("answer_calls", None)
        return self.messages[known:]

    @_plain_or_async
    async def score(self, scorer: str) -> dict[str, float | None]:
        """For a solver: runs one of the eval's scorers on the work so far, and returns its values by name."""
        # It is given the output that the trial would have if the solver ended here.
        given = self._output
        self._output = given or self._last_reply
        try:
            return {name: score["value"] for name, score in (await self._solve("score", scorer)).items()}
        finally:
            if self._output == self._last_reply:
                self._output = given

    def _require_solver(self) -> None:
        if self._kind != "solver":
            raise TypeError(f"only a solver can do this, and this function is a {self._kind}")

    def _add_messages(self, messages: list[dict[str, Any]]) -> None:
        self._saved_messages += messages
        self.messages += copy.deepcopy(messages)

    async def _solve(self, method: str, params: Any) -> Any:
        """Makes a callback that may read or change the state."""
        self._require_solver()
        if self.messages != self._saved_messages:
            raise TypeError(
                "`trial.messages` was changed, which the model would not see; "
                "use `trial.say`, or give a copy to `trial.generate`"
            )
        self._queue_changes()
        result = await self._link.call(method, params)
        state = await self._link.call("state", len(self.messages))
        self._add_messages(state["messages"])
        self._output = self._saved_output = state["output"]
        # Values that did not change stay the same objects, since the solver may hold them.
        theirs = _serialised(state["store"])
        self.store.update({key: state["store"][key] for key in theirs if theirs[key] != self._saved_store.get(key)})
        for key in self._saved_store.keys() - theirs.keys():
            self.store.pop(key, None)
        self._saved_store = theirs
        return result

    def _queue_output(self) -> None:
        if self._kind == "solver" and self.output != self._saved_output:
            if not isinstance(self.output, str):
                raise TypeError(f"a solver's output must be text, and this is {type(self.output).__name__}")
            self._link.queued.append(("set_output", self.output))
            self._saved_output = self.output

    def _queue_changes(self) -> None:
        self._queue_output()
        saved, now = self._saved_store, _serialised(self.store)
        if now != saved:
            changed = {key: json.loads(text) for key, text in now.items() if text != saved.get(key)}
            self._link.queued.append(("store", {"set": changed, "removed": [key for key in saved if key not in now]}))
            self._saved_store = now


def _serialised(store: dict[str, Any]) -> dict[str, str]:
    texts = {}
    for key, value in store.items():
        try:
            if not isinstance(key, str):
                raise TypeError("a key must be text")
            texts[key] = json.dumps(value, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise TypeError(f"`trial.store` holds only JSON, and {key!r} does not fit: {error}") from None
    return texts


if TYPE_CHECKING:

    def _plain(method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]) -> Callable[Concatenate[Any, P], T]: ...

    class PlainSandbox:
        exec = _plain(Sandbox.exec)
        read = _plain(Sandbox.read)
        read_bytes = _plain(Sandbox.read_bytes)
        write = _plain(Sandbox.write)

    class PlainTrial(TaskState):
        """The type of the trial in a function that is not async."""

        sandbox: PlainSandbox
        generate = _plain(Trial.generate)
        run_tools = _plain(Trial.run_tools)
        score = _plain(Trial.score)

        def say(self, message: str | Image | Sequence[str | Image]) -> None: ...

else:
    PlainTrial = Trial
