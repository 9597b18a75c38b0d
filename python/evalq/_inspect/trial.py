"""The trial that the running code belongs to, and its callbacks to the worker."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal

import anyio
from inspect_ai.log._samples import sample_active
from inspect_ai.util import LimitExceededError

Json = dict[str, Any]
OriginalReply = tuple[Json, Json | None]
"""A reply, and what its message said before the task could change it."""
Call = Callable[[str, Any], Awaitable[Any]]

LIMITS: dict[str, Literal["time", "turn", "token", "cost"]] = {
    "time": "time",
    "turns": "turn",
    "tokens": "token",
    "cost": "cost",
}


@dataclass
class Trial:
    call: Call
    services: list[str]
    """The names of the sample's containers, the default one first."""
    phase: Literal["setup", "solve", "score"] = "setup"
    replies: dict[str | None, OriginalReply] = field(default_factory=dict)
    """evalq's own form of each reply, by the id of the message that was made from it."""
    ended_by: str | None = None
    """Set where the worker ended the model's part."""

    async def request(self, method: str, params: Json) -> Json:
        answer: Json = await self.call(method, {"phase": self.phase, **params})
        return answer

    async def end(self, answer: Json) -> None:
        """Stops the solver as one of the sample's own limits would, which no tool or agent can catch."""
        self.ended_by = answer["ended_by"]
        kind: Any = LIMITS.get(answer["ended_by"], "custom")
        limit = answer["limit"] or -1
        error = LimitExceededError(kind, value=limit, limit=limit, message=answer["message"])
        if sample := sample_active():
            sample.limit_exceeded(error)
        await anyio.lowlevel.checkpoint()
        raise error


_current: ContextVar[Trial] = ContextVar("evalq_trial")


def enter(trial: Trial) -> None:
    _current.set(trial)


def current() -> Trial:
    if (trial := _current.get(None)) is None:
        raise RuntimeError("evalq cannot host a call to a model or a sandbox that is made outside a sample")
    return trial
