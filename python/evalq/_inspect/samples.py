"""Runs one sample through Inspect's own runner, or scores one that has run."""

import contextlib
import functools
import math
from collections.abc import Iterator
from copy import deepcopy
from typing import Any, Literal, cast

import anyio
from inspect_ai._eval.score import task_state_from_sample
from inspect_ai._eval.task.error import SampleErrorHandler
from inspect_ai._eval.task.generate import task_generate
from inspect_ai._eval.task.run import SampleTerminalReporter, resolve_plan, task_run_sample
from inspect_ai._eval.task.util import sample_messages
from inspect_ai._util.notgiven import NOT_GIVEN
from inspect_ai.dataset import Sample
from inspect_ai.event import SampleInitEvent, ScoreEvent, SpanBeginEvent
from inspect_ai.log import EvalSample, resolve_sample_attachments, transcript
from inspect_ai.log._samples import sample_active
from inspect_ai.model import ModelName
from inspect_ai.scorer import Score, Scorer, Target
from inspect_ai.scorer._score import init_scoring_context
from inspect_ai.solver import Generate, Plan, TaskState
from inspect_ai.solver._fork import set_task_generate
from inspect_ai.solver._task_state import Choice, Choices, sample_state, set_sample_state
from inspect_ai.util import LimitExceededError, sample_limits, span
from inspect_ai.util._sandbox.context import init_sandbox_environments_sample

from . import records, shortcuts
from .sandboxes import HostedSandbox
from .tasks import LoadedTask
from .trial import Json, Trial, current


@contextlib.contextmanager
def _exit_as_error() -> Iterator[None]:
    """Inspect's runner keeps the sample after an `Exception`, and drops it after a `sys.exit`."""
    try:
        yield
    except BaseException as error:
        if _is_exit(error):
            raise RuntimeError(f"the task's code raised {error!r}") from error
        raise


def _is_exit(error: BaseException) -> bool:
    return isinstance(error, SystemExit) or any(map(_is_exit, getattr(error, "exceptions", ())))


def _without_exit(scorer: Scorer) -> Scorer:
    @functools.wraps(scorer)
    async def score(state: TaskState, target: Target) -> Score | None:
        with _exit_as_error():
            return await scorer(state, target)

    return score


class TimedPlan(Plan):  # type: ignore[misc, unused-ignore]
    """The task's plan, which tells the trial where the model's part begins and ends."""

    def __init__(self, plan: Plan, seconds: float | None) -> None:
        self.__dict__.update(vars(plan))
        self.seconds = seconds

    async def __call__(self, state: TaskState, generate: Generate) -> TaskState:
        trial, sample = current(), sample_active()
        trial.phase = "solve"
        if self.seconds and sample and sample.tg:
            # The worker's clock leaves out the waits for a provider, and Inspect's does not.
            cast(Any, sample_limits().time)._cancel_scope.deadline = math.inf
            sample.tg.start_soon(_end_on_time, trial)
        try:
            with _exit_as_error():
                return await super().__call__(state, generate)
        finally:
            trial.phase = "score"


async def _end_on_time(trial: Trial) -> None:
    while "ended_by" not in (answer := await trial.request("time_left", {})):
        await anyio.sleep(max(answer["seconds"], 0.1))
    with contextlib.suppress(LimitExceededError):
        await trial.end(answer)


class Collector:
    """Stands where a `SampleSource` would, to be handed the finished sample."""

    sample: EvalSample

    async def sample_complete(self, sample: EvalSample) -> None:
        self.sample = sample


async def _ignore(*_: Any) -> None:
    pass


def _generate_for(loaded: LoadedTask) -> Generate:
    async def generate(
        state: TaskState, tool_calls: Literal["loop", "single", "none"] = "loop", **settings: Any
    ) -> TaskState:
        config = loaded.task.config.merge(cast(Any, settings))
        return await task_generate(loaded.resolved.model, state, tool_calls, NOT_GIVEN, config)

    set_task_generate(generate)
    return generate


async def run(loaded: LoadedTask, sample: Sample, epoch: int, run_id: str, scores: bool) -> Json:
    task, collector = loaded.task, Collector()
    plan = TimedPlan(resolve_plan(task, None), loaded.seconds)
    shortcuts.disable_acp_events()

    async def create_sample_state(uuid: str | None) -> tuple[Sample, TaskState]:
        state = TaskState(
            sample_id=sample.id or 0,
            epoch=epoch,
            model=ModelName(loaded.resolved.model),
            input=sample.input,
            target=Target(sample.target),
            choices=sample.choices,
            messages=sample_messages(sample),
            message_limit=task.message_limit,
            token_limit=task.token_limit,
            token_limit_type=task.token_limit_type or "all",
            metadata=deepcopy(sample.metadata or {}),
            sample_uuid=uuid,
        )
        return sample, state

    unused = "checkpoint eval_checkpoint resume_checkpoint max_sandboxes apply_sandbox_bindings sandbox_setup_error"
    unused += " scanner logger early_stopping task_cancel task_source working_limit eval_set_id"
    await task_run_sample(
        **cast(Json, dict.fromkeys(unused.split())),
        task=task,
        task_name=task.name,
        task_dir=loaded.folder,
        task_id=run_id,
        run_id=run_id,
        log_location="",
        create_sample_state=create_sample_state,
        input_media_plan={},
        sandbox=loaded.resolved.sandbox,
        sandbox_cleanup=True,
        plan=plan,
        generate=_generate_for(loaded),
        scorers=list(map(_without_exit, task.scorer)) if scores and task.scorer else None,
        scorer_names=loaded.score_names,
        cleanup=task.cleanup,
        turn_limit=task.turn_limit,
        time_limit=task.time_limit,
        log_images=True,
        log_model_api=False,
        sample_error=SampleErrorHandler(False, 1),
        fails_on_error=False,
        retry_on_error=0,
        score_on_error=False,
        previous_attempt_errors=[],
        reporter=SampleTerminalReporter(task_id=run_id, progress=lambda _: None, sample_complete=_ignore),
        sample_feed=cast(Any, collector),
        semaphore=contextlib.nullcontext(),
    )
    await anyio.lowlevel.checkpoint_if_cancelled()
    return records.result(collector.sample, sample_state(), loaded.score_names, current())


async def score(loaded: LoadedTask, sample: Sample, record: Json, kept: list[str]) -> Json:
    """As `inspect score`, but with the sample's choices and sandbox, and its target and metadata as they are now.

    The scorers in `kept` do not run, and have the scores in the record.
    """
    task, trial, resolved = loaded.task, current(), loaded.resolved
    logged = resolve_sample_attachments(EvalSample.model_validate_json(record["sample"]), "full")
    scoring = (
        n for n, event in enumerate(logged.events) if isinstance(event, SpanBeginEvent) and event.type == "scorers"
    )
    logged.events = logged.events[: next(scoring, None)]
    logged.target, logged.error = sample.target, None
    at_start = next(event.sample.metadata or {} for event in logged.events if isinstance(event, SampleInitEvent))
    unchanged = {key for key in sample.metadata or {} if logged.metadata.get(key) == at_start.get(key)}
    logged.metadata |= {key: value for key, value in (sample.metadata or {}).items() if key in unchanged}
    earlier = dict(logged.scores or {})
    solvers_own = {name: given for name, given in earlier.items() if name not in record["scoring"]["scorers"]}
    state, target, _ = task_state_from_sample(
        logged, model=resolved.model, model_name=resolved.model, model_roles=resolved.model_roles, append_scores=False
    )
    loaded.enter()
    _generate_for(loaded)
    state.choices = Choices([Choice(**choice) for choice in record["scoring"]["choices"]])
    scores: dict[str, Score] = dict(solvers_own)
    state.scores = scores
    set_sample_state(state)
    init_scoring_context(task.scorer or [], target, loaded.score_names)
    trial.phase = "score"
    if trial.services:
        await init_sandbox_environments_sample(HostedSandbox, task.name, None, {}, None, {})
    async with span(name="scorers"):
        for name, scorer in zip(loaded.score_names, task.scorer or [], strict=True):
            async with span(name=name, type="scorer"):
                given = earlier.get(name) if records.score_name(name) in kept else await scorer(state, target)
                if given is not None:
                    scores[name] = given
                    transcript()._event(ScoreEvent(score=given, target=sample.target, scorer=name))
    logged.scores, logged.metadata, logged.events = scores, state.metadata, list(transcript().events)
    return records.result(logged, state, loaded.score_names, trial)
