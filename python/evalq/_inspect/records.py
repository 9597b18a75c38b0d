"""A finished sample as evalq keeps it: its transcript and scores, and Inspect's own record for the log."""

import math
from dataclasses import asdict
from typing import Any

from inspect_ai._util.json import to_json_safe
from inspect_ai.event import SpanBeginEvent, ToolEvent
from inspect_ai.log import EvalSample, condense_sample
from inspect_ai.scorer import CORRECT, INCORRECT, NOANSWER, PARTIAL, Score, value_to_float
from inspect_ai.solver import TaskState
from pydantic_core import to_jsonable_python

from . import messages
from .trial import Json, Trial

ENDINGS = {
    "message": "turns",
    "turn": "turns",
    "time": "time",
    "working": "time",
    "token": "tokens",
    "cost": "cost",
    "context": "context",
    "operator": "monitor",
    "custom": "stalled",
    "max_tokens": "length",
    "model_length": "context",
    "content_filter": "refusal",
}
WORDS = (CORRECT, INCORRECT, PARTIAL, NOANSWER)
to_float = value_to_float()


def result(sample: EvalSample, state: TaskState | None, scorers: list[str], trial: Trial) -> Json:
    scores = sample.scores or {}
    reached_scorers = any(isinstance(event, SpanBeginEvent) and event.type == "scorers" for event in sample.events)
    usage = {"model_usage": sample.model_usage, "role_usage": sample.role_usage}
    return {
        "messages": [messages.to_evalq(message, trial.replies) for message in sample.messages],
        "output": sample.output.completion,
        "ended_by": trial.ended_by or _ending(sample) if reached_scorers else None,
        "error": sample.error and f"{sample.error.message}\n{sample.error.traceback}",
        "scores": dict(entry for name, score in scores.items() for entry in _numbers(score_name(name), score).items()),
        "record": {
            "id": sample.id,
            "sample": _text(condense_sample(sample)),
            "summary": _text(sample.summary()),
            "scores": _text({"scores": scores, "metadata": sample.metadata}),
            "scoring": {"scorers": scorers, "choices": [asdict(choice) for choice in state.choices] if state else []},
            "usage": to_jsonable_python(usage, exclude_none=True),
        },
    }


def score_name(name: str) -> str:
    """In evalq a dot sets off a score's parts."""
    return name.replace(".", "_")


def _text(value: Any) -> str:
    """JSON as Inspect writes it, which may hold NaN."""
    return str(to_json_safe(value, indent=None), "utf-8")


def _ending(sample: EvalSample) -> str:
    cause = sample.limit.type if sample.limit else sample.output.choices and sample.output.stop_reason
    has_submitted = any(isinstance(event, ToolEvent) and event.function == "submit" for event in sample.events)
    return ENDINGS.get(cause or "", "submit" if has_submitted else "reply")


def _numbers(name: str, score: Score) -> dict[str, Json]:
    """A score with parts gives one for each part that is a number. Inspect would count any other text as 0."""
    said = {"answer": score.answer, "explanation": score.explanation}
    if isinstance(score.value, str | int | float):
        if (number := _number(score.value)) is None:
            said["explanation"] = score.explanation or score.reason or f"{score.value!r} is not a number"
        return {name: {"value": number, **said}}
    parts = score.as_dict().items() if hasattr(score.value, "items") else enumerate(score.value)
    numbers = ((key, _number(value), value) for key, value in parts)
    kept = [(key, number) for key, number, value in numbers if number is not None or isinstance(value, float)]
    return {f"{name}.{key}": {"value": number, **({} if n else said)} for n, (key, number) in enumerate(kept)}


def _number(value: Any) -> float | None:
    if isinstance(value, str) and (value in WORDS or value.lower() in ("yes", "no", "true", "false")):
        return float(to_float(value))
    try:
        return float(value) if math.isfinite(float(value)) else None
    except (TypeError, ValueError):
        return None
