"""Runs evaluations of language models and agents."""

import importlib
from typing import TYPE_CHECKING

from ._host.metrics import ScoredTrial
from ._host.rpc import TrialError
from ._host.trial import CommandResult, Image, PlainTrial, Reply, ToolError, Trial, Unreadable

if TYPE_CHECKING:
    from ._client import (
        EvalqError,
        InputError,
        Metric,
        Run,
        RunWarning,
        Score,
        ServiceError,
        TrialCounts,
        load,
        run,
        submit,
        sweep,
        table,
    )
else:

    def __getattr__(name):
        """Imports the client on first use, so that hosts start without it."""
        if name not in __all__:
            raise AttributeError(f"module 'evalq' has no attribute {name!r}")
        return getattr(importlib.import_module("evalq._client"), name)

    def __dir__():
        return __all__


__all__ = [
    "CommandResult",
    "EvalqError",
    "Image",
    "InputError",
    "Metric",
    "PlainTrial",
    "Reply",
    "Run",
    "RunWarning",
    "Score",
    "ScoredTrial",
    "ServiceError",
    "ToolError",
    "Trial",
    "TrialCounts",
    "TrialError",
    "Unreadable",
    "load",
    "run",
    "submit",
    "sweep",
    "table",
]
