"""The benchmark's workloads for Inspect AI. Each reads `rows.jsonl` in the current folder."""

import json
from unittest.mock import AsyncMock

import inspect_ai.util._sandbox.docker.prereqs as docker_checks
from inspect_ai import Task, task
from inspect_ai.agent import AgentSubmit, react
from inspect_ai.dataset import json_dataset
from inspect_ai.scorer import Score, Scorer, Target, accuracy, match, scorer
from inspect_ai.solver import TaskState
from inspect_ai.tool import Tool, ToolDef, bash
from inspect_ai.util import sandbox

SANDBOX = ("docker", "sandbox.compose.yaml")

# Debian's Docker is older than Inspect asks for, though it has all that these tasks use.
docker_checks.validate_version = AsyncMock()


def program_passes() -> Scorer:
    async def run_it(state: TaskState, target: Target) -> Score:
        ran = await sandbox().exec(["python3", "-"], input=f"{state.output.completion}\n{target.text}")
        return Score(value=int(ran.success))

    return run_it


def log_is_whole() -> Scorer:
    async def count_lines(state: TaskState, target: Target) -> Score:
        commands = len(json.loads(state.input_text)["steps"]) - 1
        counted = await sandbox().exec(["sh", "-c", "wc -l < /tmp/log"])
        return Score(value=int(counted.stdout.strip() == str(commands)))

    return count_lines


def bare_submit() -> Tool:
    async def done() -> str:
        return "Submitted."

    return ToolDef(done, name="submit", description="Ends the task.").as_tool()


@task  # type: ignore[untyped-decorator, unused-ignore]
def questions() -> Task:
    return Task(json_dataset("rows.jsonl"), scorer=match(numeric=True))


@task  # type: ignore[untyped-decorator, unused-ignore]
def programs() -> Task:
    return Task(json_dataset("rows.jsonl"), scorer=scorer([accuracy()])(program_passes)(), sandbox=SANDBOX)


@task  # type: ignore[untyped-decorator, unused-ignore]
def shell() -> Task:
    agent = react(prompt=None, tools=[bash()], submit=AgentSubmit(name="submit", tool=bare_submit()))
    return Task(json_dataset("rows.jsonl"), solver=agent, scorer=scorer([accuracy()])(log_is_whole)(), sandbox=SANDBOX)
