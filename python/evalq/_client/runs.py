"""Starting runs, going on with them, and reading them."""

import importlib
import json
import os
import tempfile
import warnings
from collections.abc import Generator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from .command import Answer, call, flags, stream, to_json
from .errors import InputError, RunWarning
from .progress import Progress, for_this_output
from .summary import Metric, Score, TrialCounts, read, read_scores

if TYPE_CHECKING:
    import pandas
    import pyarrow

Eval = str | os.PathLike[str] | Mapping[str, Any]
Evals = Eval | Sequence[str | os.PathLike[str]]


class Run:
    """A run as it stood when it was read. The methods that change it return a new `Run`."""

    def __init__(self, folder: str, summary: dict[str, Any], ok: bool) -> None:
        # The settings and the embedded engine's runs are found from here, wherever the process has moved since.
        self._folder = folder
        self.summary = summary
        """All that `evalq status --json` prints."""
        self.id: str = summary["id"]
        self.name: str = summary["name"]
        self.model: str | None = summary["model"]
        self.params: dict[str, Any] = summary.get("params", {})
        self.owner: str | None = summary.get("owner")
        self.priority: int = summary.get("priority", 0)
        self.reused_calls: int = summary.get("reused_calls", 0)
        self.state: Literal["running", "paused", "completed", "cancelled"] = summary["state"]
        self.ok: bool = ok and self.state == "completed"
        """Whether it is completed, and `evalq status` exits with 0."""
        self.trials: TrialCounts = read(TrialCounts, summary["trials"])
        self.scores: dict[str, Score] = read_scores(summary["scores"])
        self.metrics: dict[str, Metric] = {name: read(Metric, one) for name, one in summary.get("metrics", {}).items()}

    def __repr__(self) -> str:
        values = {name: score.mean for name, score in self.scores.items()}
        values |= {name: metric.value for name, metric in self.metrics.items()}
        trials = f"{self.trials.completed} of {self.trials.total} trials"
        return f"<Run {self.id} of {self.name} on {self.model}: {self.state}, {trials}, {values}>"

    def report(self) -> str:
        """The summary as `evalq status` prints it now."""
        return call(self._folder, ["status", self.id]).text.rstrip()

    def eval(self) -> dict[str, Any]:
        """The eval as it ran, less its dataset."""
        return dict(json.loads(call(self._folder, ["status", self.id, "--eval", "--json"]).text))

    def results(self) -> list[dict[str, Any]]:
        """Every trial with its transcript, as in `evalq results`."""
        return list(json.loads(call(self._folder, ["results", self.id, "--json"]).text))

    def follow(self, *, after: int = 0) -> Generator[dict[str, Any], None, None]:
        """Each trial as it finishes, until the run is at rest. To go on from a trial, give its `cursor` as `after`."""
        if not (yield from stream(self._folder, ["results", self.id, "--follow", f"--after={after}"])):
            warnings.warn(self.report(), RunWarning, stacklevel=2)

    def to_arrow(self) -> "pyarrow.Table":
        """One row for each trial, with the columns of the Parquet export."""
        parquet = require("pyarrow.parquet")
        with tempfile.TemporaryDirectory() as folder:
            file = os.path.join(folder, "run.parquet")
            call(self._folder, ["export", self.id, "--output", file])
            return parquet.read_table(file)

    def to_pandas(self) -> "pandas.DataFrame":
        """The same table as `to_arrow`. A missing score is NaN."""
        require("pandas")
        return self.to_arrow().to_pandas()

    def wait(self, *, progress: bool = True) -> "Run":
        """Waits for a run that something else is working on. Ctrl-C only stops the waiting."""
        shown = for_this_output() if progress else Progress()
        return checked(self._folder, call(self._folder, ["wait", self.id, "--json"], progress=shown))[0]

    def resume(self, *, progress: bool = True, **options: object) -> "Run":
        """Goes on with a run that was paused or killed, and waits for it."""
        return checked(self._folder, work(self._folder, ["resume", self.id], None, options, progress))[0]

    def retry(self, *, progress: bool = True, **options: object) -> "Run":
        """Runs the errored trials again and scores the unscored ones again, and waits for them."""
        return checked(self._folder, work(self._folder, ["retry", self.id], None, options, progress))[0]

    def set_priority(self, priority: int) -> "Run":
        """Changes the run's priority among its owner's runs on a cluster. The trials of a higher one start first."""
        call(self._folder, ["priority", "--", self.id, str(priority)])
        return status(self._folder, self.id)

    def fork(self, sample: str | int, *, turn: int, progress: bool = True, **options: object) -> "Run":
        """A new run that has a trial's first turns and their files, and goes on. It takes `model`, `epochs` and `say`."""
        limits = options.get("limits")
        if isinstance(limits, Mapping):
            options["limits"] = ",".join(f"{name}={value}" for name, value in limits.items())
        options = {"turn": turn, **options}
        return checked(self._folder, work(self._folder, ["fork", self.id], str(sample), options, progress))[0]

    def rescore(
        self, eval: Eval, *, params: Mapping[str, object] | None = None, progress: bool = True, **options: object
    ) -> "Run":
        """A new run that has this one's transcripts, and the eval's scorers and metrics."""
        options = {"set": params, **options}
        return checked(self._folder, work(self._folder, ["rescore", self.id], eval, options, progress))[0]


def run(
    eval: Eval,
    *,
    model: str | None = None,
    sample: str | Sequence[str] | None = None,
    skip: str | Sequence[str] | None = None,
    limit: int | None = None,
    epochs: int | None = None,
    params: Mapping[str, object] | None = None,
    progress: bool = True,
    **options: object,
) -> Run:
    """Runs an eval and waits for it: on the coordinator at EVALQ_SERVER, or else on this machine. Ctrl-C pauses it.

    `eval` is what `evalq run` takes, or a dict with an eval file's keys. `params` is `--set`, and any other keyword is
    the flag of that name, such as `concurrency=16`.
    """
    chosen = {"sample": sample, "skip": skip, "limit": limit}
    options = {"one_run": True, "model": model, **chosen, "epochs": epochs, "set": params, **options}
    folder = os.getcwd()
    return checked(folder, work(folder, ["run"], eval, options, progress))[0]


def sweep(
    eval: Evals,
    *,
    model: str | Sequence[str] | None = None,
    sample: str | Sequence[str] | None = None,
    skip: str | Sequence[str] | None = None,
    limit: int | None = None,
    epochs: int | None = None,
    params: Mapping[str, object] | None = None,
    progress: bool = True,
    **options: object,
) -> list[Run]:
    """As `run`, but makes one run for each combination of the evals, the models and the lists in `params`."""
    chosen = {"sample": sample, "skip": skip, "limit": limit}
    options = {"model": model, **chosen, "epochs": epochs, "set": params, **options}
    folder = os.getcwd()
    return checked(folder, work(folder, ["run"], eval, options, progress))


def submit(eval: Evals, *, params: Mapping[str, object] | None = None, **options: object) -> list[Run]:
    """As `sweep`, on the coordinator at EVALQ_SERVER, without waiting for the runs."""
    folder = os.getcwd()
    summary = json.loads(call(folder, *command_line(["submit"], eval, {"set": params, **options})).text)
    return [Run(folder, one, ok=True) for one in (summary if isinstance(summary, list) else [summary])]


def load(run: str = "latest") -> Run:
    """Reads a run by its id, the start of one, or `latest`."""
    return status(os.getcwd(), run)


def table(runs: Sequence[Run | str], *, format: str = "markdown", score: str | Sequence[str] | None = None) -> str:
    """Evals by models, as `evalq table` prints them: in `text`, `markdown`, `csv`, `latex` or `json`."""
    folder = next((run._folder for run in runs if isinstance(run, Run)), os.getcwd())
    names = [run.id if isinstance(run, Run) else run for run in runs]
    return call(folder, ["table", *flags({"format": format, "score": score}), "--", *names]).text


def status(folder: str, run: str) -> Run:
    answer = call(folder, ["status", "--json", "--", run])
    return Run(folder, json.loads(answer.text), answer.ok)


def command_line(command: list[str], eval: Evals | None, options: Mapping[str, object]) -> tuple[list[str], str]:
    """The arguments, and the standard input."""
    params = options.get("set")
    choices = [("eval", eval), ("model", options.get("model")), ("sample", options.get("sample"))]
    for name, given in [*choices, *(params.items() if isinstance(params, Mapping) else ())]:
        # It would make no flag, and so run the eval's own choice, such as every sample.
        if isinstance(given, list | tuple) and not given:
            raise InputError(f"`{name}` is an empty list, which leaves nothing to run")
    arguments = [*command, "--json", *flags({name: by_id(given) for name, given in options.items()})]
    if isinstance(eval, Mapping):
        return [*arguments, "-"], to_json(eval)
    paths = [eval] if isinstance(eval, str | os.PathLike) else eval
    return arguments if paths is None else [*arguments, "--", *(os.fspath(path) for path in paths)], ""


def by_id(given: object) -> object:
    """Lets `reuse` be a run, or a list of them."""
    if isinstance(given, list | tuple):
        return [by_id(one) for one in given]
    return given.id if isinstance(given, Run) else given


def work(folder: str, command: list[str], eval: Evals | None, options: Mapping[str, object], progress: bool) -> Answer:
    """Runs a command that sets runs going, until they are at rest. If it is interrupted, they are paused."""
    arguments, stdin = command_line(command, eval, options)
    shown = for_this_output() if progress else Progress()
    try:
        answer = call(folder, arguments, stdin, shown)
        summary = json.loads(answer.text)
        # On a cluster, `resume` and `retry` do not wait.
        if isinstance(summary, dict) and summary["state"] == "running":
            return call(folder, ["wait", summary["id"], "--json"], progress=shown)
        return answer
    except KeyboardInterrupt:
        # A cluster would go on. The embedded engine has paused its runs already.
        for run_id in shown.latest:
            if json.loads(call(folder, ["pause", run_id, "--json"]).text)["state"] == "paused":
                shown.note(f"Run {run_id} is paused. To go on: evalq.load({run_id!r}).resume()")
        raise


def checked(folder: str, answer: Answer) -> list[Run]:
    """The runs in an answer, with a warning for each that did not go well."""
    summary = json.loads(answer.text)
    if isinstance(summary, dict):
        runs = [Run(folder, summary, answer.ok)]
    else:
        # One exit code stands for all the runs of a sweep.
        runs = [Run(folder, one, ok=True) if answer.ok else status(folder, one["id"]) for one in summary]
    for run in runs:
        if not run.ok:
            warnings.warn(run.report(), RunWarning, stacklevel=3)
    return runs


def require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        raise ModuleNotFoundError(f"this table needs {package}: pip install {package}", name=error.name) from error
