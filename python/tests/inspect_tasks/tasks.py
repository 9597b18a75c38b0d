"""Inspect tasks for the end-to-end tests. Those that read `rows.jsonl` take the stand-in model's scripts from it."""

import os
import random
import sys
from dataclasses import dataclass

from inspect_ai import Epochs, Task, task
from inspect_ai.agent import react
from inspect_ai.dataset import Sample, json_dataset
from inspect_ai.model import GenerateConfig, get_model
from inspect_ai.scorer import SampleScore, Score, accuracy, choice, includes, mean, metric, multi_scorer, scorer
from inspect_ai.solver import generate, multiple_choice, solver
from inspect_ai.tool import bash, bash_session, text_editor, tool
from inspect_ai.util import sandbox, store


@metric
def grams():
    def compute(scores: list[SampleScore]) -> float:
        return sum(sample.sample_metadata["weight"]["grams"] for sample in scores if sample.score.as_bool())

    return compute


@scorer(metrics={"agreed": [mean()], "sees_key": [mean()]})
def graded():
    async def score(state, target):
        print("grading", state.sample_id)
        verdict = await get_model(role="grader", default="anthropic/absent").generate(state.output.completion)
        return Score(value={"agreed": verdict.completion, "sees_key": "MOCK_API_KEY" in os.environ, "note": "text"})

    return score


@dataclass
class Weight:
    grams: int


@scorer(metrics=[grams()])
def weighed(least):
    async def score(state, target):
        return Score(value=state.metadata["weight"].grams * 100 // least >= 100)

    return score


@task
def quiz(least=2):
    samples = [
        Sample(f"Question {n}?", choices=["red", "green"], target="AB"[n % 2], id=n, metadata={"weight": Weight(n)})
        for n in range(1, 5)
    ]
    random.SystemRandom().shuffle(samples)
    config = GenerateConfig(temperature=0.25, stop_seqs=["END"], max_connections=1)
    scorers = [choice(), graded(), weighed(least)]
    return Task(samples, solver=multiple_choice(), scorer=scorers, config=config, epochs=Epochs(2, ["mean", "max"]))


@tool
def tally():
    async def execute() -> str:
        """Counts its own calls."""
        store().set("calls", store().get("calls", 0) + 1)
        return f"{store().get('calls')} {await sandbox('other').read_file('/tmp/note')}"

    return execute


@scorer(metrics=[accuracy()])
def left_behind():
    async def score(state, target):
        try:
            found = await sandbox().read_file("result")
        except FileNotFoundError:
            found = ""
        await sandbox().write_file("result", "spoiled")
        return Score(value=found.strip() == target.text)

    return score


@task
def agent():
    samples = json_dataset("rows.jsonl")
    for sample in samples:
        sample.files, sample.setup = {"seed": "pear", "other:/tmp/note": "plum"}, "cp seed grown"
    tools = [bash(timeout=1), tally(), bash_session(), text_editor()]
    return Task(samples, solver=react(tools=tools), scorer=left_behind(), sandbox="docker")


@task
def builder():
    return Task(json_dataset("rows.jsonl"), solver=react(tools=[bash()]), scorer=left_behind(), sandbox="docker")


@solver
def fragile():
    async def solve(state, generate):
        if state.target.text == "raise":
            raise KeyError("no such shelf")
        if state.target.text == "exit":
            os._exit(3)
        return await generate(state)

    return solve


@task
def outcomes():
    return Task(json_dataset("rows.jsonl"), solver=fragile(), scorer=includes())


@scorer(metrics=[mean()])
def quits():
    async def score(state, target):
        sys.exit(7)

    return score


@task
def quitting(nested=False):
    return Task(json_dataset("rows.jsonl"), scorer=multi_scorer([quits()], "mean") if nested else quits())


@task
def limited(messages=None, seconds=None):
    limits = {"message_limit": messages, "time_limit": seconds}
    return Task(json_dataset("rows.jsonl"), solver=react(tools=[bash()]), scorer=includes(), sandbox="local", **limits)


@task
def unhosted(part):
    parts = {"sandbox": {"sandbox": ("k8s", "values.yaml")}, "choices": {"config": GenerateConfig(num_choices=3)}}
    return Task([Sample("Hello")], solver=generate(), **parts[part])


@scorer(metrics=[mean()])
def asks(role):
    async def score(state, target):
        return Score(value=(await get_model(role=role).generate("Is it right?")).completion)

    return score


@task
def twice_graded():
    return Task(dataset=[Sample(input="Hello")], scorer=[asks(None), asks("grader")])


@task
def writer():
    return Task(dataset=json_dataset("rows.jsonl"), solver=react(tools=[bash()]), scorer=includes(), sandbox="local")
