"""Prints, as JSON, what a sandbox must show of this Python, and which packages it has.

This runs outside any sandbox, so it imports the standard library only, and nothing from the current folder.
"""

import sys

if __name__ == "__main__" and sys.path[0] == "":
    del sys.path[0]

import glob
import importlib.util
import json
import os
import re
import site
from collections.abc import Iterator

# The rest of a prefix may be anything: a project, other environments, or an index's password.
PREFIX_PARTS = ("bin", "lib", "lib64", "share", "include", "ssl", "pyvenv.cfg")
# How many folders with no `__init__.py` may lie above a module.
NAMESPACE_DEPTH = 2


def entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except OSError:
        return []


def is_within(path: str, folders: list[str]) -> bool:
    return any(path == folder or path.startswith(folder + "/") for folder in folders)


def importable(folder: str, depth: int = NAMESPACE_DEPTH) -> Iterator[str]:
    """The modules and packages in a folder that holds other things too, as a project's root does."""
    for entry in entries(folder):
        is_package = os.path.isfile(os.path.join(entry.path, "__init__.py"))
        if is_package or entry.name.endswith((".py", ".so", ".dist-info", ".egg-info", ".libs")):
            yield entry.path
        elif depth and entry.name.isidentifier() and entry.is_dir():
            yield from importable(entry.path, depth - 1)


def private_files(package: str) -> Iterator[str]:
    """What a working copy may hold that is no part of its code."""
    for entry in entries(package):
        if entry.is_symlink():
            continue
        if entry.name.startswith(".") or entry.name.endswith(".env") or entry.name == "evalq.toml":
            yield entry.path
        elif entry.is_dir():
            yield from private_files(entry.path)


def distributions() -> Iterator[tuple[str, str, str]]:
    """Each one's name, version and folder, in the order of the search path."""
    for folder in sys.path:
        for entry in entries(folder):
            if named := re.fullmatch(r"([^-]+)-([^-]+).*\.(dist|egg)-info", entry.name):
                yield re.sub(r"[_.]+", "-", named[1]).lower(), named[2], entry.path


def editable_packages(name: str, info: str) -> Iterator[str]:
    """Where the code is of a distribution that is installed through an import hook. Finding it does not run it."""
    try:
        with open(os.path.join(info, "direct_url.json"), "rb") as origin:
            if not json.load(origin).get("dir_info", {}).get("editable"):
                return
    except (OSError, ValueError):
        return
    modules = {name.replace("-", "_")}
    for listing in glob.glob(os.path.join(glob.escape(info), "top_level.txt")):
        with open(listing) as names:
            modules.update(names.read().split())
    for module in filter(str.isidentifier, modules):
        if (spec := importlib.util.find_spec(module)) and spec.origin and spec.has_location:
            yield os.path.dirname(spec.origin) if spec.submodule_search_locations else spec.origin
        elif spec:
            for folder in spec.submodule_search_locations or []:
                yield from importable(folder)


def links_to(executable: str) -> Iterator[str]:
    while os.path.islink(executable):
        yield executable
        executable = os.path.normpath(os.path.join(os.path.dirname(executable), os.readlink(executable)))
    yield executable


def main() -> None:
    if sys.version_info < (3, 10):  # noqa: UP036 (this is the check of that minimum)
        sys.exit(f"it is Python {sys.version.split()[0]}, and evalq needs 3.10 or later")
    # Python was told to ignore PYTHONPATH, so that nothing in it is imported here.
    extra = [os.path.abspath(folder) for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder]
    sys.path[:0] = extra
    executable, real = os.path.abspath(sys.executable), os.path.realpath(sys.executable)
    prefixes = set(map(os.path.abspath, [sys.prefix, sys.exec_prefix, sys.base_prefix, sys.base_exec_prefix]))
    prefixes |= {os.path.realpath(prefix) for prefix in prefixes}
    whole = [os.path.join(prefix, part) for prefix in prefixes for part in PREFIX_PARTS] + [real]
    # A Python that is installed in ~/.local shares that folder with the user's data.
    whole = [path for path in whole if not path.endswith("/.local/share")]
    if site.ENABLE_USER_SITE:
        whole.append(site.getusersitepackages())

    packages: dict[str, str] = {}
    sources: set[str] = set()
    for name, version, info in distributions():
        packages.setdefault(name, version)
        sources.update(editable_packages(name, info))
    for folder in map(os.path.abspath, sys.path):
        if not is_within(folder, whole):
            sources.update([folder] if os.path.isfile(folder) else importable(folder))
    outside = [path for path in sources if not is_within(path, whole)]

    description = {
        "executable": executable,
        "links": {link: real for link in links_to(executable) if not is_within(link, whole)},
        "visible": sorted(path for path in {*whole, *outside} if os.path.exists(path)),
        "hidden": sorted({path for package in outside for path in private_files(package)}),
        "variables": {"PYTHONPATH": os.pathsep.join(extra), "PYTHONUSERBASE": site.getuserbase()},
        "packages": packages,
    }
    print("\n" + json.dumps(description))


if __name__ == "__main__":
    main()
