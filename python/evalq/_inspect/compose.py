"""Finds the Compose file that Inspect would start for a sample. evalq reads it."""

from functools import cache
from pathlib import Path
from typing import Any

import yaml
from inspect_ai.dataset import Sample
from inspect_ai.util import ComposeConfig, SandboxEnvironmentSpec, is_dockerfile
from inspect_ai.util._sandbox.docker.config import COMPOSE_DOCKERFILE_YAML, COMPOSE_GENERIC_YAML
from inspect_ai.util._sandbox.docker.docker import resolve_config_environment

from .sandboxes import TYPES, HostedSandbox
from .trial import Json


def describe(spec: SandboxEnvironmentSpec, sample: Sample) -> Json:
    """`compose` is `None` for the `local` sandbox. Relative paths in it start at the folder of `file`."""
    if spec.type not in TYPES:
        raise NotImplementedError(f"evalq cannot host the sandbox type `{spec.type}`")
    config = spec.config or next((name for name in HostedSandbox.config_files() if Path(name).is_file()), None)
    file, compose = Path("compose.yaml"), None
    variables: dict[str, str] = {}
    if spec.type == "local":
        pass
    elif isinstance(config, ComposeConfig):
        compose = config.model_dump(mode="json", by_alias=True, exclude_none=True)
    elif config is None:
        compose = _parse(COMPOSE_GENERIC_YAML)
    elif is_dockerfile((file := Path(config)).name):
        compose = _parse(COMPOSE_DOCKERFILE_YAML.format(dockerfile=file.name))
    else:
        compose = _parse(file.read_text())
        resolved = resolve_config_environment(config, {**(sample.metadata or {}), "__sample_id__": str(sample.id)})
        variables = resolved.env if resolved else {}
    return {"file": str(file.resolve()), "compose": compose, "variables": variables, "services": _names(compose)}


@cache
def _parse(text: str) -> Any:
    return yaml.safe_load(text)


def _names(compose: Json | None) -> list[str]:
    """The default one comes first."""
    if compose is None:
        return ["default"]
    services = compose.get("services") or {}
    default = next((name for name, service in services.items() if service.get("x-default")), "default")
    if default not in services:
        raise ValueError("the Compose file has no service that is named `default` or has `x-default: true`")
    return [default, *(name for name in services if name != default)]
