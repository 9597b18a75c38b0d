"""The host of an eval's functions: it calls each as a tool, scorer, solver or metric, and turns its result into JSON."""

import asyncio
import dataclasses
import enum
import functools
import inspect
import json
import math
import os
import resource
import threading
from collections.abc import Callable, Mapping
from typing import Any

from . import loading, rpc
from .metrics import scored_trials
from .schema import BadSignature, Signature
from .trial import Image, NeedsThread, ToolError, Trial, Unreadable, WorkerChannel, content

_Outcome = tuple[Any, BaseException | None]

_MOST_PROCESSES = 32768
# The plain functions that have waited for evalq, which they can do only on a thread of their own.
_threaded: set[str] = set()
_named_modules: set[str] = set()


async def setup(params: dict[str, Any], call: rpc.Call) -> None:
    if (user := params["user"]) is not None:
        os.setgroups([])
        os.setresgid(user, user, user)
        os.setresuid(user, user, user)
    if not 0 <= resource.getrlimit(resource.RLIMIT_NPROC)[1] <= _MOST_PROCESSES:
        resource.setrlimit(resource.RLIMIT_NPROC, (_MOST_PROCESSES, _MOST_PROCESSES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for reference in params["functions"]:
        await _on_the_main_thread(functools.partial(loading.load, reference))


async def check(params: dict[str, Any], call: rpc.Call) -> dict[str, Any] | None:
    """Finds what is wrong with a function without calling it. Gives a tool's definition."""
    try:
        function = await _on_the_main_thread(functools.partial(loading.load, params["function"]))
        _named_modules.update(loading.import_the_rest(params["function"]))
        if any(test(function) for test in (inspect.isgeneratorfunction, inspect.isasyncgenfunction)):
            raise BadSignature("it must return its result, and not yield it")
        if params["kind"] == "tool":
            return _definition(_signature(function, params["has_schema"]))
        try:
            inspect.signature(function).bind(None)
        except TypeError as error:
            argument = "the trials" if params["kind"] == "metric" else "the trial"
            raise BadSignature(f"it is called with one argument, {argument}, and that fails: {error}") from None
        return None
    except (loading.NotFound, BadSignature) as error:
        raise rpc.Error("invalid", str(error)) from None


async def distributions(params: None, call: rpc.Call) -> list[str]:
    return loading.distributions(_named_modules)


async def _on_the_main_thread(work: Callable[[], Any]) -> Any:
    """Plain code runs here where it can, since only here may it use signals. It may start an event loop of its own."""
    loop = asyncio.get_running_loop()
    outcome: asyncio.Future[_Outcome] = loop.create_future()

    # A callback, since a task cannot run inside another.
    def run() -> None:
        asyncio._set_running_loop(None)
        done = _attempt(work)
        asyncio._set_running_loop(loop)
        if not outcome.cancelled():
            outcome.set_result(done)

    loop.call_soon(run)
    return _result(await outcome)


async def _on_a_thread(work: Callable[[], Any], link: WorkerChannel) -> Any:
    outcome: asyncio.Future[_Outcome] = link.loop.create_future()

    def run() -> None:
        link.loop.call_soon_threadsafe(outcome.set_result, _attempt(work))

    with rpc.computing_threads(1):
        threading.Thread(target=run, daemon=True).start()
        try:
            done = await asyncio.shield(outcome)
        except asyncio.CancelledError:
            # Unanswered until the thread has ended, so that the worker replaces a host in which it never does.
            link.cancel()
            await outcome
            raise
    return _result(done)


def _attempt(work: Callable[[], Any]) -> _Outcome:
    try:
        return work(), None
    except BaseException as error:  # noqa: BLE001 (`_result` raises it)
        return None, error


def _result(outcome: _Outcome) -> Any:
    result, error = outcome
    if error is not None:
        raise error
    return result


async def _invoke(name: str, work: Callable[[], Any], link: WorkerChannel) -> Any:
    """Calls a function that is plain or async."""

    def hold_main_thread() -> Any:
        link.holds_main_thread = True
        try:
            return work()
        finally:
            link.holds_main_thread = False

    if name in _threaded:
        result = await _on_a_thread(work, link)
    else:
        try:
            result = await _on_the_main_thread(hold_main_thread)
        finally:
            # Also where the function caught it.
            if link.needs_thread:
                _threaded.add(name)
                raise NeedsThread
    return await result if inspect.isawaitable(result) else result


def _with_trial(kind: str) -> Callable[[Callable[[dict[str, Any], Trial], Any]], rpc.Handler]:
    """Gives a handler its trial, and saves what that changed."""

    def decorate(handler: Callable[[dict[str, Any], Trial], Any]) -> rpc.Handler:
        async def handle(params: dict[str, Any], call: rpc.Call) -> Any:
            link = WorkerChannel(call)
            # Parsed here, so that a function which starts again has the state as it was.
            state, store = json.loads(params["trial"])
            trial = Trial(state, store, link, kind)
            try:
                return await handler(params, trial)
            except NeedsThread:
                return await handle(params, call)
            except ToolError as error:
                raise rpc.Error("tool_error", str(error)) if kind == "tool" else error from None
            except Unreadable as error:
                raise rpc.Error("unreadable", str(error)) if kind == "scorer" else error from None
            finally:
                if not link.needs_thread:
                    trial._queue_changes()
                    await link.flush()

        return handle

    return decorate


async def _call(params: dict[str, Any], trial: Trial) -> Any:
    name = params["function"]
    return await _invoke(name, functools.partial(loading.load(name), trial), trial._link)


@_with_trial("scorer")
async def score(params: dict[str, Any], trial: Trial) -> Any:
    result = await _call(params, trial)
    return _values(result) if isinstance(result, Mapping) else _number(result)


def _values(values: Mapping[Any, Any]) -> dict[str, Any]:
    texts = {key: str(values[key]) for key in ("answer", "explanation") if values.get(key) is not None}
    return {str(key): texts.get(key) or (None if key in texts else _number(value)) for key, value in values.items()}


def _number(value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, str | bytes) or not hasattr(value, "__float__"):
        # Such as SymPy's `true`.
        if value in (True, False):
            return float(bool(value))
        raise TypeError(f"a value is a bool, a number or None, and this is the {type(value).__name__} {value!r:.80}")
    number = float(value)
    return number if math.isfinite(number) else None


async def metric(params: dict[str, Any], call: rpc.Call) -> dict[str, Any]:
    function = await _on_the_main_thread(functools.partial(loading.load, params["function"]))
    trials = await scored_trials(call)
    # Counted first, since the function may change the list. Over no trials, a sum would pass for a score of 0.
    if not (count := len(trials)):
        return {"trials": 0, "result": None}
    result = await _on_the_main_thread(functools.partial(function, trials))
    result = await result if inspect.isawaitable(result) else result
    if isinstance(result, Mapping):
        return {"trials": count, "result": {str(key): _number(value) for key, value in result.items()}}
    return {"trials": count, "result": _number(result)}


@_with_trial("solver")
async def solve(params: dict[str, Any], trial: Trial) -> None:
    if not inspect.iscoroutinefunction(loading.load(params["function"])):
        _threaded.add(params["function"])
    try:
        if (result := await _call(params, trial)) is not None:
            trial.output = result
    finally:
        trial.output = trial._last_reply if trial.output == "" else trial.output


_signature = functools.cache(Signature)


def _definition(signature: Signature) -> dict[str, Any]:
    return {"description": signature.description, "schema": signature.schema}


async def _tool(params: dict[str, Any], trial: Trial) -> tuple[Any, Signature] | None:
    if not params["deferred"]:
        function = loading.load(params["function"])
        return function, _signature(function, params["has_schema"])
    if (function := await _call(params, trial)) is None:
        return None
    if not callable(function):
        raise TypeError(f"a deferred tool returns a function or None, and this is {type(function).__name__}")
    return function, Signature(function, params["has_schema"])


@_with_trial("tool")
async def describe(params: dict[str, Any], trial: Trial) -> dict[str, Any] | None:
    tool = await _tool(params, trial)
    return _definition(tool[1]) if tool else None


@_with_trial("tool")
async def call_tool(params: dict[str, Any], trial: Trial) -> dict[str, Any]:
    if not (tool := await _tool(params, trial)):
        raise ToolError("this tool is no longer available")
    function, signature = tool
    try:
        arguments = json.loads(params["arguments"])
    except ValueError as error:
        raise ToolError(f"the arguments cannot be read: {error}") from None
    bound = signature.bind(trial, arguments)
    result = await _invoke(params["function"], functools.partial(function, *bound.args, **bound.kwargs), trial._link)
    has_images = isinstance(result, list | tuple) and any(isinstance(part, Image) for part in result)
    if not (has_images or isinstance(result, str | Image)):
        result = "" if result is None else json.dumps(result, ensure_ascii=False, default=_as_json)
    return content(result)


def _as_json(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    for method in ("model_dump", "tolist", "isoformat"):
        if hasattr(value, method):
            return getattr(value, method)()
    raise TypeError(f"a tool returns text, JSON or images, and this is {type(value).__name__}")


def main() -> None:
    rpc.serve(
        {
            "setup": setup,
            "check": check,
            "distributions": distributions,
            "score": score,
            "metric": metric,
            "solve": solve,
            "describe": describe,
            "call_tool": call_tool,
        }
    )
