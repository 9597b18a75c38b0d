"""What the installed wheel holds, and which Python it uses."""

import importlib.metadata
import re
import subprocess
import sys
from pathlib import Path

import evalq
from conftest import BINARY
from support import echoes


def test_it_has_the_binary_and_a_typed_package_with_no_dependency():
    version = subprocess.check_output([BINARY, "--version"], text=True)
    assert version.split() == ["evalq", importlib.metadata.version("evalq")]
    package = Path(evalq.__file__).parent
    assert package.is_relative_to(sys.prefix) and (package / "py.typed").exists()
    assert all("extra ==" in requirement for requirement in importlib.metadata.requires("evalq"))
    assert all(getattr(evalq, name) for name in dir(evalq))


def test_the_client_is_imported_on_first_use_and_needs_only_the_standard_library():
    code = """
import sys
before = set(sys.modules)
import evalq
assert "evalq._client" not in sys.modules
evalq.run
print({name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "{'evalq'}\n"


def test_functions_run_in_its_environment_though_it_is_not_activated(monkeypatch):
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    Path("mine.py").write_text(f"import sys, sympy\ndef here(trials): return sys.prefix == {sys.prefix!r}")
    run = evalq.run(echoes("a", metrics={"here": {"function": "mine.py:here"}}))
    assert run.metrics == {"here": evalq.Metric(value=1)}


def test_the_manuals_example_runs():
    page = Path(__file__).parents[2] / "docs/client.md"
    [example] = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    subprocess.run([sys.executable, "-c", example], check=True)
