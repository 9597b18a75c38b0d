"""The parts of a run's summary, with the names that they have in `evalq status --json`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

Part = TypeVar("Part", "Score", "MacroAverage", "Metric", "TrialCounts")


@dataclass(frozen=True)
class MacroAverage:
    """The mean of the groups' means."""

    mean: float | None
    stderr: float | None
    ci95: list[float] | None


@dataclass(frozen=True)
class Score:
    """One score over the whole run. Errored and unscored trials are not in `mean`."""

    mean: float | None
    stderr: float | None
    ci95: list[float] | None
    scored: int
    unscored: int
    unread: int
    timed_out: int
    worst_case: float | None = None
    groups: dict[str, "Score"] = field(default_factory=dict)
    macro_average: MacroAverage | None = None
    reductions: dict[str, "Score"] = field(default_factory=dict)


@dataclass(frozen=True)
class Metric:
    """One of the eval's `metrics`. `left_out` counts the errored and unscored trials that it did not see."""

    value: float | None
    error: str | None = None
    left_out: int = 0


@dataclass(frozen=True)
class TrialCounts:
    total: int
    pending: int
    running: int
    completed: int
    errored: int
    cancelled: int


def read(part: type[Part], given: Mapping[str, Any]) -> Part:
    return part(**{known.name: given[known.name] for known in fields(part) if known.name in given})


def read_scores(given: Mapping[str, Any]) -> dict[str, Score]:
    return {name: read_score(one) for name, one in given.items()}


def read_score(given: Mapping[str, Any]) -> Score:
    parts = {name: read_scores(given.get(name, {})) for name in ("groups", "reductions")}
    average = read(MacroAverage, given["macro_average"]) if "macro_average" in given else None
    return read(Score, {**given, **parts, "macro_average": average})
