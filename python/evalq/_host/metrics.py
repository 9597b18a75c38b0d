"""The trials that a metric is given."""

from dataclasses import dataclass
from typing import Any

from . import rpc


class _Scores(dict[str, float]):
    def __missing__(self, name: str) -> float:
        """As in the summary, a scorer's bare 0, such as after a timeout, stands for each of its named values."""
        scorer = name.partition(".")[0]
        if super().get(scorer) == 0 and not any(key.startswith(f"{scorer}.") for key in self):
            return 0.0
        raise KeyError(name)

    def __contains__(self, name: Any) -> bool:
        return self.get(name) is not None

    def get(self, name: str, default: Any = None, /) -> Any:
        try:
            return self[name]
        except KeyError:
            return default


@dataclass(frozen=True, slots=True)
class ScoredTrial:
    """A completed trial that has a value for each of its scores."""

    sample_id: str
    epoch: int
    row: Any
    scores: dict[str, float]


async def scored_trials(call: rpc.Call) -> list[ScoredTrial]:
    trials: list[ScoredTrial] = []
    start = 0
    while start is not None:
        page, start = await call("scored_trials", start)
        for sample_id, epoch, row, scores in page:
            is_same_sample = bool(trials) and trials[-1].sample_id == sample_id
            trials.append(ScoredTrial(sample_id, epoch, trials[-1].row if is_same_sample else row, _Scores(scores)))
    return trials
