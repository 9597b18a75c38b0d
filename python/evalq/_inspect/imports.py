"""What a task imports: the packages that a worker must have, and its own modules, which go into an image."""

import ast
import inspect
import re
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from inspect_ai._util.registry import registry_lookup

from .tasks import Hosted
from .trial import Json


def of(hosted: Hosted) -> Json:
    """Reads the task's file and the modules beside it that it names, so an import inside a function counts too."""
    modules = {"inspect_ai"}
    if hosted.resolved.task_file:
        files = [Path(hosted.resolved.task_file)]
    else:
        name = hosted.task.registry_name or ""
        modules.add(name.split("/")[0])
        function = registry_lookup("task", name)
        files = [Path(inspect.getfile(inspect.unwrap(function)))] if callable(function) else []
    for file in files:
        for module in _imports(file):
            modules.add(module.split(".")[0])
            if (beside := file.with_name(module.split(".")[-1] + ".py")).is_file() and beside not in files:
                files.append(beside)
    owners = metadata.packages_distributions()
    names = {name for module in modules - {"evalq"} for name in owners.get(module, [])}
    return {
        "packages": {re.sub(r"[-_.]+", "-", name).lower(): metadata.version(name) for name in sorted(names)},
        "files": {str(file): file.read_bytes().decode() for file in files if hosted.resolved.task_file},
    }


def _imports(file: Path) -> Iterator[str]:
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield "." * node.level + node.module
