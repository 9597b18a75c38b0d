"""Spares a host some of Inspect's work that changes no result."""

from unittest import mock

import yaml
from inspect_ai.agent._acp.transport import _acp_live_active
from inspect_ai.model import get_model_info


def read_model_table() -> None:
    """The first call to a model would read it with the YAML parser that is written in Python."""
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    with mock.patch.object(yaml, "safe_load", lambda file: yaml.load(file, loader)):
        get_model_info("none/none")


def disable_acp_events() -> None:
    """Inspect would put each of the running sample's events into the form of its protocol for editors."""
    _acp_live_active.set(True)
