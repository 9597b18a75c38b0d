"""Runs evaluations of language models and agents."""

from ._host.rpc import TrialError
from ._host.trial import CommandResult, Image, PlainTrial, Reply, ToolError, Trial, Unreadable

__all__ = ["CommandResult", "Image", "PlainTrial", "Reply", "ToolError", "Trial", "TrialError", "Unreadable"]
