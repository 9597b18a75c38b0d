"""What evalq needs to know of a task before it runs: its samples, limits, models and sandboxes."""

import json
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, cast

from inspect_ai._eval.run import ensure_unique_ids, to_metric_specs
from inspect_ai._eval.task.constants import TASK_ALL_PARAMS_ATTR
from inspect_ai._eval.task.images import capture_task_input_media, materialize_sample_input
from inspect_ai._eval.task.log import TaskLogger, plan_to_eval_plan
from inspect_ai._eval.task.run import resolve_plan
from inspect_ai._eval.task.sandbox import resolve_sandbox
from inspect_ai._eval.task.task import task_score_names
from inspect_ai._util.json import jsonable_python
from inspect_ai._util.registry import has_registry_params, registry_log_name, registry_params
from inspect_ai.log import EvalConfig
from inspect_ai.scorer._reducer.registry import reducer_log_names, validate_reducer
from inspect_ai.scorer._scorer import as_scorer_spec

from . import compose, messages, models, rows
from .records import score_name
from .settings import check_supported
from .tasks import NO_MODEL, LoadedTask
from .trial import Json

UNSUPPORTED = {
    "sample_source": "a `SampleSource`",
    "early_stopping": "`early_stopping`",
    "sentinel": "a `sentinel`",
    "checkpoint": "Inspect's own `checkpoint`",
}
NEED_A_PERSON = ("human", "human_cli", "human_agent")
SETTINGS = ("message_limit", "token_limit", "token_limit_type", "turn_limit", "time_limit", "working_limit")


async def describe(loaded: LoadedTask, source: Json, options: Json, samples_file: Path) -> Json:
    task, globs, limit = loaded.task, options["ids"], options["limit"]
    epochs = options["epochs"] or task.epochs or 1
    _check(loaded, epochs)
    sandboxes: dict[str, int] = {}
    uses: Json = {}
    with samples_file.open("w", errors="replace") as file:
        for sample in [sample for sample in task.dataset if _is_chosen(str(sample.id), globs)][:limit]:
            services = []
            if spec := await resolve_sandbox(loaded.resolved.sandbox, sample, task.name, task_dir=loaded.folder):
                sandbox = compose.describe(spec, sample)
                services = sandbox["services"]
                uses[str(sample.id)] = sandboxes.setdefault(json.dumps(sandbox, default=str), len(sandboxes))
            sample = await materialize_sample_input(sample, capture_task_input_media([sample]))
            shown: Any = sample.input
            if not isinstance(shown, str):
                messages.check_sendable(shown)
                shown = [messages.to_evalq(message, {}) for message in shown]
            stored = {"id": str(sample.id), "input": shown, "target": sample.target}
            file.write(json.dumps({**stored, "row": rows.to_row(sample, services)}, ensure_ascii=False) + "\n")
    file_name, function = loaded.resolved.task_file, task.registry_name
    model = models.evalq_name(str(loaded.resolved.model))
    return {
        "name": task.name,
        "source": source
        | {"task": f"{file_name}@{function}" if file_name else function, "file_hash": loaded.file_hash},
        "model": None if model == NO_MODEL else model,
        "models": list(dict.fromkeys([*models.named, *_graders(loaded)])),
        "params": rows.plain(loaded.resolved.task_args),
        "epochs": epochs,
        "reducers": reducer_log_names(task.epochs_reducer) or [],
        "time": loaded.seconds,
        "scores": [score_name(name) for name in loaded.score_names],
        "cost": task.cost_limit,
        "sandboxes": [json.loads(sandbox) for sandbox in sandboxes],
        "uses": uses,
        "header": _header(loaded, limit, epochs),
        "ids": [str(sample.id) for sample in task.dataset] if any(globs.values()) else [],
        "samples": str(samples_file),
    }


def _is_chosen(id: str, globs: Json) -> bool:
    """Decided here, since describing a sample that is left out could refuse the task."""
    wanted, skipped = (any(id == glob or fnmatchcase(id, glob) for glob in globs[key]) for key in ("sample", "skip"))
    return (wanted or not globs["sample"]) and not skipped


def _check(loaded: LoadedTask, epochs: int) -> None:
    task = loaded.task
    for name, feature in UNSUPPORTED.items():
        if getattr(task, name):
            raise NotImplementedError(f"evalq cannot host {feature}")
    plan = plan_to_eval_plan(resolve_plan(task, None), task.config)
    approvers = [registry_log_name(policy.approver) for policy in task.approval or []]
    for name in [*(step.solver for step in plan.steps), *approvers]:
        if name in NEED_A_PERSON:
            raise NotImplementedError(f"evalq cannot host `{name}`, which needs a person")
    check_supported(task.config)
    ensure_unique_ids(task.dataset)
    for reducer in task.epochs_reducer or []:
        validate_reducer(epochs, reducer)


def _graders(loaded: LoadedTask) -> Iterator[str]:
    """The models in the scorers' arguments, which a scorer asks for only once it runs. A role may replace them."""
    for scorer in [] if loaded.resolved.model_roles else loaded.task.scorer or []:
        for value in registry_params(scorer).values() if has_registry_params(scorer) else []:
            for name in value if isinstance(value, list) else [value]:
                if isinstance(name, str) and "/" in name and name.split("/")[0] in {*models.providers, *models.apis}:
                    yield models.evalq_name(name)


def _header(loaded: LoadedTask, limit: int | None, epochs: int) -> str:
    """The parts of the log's header that are known before the run."""
    task, resolved = loaded.task, loaded.resolved
    config = EvalConfig(
        **{name: getattr(task, name) for name in (*SETTINGS, "cost_limit")},
        limit=limit,
        epochs=epochs,
        epochs_reducer=reducer_log_names(task.epochs_reducer),
        fail_on_error=False,
        log_buffer=1,
    )
    spec = TaskLogger(
        task_name=task.name,
        task_version=task.version,
        task_file=resolved.task_file,
        task_registry_name=task.registry_name,
        task_display_name=task.display_name,
        task_description=task.description,
        task_id=resolved.id,
        eval_set_id=None,
        run_id="",
        solver=None,
        tags=task.tags,
        model=resolved.model,
        model_roles=resolved.model_roles,
        dataset=task.dataset,
        scorer=[as_scorer_spec(scorer) for scorer in task.scorer] if task.scorer else None,
        score_names=task_score_names(task),
        metrics=to_metric_specs(task.metrics) if task.metrics else None,
        headline_metric=task.headline_metric,
        sandbox=resolved.sandbox,
        task_attribs=task.attribs,
        task_args=getattr(task, TASK_ALL_PARAMS_ATTR, resolved.task_args),
        task_args_passed=resolved.task_args,
        model_args={},
        eval_config=config,
        metadata=task.metadata,
        viewer=task.viewer,
        recorder=cast(Any, None),
        header_only=True,
    ).eval
    # The export lists the samples that it holds.
    spec.dataset.sample_ids = None
    plan = plan_to_eval_plan(resolve_plan(task, None), task.config)
    return json.dumps(rows.plain({"eval": jsonable_python(spec), "plan": jsonable_python(plan)}))
