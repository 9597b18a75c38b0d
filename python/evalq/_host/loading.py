"""Imports the functions that an eval names, from the current folder, and finds out which packages they import."""

import ast
import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

_ROOT = Path.cwd()
_AT_START = set(sys.modules)


class NotFound(Exception):
    pass


@functools.cache
def _module(file: str) -> ModuleType:
    path = _ROOT / file
    top = path.parent
    while top != _ROOT and (top / "__init__.py").exists():
        top = top.parent
    sys.path[1:1] = [folder for folder in map(str, dict.fromkeys([top, _ROOT])) if folder not in sys.path]
    # The modules beside it can be imported by their own names, even in a package.
    sys.path += [folder for folder in [str(path.parent)] if folder not in sys.path]
    name = ".".join(path.relative_to(top).with_suffix("").parts)
    try:
        found = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        found = None
    if found and found.origin == str(path):
        return importlib.import_module(name)
    # Another module has its name, as one called `json.py` would find.
    spec = importlib.util.spec_from_file_location("_eval_" + file.removesuffix(".py").replace(os.sep, "_"), path)
    if not spec or not spec.loader:
        raise NotFound(f"`{file}` is not a Python module")
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@functools.cache
def load(reference: str) -> Callable[..., Any]:
    """`reference` is `file.py:name`."""
    file, _, name = reference.rpartition(":")
    module = _module(os.path.normpath(file))
    function = getattr(module, name, None)
    if not callable(function):
        own = [
            key for key, it in vars(module).items() if callable(it) and getattr(it, "__module__", "") == module.__name__
        ]
        raise NotFound(f"`{file}` has no function `{name}`" + (f"; it has {', '.join(own)}" if own else ""))
    found: Callable[..., Any] = function
    return found


def _imports(node: ast.AST, is_certain: bool) -> Iterator[tuple[str, bool]]:
    """Each module that the code imports, and whether it does so outside any `if` or `try`."""
    if isinstance(node, ast.Import):
        yield from ((alias.name, is_certain) for alias in node.names)
    elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
        yield node.module, is_certain
    for child in ast.iter_child_nodes(node):
        yield from _imports(child, is_certain and not isinstance(node, ast.If | ast.Try))


def import_the_rest(reference: str) -> set[str]:
    """Makes the imports that stand inside a function, which would otherwise fail only in a trial.

    Gives the top-level modules that the eval's loaded files name anywhere.
    """
    file, _, name = reference.rpartition(":")
    for node in ast.parse((_ROOT / file).read_bytes()).body:
        if getattr(node, "name", None) == name:
            for module, is_certain in _imports(node, True):
                if is_certain:
                    importlib.import_module(module)
    files = [vars(module).get("__file__") or "" for module in list(sys.modules.values()) if type(module) is ModuleType]
    trees = [
        ast.parse(Path(file).read_bytes()) for file in files if file.startswith(f"{_ROOT}/") and file.endswith(".py")
    ]
    return {module.partition(".")[0] for tree in trees for module, _ in _imports(tree, True)}


def distributions(named: set[str]) -> list[str]:
    """The distributions behind these top-level modules, and behind all that have been imported since the start."""
    modules = named | {name.partition(".")[0] for name in sys.modules.keys() - _AT_START}
    modules -= {*sys.stdlib_module_names, "evalq"}
    modules = {
        name for name in modules if not str(getattr(sys.modules.get(name), "__file__", "")).startswith(f"{_ROOT}/")
    }
    if not modules:
        return []
    # Slow to import and to run, and most evals need neither.
    from importlib.metadata import packages_distributions

    owners = packages_distributions()
    # An editable install may not list its modules, and is most often named after one.
    return sorted({owner for name in modules for owner in owners.get(name, [name])})
