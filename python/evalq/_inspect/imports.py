"""What a task imports: the packages that a worker must have, and its own modules, which go into an image."""

import ast
import inspect
import re
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from inspect_ai._util.registry import registry_lookup

from .tasks import LoadedTask
from .trial import Json


def of(loaded: LoadedTask) -> Json:
    """Reads the task's file and its own modules that it names, so an import inside a function counts too."""
    modules, files = {"inspect_ai"}, []
    if loaded.resolved.task_file:
        files = own_files(Path(loaded.resolved.task_file), Path(loaded.resolved.task_file).parent, None)
    else:
        name = loaded.task.registry_name or ""
        modules.add(name.split("/")[0])
        if callable(function := registry_lookup("task", name)):
            function = inspect.unwrap(function)
            file, (package, *inner) = Path(inspect.getfile(function)), function.__module__.split(".")
            files = own_files(file, file.parents[len(inner) + (file.name == "__init__.py")], package)
    modules |= {parts[0] for file in files for level, parts in _imports(file) if not level}
    owners = metadata.packages_distributions()
    names = {name for module in modules - {"evalq"} for name in owners.get(module, [])}
    return {
        "packages": {re.sub(r"[-_.]+", "-", name).lower(): metadata.version(name) for name in sorted(names)},
        "files": {str(file): file.read_bytes().decode() for file in files if loaded.resolved.task_file},
    }


def own_files(first: Path, root: Path, package: str | None) -> list[Path]:
    """`first`, and the modules under `root` that it leads to: those of `package`, or else all."""
    files = [first]
    for file in files:
        for level, parts in _imports(file):
            if level > len(file.parents) or not (level or package in (None, parts[0])):
                continue
            folder = file.parents[level - 1] if level else root
            for count in range(1, len(parts) + 1):
                path = folder.joinpath(*parts[:count])
                found = (path.with_suffix(".py"), path / "__init__.py")
                files += [module for module in found if module.is_file() and module not in files]
    return files


def _imports(file: Path) -> Iterator[tuple[int, list[str]]]:
    """The number of leading dots, and the parts of a name whose last may be no module."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = node.module.split(".") if node.module else []
            yield from ((node.level, [*module, alias.name]) for alias in node.names)
