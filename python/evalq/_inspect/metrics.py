"""The task's own reducers and metrics, over all of a run's scores."""

import json
import math

from inspect_ai._eval.task.results import eval_results
from inspect_ai._util.json import to_json_safe
from inspect_ai._util.registry import registry_unqualified_name
from inspect_ai.scorer import SampleScore, Score

from .tasks import LoadedTask
from .trial import Json


def sample_scores(loaded: LoadedTask, record: Json) -> dict[str, SampleScore]:
    scorers = dict(zip(loaded.score_names, loaded.task.scorer or [], strict=True))
    kept = json.loads(record["scores"])
    return {
        name: SampleScore(
            score=Score.model_validate(score),
            sample_id=record["id"],
            sample_metadata=kept["metadata"],
            scorer=registry_unqualified_name(scorers[name]) if name in scorers else None,
        )
        for name, score in kept["scores"].items()
    }


def compute(loaded: LoadedTask, scores: list[dict[str, SampleScore]], total: int) -> Json:
    task = loaded.task
    results, reductions = eval_results(
        samples=total,
        scores=[given for given in scores if given],
        reducers=task.epochs_reducer,
        scorers=task.scorer,
        metrics=task.metrics,
        scorer_names=loaded.score_names,
        completed_samples=len(scores),
        headline_metric=task.headline_metric,
    )
    values = {}
    has_several = len({score.reducer for score in results.scores}) > 1
    for score in results.scores:
        scorer = score.name if score.name == score.scorer else f"{score.scorer}.{score.name}"
        for name, metric in score.metrics.items():
            key = "/".join([scorer, *[score.reducer or "unreduced"] * has_several, name])
            values[key] = metric.value if math.isfinite(metric.value) else None
    texts = {"results": to_json_safe(results, indent=None), "reductions": to_json_safe(reductions or [], indent=None)}
    return {"values": values, "log": {name: text.decode() for name, text in texts.items()}}
