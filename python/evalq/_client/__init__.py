"""Runs evals from Python. Every step is a command of the binary, so no rule of evalq's is repeated here."""

from .errors import EvalqError, InputError, RunWarning, ServiceError
from .runs import Run, load, run, submit, sweep, table
from .summary import Metric, Score, TrialCounts

__all__ = [
    "EvalqError",
    "InputError",
    "Metric",
    "Run",
    "RunWarning",
    "Score",
    "ServiceError",
    "TrialCounts",
    "load",
    "run",
    "submit",
    "sweep",
    "table",
]
