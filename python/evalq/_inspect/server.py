"""The requests that a host of Inspect tasks answers."""

import gc
import json
import random
import re
from pathlib import Path

from inspect_ai._util.entrypoints import ensure_entry_points
from inspect_ai._util.error import PrerequisiteError
from inspect_ai.scorer import SampleScore
from inspect_ai.util._concurrency import init_concurrency
from inspect_ai.util._subprocess import init_max_subprocesses

from .._host import rpc
from . import describe, imports, metrics, models, rows, samples, sandboxes, tasks, trial
from .trial import Call, Json

_built: dict[str, tasks.LoadedTask] = {}

# Here and not in `setup`, so that a spare host has done it by the time that it is needed.
ensure_entry_points()


def _key(source: Json, model: str) -> str:
    return json.dumps([model, *(source[name] for name in ("task", "arguments", "roles", "seed"))])


def _loaded(params: Json) -> tasks.LoadedTask:
    source, model = params["task"]["source"], params["task"]["model"]
    if (key := _key(source, model)) not in _built:
        try:
            [_built[key]] = tasks.build(source, model)
        except Exception as error:
            raise rpc.Error("not_built", rpc.describe(error)) from error
        gc.freeze()
    if _built[key].file_hash != source["file_hash"]:
        raise rpc.Error("not_built", "its file is not the one that was submitted")
    return _built[key]


async def setup(params: Json, _: Call) -> None:
    models.install(params["apis"])
    sandboxes.install()
    init_concurrency()
    init_max_subprocesses(None)


async def describe_tasks(params: Json, _: Call) -> list[Json]:
    source, model, found = params["source"] | {"seed": random.getrandbits(32)}, params["model"], []
    models.forget()
    try:
        for n, loaded in enumerate(tasks.build(source, model)):
            samples_file = Path(params["folder"], f"{n}.jsonl")
            found.append(await describe.describe(loaded, source, params, samples_file))
            found[-1] |= imports.of(loaded) if params["lists_imports"] else {"packages": {}, "files": {}}
            _built[_key(found[-1]["source"], found[-1]["model"])] = loaded
    except (NotImplementedError, PrerequisiteError) as error:
        raise rpc.Error("refused", re.sub(r"\[/?bold\]", "", str(error)).strip()) from error
    gc.freeze()
    return found


async def run(params: Json, call: Call) -> Json:
    """Only scores the sample where it is given the `record` of an earlier run."""
    loaded, row = _loaded(params), params["row"]
    loaded.enter()
    trial.enter(trial.Trial(call, row["services"]))
    sample = rows.from_row(row, lambda: loaded.objects)
    if params["record"]:
        return await samples.score(loaded, sample, params["record"], params["kept"])
    return await samples.run(loaded, sample, params["epoch"], params["task"]["run"], params["scores"])


async def compute_metrics(params: Json, call: Call) -> Json:
    loaded, position = _loaded(params), 0
    loaded.enter()
    scores: list[dict[str, SampleScore]] = []
    while position is not None:
        page = await call("records", position)
        scores += (metrics.sample_scores(loaded, record) for record in page["records"])
        position = page["next"]
    return metrics.compute(loaded, scores, params["total"])


def serve() -> None:
    rpc.serve({"setup": setup, "describe": describe_tasks, "run": run, "metrics": compute_metrics})
