"""The parts of a run's summary, with the names that they have in `evalq status --json`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

Part = TypeVar("Part", "Score", "Metric", "TrialCounts")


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
    return {name: read(Score, {**one, "groups": read_scores(one.get("groups", {}))}) for name, one in given.items()}
